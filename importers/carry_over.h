// `train --from`: the flags with which our runtime would train what a user's set-up trains.
#pragma once

#include <set>

#include "importers/facts.h"

namespace headroom::setup {

struct CarriedFlag {
  std::string flag;
  std::string value;  // empty for a switch
  Origin origin;
  std::string default_of;  // This names who chose the value, where the files did not.
};

struct LeftBehind {
  std::string option;
  Origin origin;
  std::string reason;
};

// Something that would change the result, or that cannot be told.
struct Stop {
  std::string cause;
  Origin origin;
  std::string flag;            // Training can go on with this flag, as in "--data FILE", if there is one.
  bool needs_trainer = false;  // our runtime has nothing like it
};

struct CarryOver {
  std::vector<CarriedFlag> carried;
  std::vector<LeftBehind> left_behind;
  std::vector<Stop> stops;
  std::vector<std::string> assumptions;

  // Returns flags for `train`, which go before the user's own.
  std::vector<std::string> words() const;
};

// `given` holds the user's own flags by their first names, as in "--lr", and "--without NAME" for each of those.
// They are not carried over, and they lift their stops. Throws InputError where the files cannot be read.
CarryOver carry_over(const std::vector<fs::path>& files, const std::set<std::string>& given);

std::string format_carry_over(const CarryOver& carried);

}  // namespace headroom::setup
