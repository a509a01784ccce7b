#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "app/report/page/document.h"
#include "app/report/page/escaping.h"

namespace headroom::report {
namespace {

// Fixed, so that the same report has the same bytes in any window.
constexpr size_t kLineWidth = 120;
constexpr size_t kGapWidth = 2;

using Lines = std::vector<std::string>;

void wrap_into(Lines& lines, std::string_view text, size_t width) {
  const std::string clean = printable(text);
  lines.emplace_back();
  for (const std::string_view word : split(clean, ' ')) {
    if (!lines.back().empty() && display_width(lines.back()) + 1 + display_width(word) > width) lines.emplace_back();
    lines.back().append(lines.back().empty() ? "" : " ").append(word);
  }
}

std::string wrapped(std::string_view lead, std::string_view text) {
  Lines lines;
  wrap_into(lines, text, kLineWidth - lead.size());
  return fmt::format("{}{}\n", lead, join(lines, "\n" + std::string(lead.size(), ' ')));
}

std::string text_of(const Heading& heading) {
  return fmt::format("\n{}\n{}\n", printable(heading.text),
                     std::string(std::min(display_width(heading.text), kLineWidth), '='));
}

std::string text_of(const Paragraph& paragraph) { return "\n" + wrapped("", paragraph.text); }

std::string text_of(const Code& code) { return fmt::format("\n  {}\n", printable(code.text)); }

std::string text_of(const Bullets& bullets) {
  std::string text = "\n";
  for (const std::string& item : bullets.items) text += wrapped("- ", item);
  return text;
}

std::string text_of(const Facts& facts) {
  std::string text = "\n";
  for (const Fact& fact : facts.items)
    text +=
        wrapped("  ", fmt::format("{}: {}{}{}", fact.label, fact.value, fact.detail.empty() ? "" : ", ", fact.detail));
  return text;
}

// The widest column gives way first, and none is narrower than its longest word.
std::vector<size_t> column_widths(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().cells.size());
  std::vector<size_t> least = widths;
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.cells.size(); ++column) {
      Lines lines = row.cells[column].details;
      lines.push_back(row.cells[column].text);
      for (const std::string& line : lines) {
        widths[column] = std::max(widths[column], display_width(line));
        for (const std::string_view word : split(line, ' '))
          least[column] = std::max(least[column], display_width(word));
      }
    }
  }
  while (std::reduce(widths.begin(), widths.end()) + (kGapWidth * (widths.size() - 1)) > kLineWidth) {
    size_t* widest = nullptr;
    for (size_t column = 0; column < widths.size(); ++column) {
      if (widths[column] > least[column] && (widest == nullptr || widths[column] > *widest)) widest = &widths[column];
    }
    if (widest == nullptr) break;
    --*widest;
  }
  return widths;
}

std::string text_of(const Row& row, const std::vector<size_t>& widths, TableLook look) {
  std::vector<Lines> columns(row.cells.size());
  size_t height = 0;
  for (size_t column = 0; column < columns.size(); ++column) {
    wrap_into(columns[column], row.cells[column].text, widths[column]);
    for (const std::string& detail : row.cells[column].details) wrap_into(columns[column], detail, widths[column]);
    height = std::max(height, columns[column].size());
  }
  std::string text;
  for (size_t line = 0; line < height; ++line) {
    for (size_t column = 0; column < columns.size(); ++column) {
      columns[column].resize(height);
      const std::string& part = columns[column][line];
      const size_t padding = widths[column] - std::min(widths[column], display_width(part));
      const size_t before = look == TableLook::figures && column > 0 ? padding : 0;
      text.append(before, ' ').append(part).append(padding - before + kGapWidth, ' ');
    }
    while (text.ends_with(' ')) text.pop_back();
    text += '\n';
  }
  if (!row.remark.empty()) text += wrapped("  ", row.remark);
  // On one line however long, to be pasted.
  return row.command.empty() ? text : fmt::format("{}  {}\n", text, printable(row.command));
}

std::string text_of(const Table& table) {
  std::vector<Row> rows(1);
  for (const std::string& column : table.columns) rows.front().cells.push_back({column});
  rows.insert(rows.end(), table.rows.begin(), table.rows.end());
  const std::vector<size_t> widths = column_widths(rows);
  Row rule;
  for (const size_t width : widths) rule.cells.push_back({std::string(width, '-')});
  rows.insert(rows.begin() + 1, rule);

  std::string text = table.title.empty() ? "\n" : "\n" + wrapped("", table.title);
  for (const Row& row : rows) {
    text += text_of(row, widths, table.look);
    if (!row.command.empty() && &row != &rows.back()) text += '\n';
  }
  return text;
}

std::string text_of(const Tables& tables) {
  std::string text;
  for (const Table& table : tables.items) text += text_of(table);
  return text;
}

std::string text_of(const Figures& /*figures*/) { return ""; }

}  // namespace

std::string to_terminal(const Document& document) {
  std::string text = wrapped("", document.title);
  for (const Part& part : document.parts) text += std::visit([](const auto& each) { return text_of(each); }, part);
  return text;
}

}  // namespace headroom::report
