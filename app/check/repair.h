// Edits copies of a set-up's files until the job fits and its mistakes are gone. Each edit is judged by reading the
// edited files again, so what is reported is what they really say.
#pragma once

#include "app/check/examination.h"

namespace headroom {

struct Repair {
  setup::Workspace workspace;
  Examination examination;  // of the edited files
  bool has_edits = false;

  // With a model, that it fits. Without, that nothing is known to stop it.
  bool is_sound() const;
  // Returns an empty text where there are sound edits to write.
  std::string why_nothing_to_write() const;
};

Repair repair(const setup::Workspace& workspace, const CheckRequest& request, const Examination& examination);

// Fewest changes first, and those that alter the result of training last.
void order_by_least_change(Answer& answer);

// The edited files by their names in a new folder, with references among them made relative; and the diff.
struct Copies {
  std::map<std::string, std::string> files;
  std::set<std::string> private_files;  // Their originals are not readable by everyone.
  std::string diff;
};
Copies copies_of(const setup::Workspace& original, const Repair& repair, const CheckRequest& request,
                 const fs::path& folder);

}  // namespace headroom
