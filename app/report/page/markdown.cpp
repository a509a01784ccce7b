#include <fmt/format.h>

#include "app/report/page/document.h"
#include "app/report/page/escaping.h"

namespace headroom::report {
namespace {

std::string fenced(const std::string& lines) {
  std::string fence = "```";
  while (contains(lines, fence)) fence += '`';
  return fmt::format("\n{0}sh\n{1}{0}\n", fence, lines);
}

std::string markdown_of(const Heading& heading) { return fmt::format("\n## {}\n", escape_markdown(heading.text)); }

std::string markdown_of(const Paragraph& paragraph) { return fmt::format("\n{}\n", escape_markdown(paragraph.text)); }

std::string markdown_of(const Code& code) { return fenced(printable(code.text) + "\n"); }

std::string markdown_of(const Bullets& bullets) {
  std::string text = "\n";
  for (const std::string& item : bullets.items) text += fmt::format("- {}\n", escape_markdown(item));
  return text;
}

std::string markdown_of(const Facts& facts) {
  Bullets bullets;
  for (const Fact& fact : facts.items)
    bullets.items.push_back(
        fmt::format("{}: {}{}{}", fact.label, fact.value, fact.detail.empty() ? "" : ", ", fact.detail));
  return markdown_of(bullets);
}

// A row cannot span columns, so its remark and its command follow the table.
std::string markdown_of(const Table& table) {
  std::string text = table.title.empty() ? "\n|" : fmt::format("\n**{}**\n\n|", escape_markdown(table.title));
  std::string rule = "\n|";
  for (const std::string& column : table.columns) {
    text += fmt::format(" {} |", escape_markdown(column));
    rule += table.look == TableLook::figures && &column != table.columns.data() ? "--:|" : "---|";
  }
  text += rule;
  std::string commands;
  for (const Row& row : table.rows) {
    text += "\n|";
    for (const TableCell& cell : row.cells) {
      text += fmt::format(" {}", escape_markdown(cell.text));
      for (const std::string& detail : cell.details) text += fmt::format("<br>{}", escape_markdown(detail));
      text += " |";
    }
    if (!row.remark.empty())
      commands += fmt::format("# {}: {}\n", printable(row.cells.front().text), printable(row.remark));
    if (!row.command.empty()) commands += fmt::format("{}\n", printable(row.command));
  }
  return text + "\n" + (commands.empty() ? "" : fenced(commands));
}

std::string markdown_of(const Tables& tables) {
  std::string text;
  for (const Table& table : tables.items) text += markdown_of(table);
  return text;
}

std::string markdown_of(const Figures& /*figures*/) { return ""; }

}  // namespace

std::string to_markdown(const Document& document) {
  std::string text = fmt::format("# {}\n", escape_markdown(document.title));
  for (const Part& part : document.parts) text += std::visit([](const auto& each) { return markdown_of(each); }, part);
  return text;
}

}  // namespace headroom::report
