// Holds a page's content, apart from how it is written: as HTML, as Markdown or for a terminal.
// Every string but a figure's SVG is plain text, and only the writers escape it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "support/names.h"

namespace headroom::report {

// Never the only sign of a meaning: the text says it too.
enum class Tone : uint8_t { plain, strong, good, warning, bad, muted };
constexpr auto names_of(Tone /*tag*/) { return spellings("plain", "strong", "good", "warning", "bad", "muted"); }

struct Heading {
  std::string text;
};

struct Paragraph {
  std::string text;
  Tone tone = Tone::plain;
};

struct Code {
  std::string text;
};

struct Bullets {
  std::vector<std::string> items;
};

struct Fact {
  std::string label;
  std::string value;
  std::string detail;
};

struct Facts {
  std::vector<Fact> items;
};

struct TableCell {
  std::string text;
  std::vector<std::string> details;
  Tone tone = Tone::plain;
};

struct Row {
  std::vector<TableCell> cells;  // the first names the row
  std::string remark;            // It stands under the whole row, as the command does.
  std::string command;
};

enum class TableLook : uint8_t { words, counts, figures, matrix };
constexpr auto names_of(TableLook /*tag*/) { return spellings("words", "counts", "figures", "matrix"); }

struct Table {
  std::string title;
  TableLook look = TableLook::words;
  std::vector<std::string> columns;
  std::vector<Row> rows;
};

// Side by side, where there is room.
struct Tables {
  std::vector<Table> items;
};

struct LegendEntry {
  std::string key_svg;
  std::string label;
};

// Only HTML has figures, so a table holds their numbers too.
struct Figure {
  std::string title;
  std::string svg;
  std::string narrow_svg;  // Phones get this, where `svg` would take the page's whole width.
  std::vector<LegendEntry> legend;
  std::string caption;
};

struct Figures {
  std::vector<Figure> items;
  std::string title;  // With a title, they are a section of their own.
};

using Part = std::variant<Heading, Paragraph, Code, Bullets, Facts, Tables, Figures>;

struct Document {
  std::string title;
  std::vector<Part> parts;
};

// One file that needs no other, and no script.
std::string to_html(const Document& document);
std::string to_markdown(const Document& document);
std::string to_terminal(const Document& document);

}  // namespace headroom::report
