// Holds a report's settings as they were typed, on the command line or in a YAML or JSON file.
#pragma once

#include <string>
#include <vector>

#include "support/files.h"

namespace headroom::report {

// A key and its value, which is text, a list or a map.
struct Entry {
  std::string key;    // in lower case, with hyphens
  std::string name;   // the key as typed
  std::string place;  // Errors cite this: the flag, or the file, line and key.
  std::string text;
  std::vector<Entry> children;  // The items of a list have no key.

  bool is_empty() const { return text.empty() && children.empty(); }
  // Each throws InputError where the value has another shape.
  const std::string& scalar() const;
  std::vector<Entry> items() const;  // Returns a list's items, or the parts of a text between commas.
  std::vector<Entry> pairs() const;  // Returns a map's pairs, or those of "a=1,b=2". A lone item has no key.

  [[noreturn]] void reject(std::string_view cause) const;
};

std::vector<Entry> read_entries(const fs::path& file);

}  // namespace headroom::report
