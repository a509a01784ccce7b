// Evaluates a script's expressions, and whether its statements run, as far as its text and its options tell.
#pragma once

#include "importers/readers/python/source.h"

namespace headroom::setup {

class PythonValues {
 public:
  // The options are looked up in `facts` when they are needed, so later changes to them count.
  PythonValues(const PythonSource& source, const Facts& facts);

  struct Option {
    std::string name;
    Span fallback;  // empty where it has none
  };
  // Returns the options that the script declares with argparse, in dataclasses, or in a function that fire or typer
  // runs.
  const std::vector<Option>& options() const { return options_; }

  // A number, string, boolean, torch dtype, or a list of them with commas between. None is "".
  std::optional<std::string> value_of(Span span);
  // The option that this only hands on, as in `args.batch_size`.
  const Fact* option_behind(Span span);
  // Returns the name of the framework's option that this hands on, where nothing gives that option a value.
  std::string unstated_option_behind(Span span);
  // Returns whether this is the dtype that an option names, whichever side of a conditional expression is taken.
  bool turns_dtype_option_into_object(Span span);
  // Returns the call whose result this is.
  const Call* call_behind(Span span);
  // Returns nothing unless this is a dictionary that can be read in full.
  std::optional<Keywords> entries_of(Span span);
  // With those of each dictionary after **. `is_complete` is false where one of those cannot be read.
  struct AllKeywords {
    Keywords keywords;
    bool is_complete = true;
  };
  AllKeywords keywords_of(const Call& call);

  Truth runs(size_t offset);
  // Whether the call runs, and its result is then handed to something else.
  Truth is_handed_on(const Call& call);

 private:
  // Counts the work, so that no script can make it endless.
  class Step;

  void find_options();
  bool is_entry_point(const Function& function) const;
  // Follows names to the expression that they were given, and conditional expressions to the side that is taken.
  Span resolved(Span span);
  std::optional<Span> assigned_to(Span name);
  std::optional<Span> argument_for(const Function& function, size_t position) const;
  std::string option_name(Span span) const;
  std::optional<std::string> literal(Span span);
  std::optional<std::string> computed(Span span);
  bool add_later_entries(std::string_view name, Keywords& entries);
  Truth holds(Span condition);
  Truth compares(Span condition);
  Truth enters(size_t block);
  Truth is_chosen(size_t offset);
  Truth flows_on(Span expression);

  const PythonSource& source_;
  const Facts& facts_;
  std::vector<Option> options_;
  std::map<std::string, std::string> unset_;  // what an option is where nothing gives it a value
  bool parses_dataclasses_ = false;
  std::map<size_t, Truth> called_;  // It says whether each function is called, within one question.
  int depth_ = 0;
  int64_t steps_ = 0;
};

}  // namespace headroom::setup
