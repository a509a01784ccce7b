// Users' text stays text in every format.
#pragma once

#include <string>
#include <string_view>

namespace headroom::report {

// Valid UTF-8 on one line, with nothing that a terminal would obey or that would turn the line around.
std::string printable(std::string_view text);
// In a terminal's columns.
size_t display_width(std::string_view text);

// Each of these is printable too.
std::string escape_html(std::string_view text);
std::string escape_markdown(std::string_view text);
// Quoted as RFC 4180 has it, and with an apostrophe before what a spreadsheet would take for a formula.
std::string escape_csv(std::string_view text);

}  // namespace headroom::report
