#include <fmt/format.h>

#include <algorithm>

#include "app/report/page/document.h"
#include "app/report/page/escaping.h"
#include "app/report/page/style.h"
#include "app/report/page/svg.h"

namespace headroom::report {
namespace {

// The policy holds the page to its word, should any text ever get past the escaping.
constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
)";

std::string class_of(Tone tone) { return tone == Tone::plain ? "" : fmt::format(R"( class="{}")", name_of(tone)); }

// A flag in a sentence is not broken at its hyphens.
std::string prose_html(const std::string& text) {
  constexpr size_t kLongestFlag = 24;
  const std::string escaped = escape_html(text);
  std::vector<std::string> words;
  for (const std::string_view word : split(escaped, ' ')) {
    const bool is_flag = word.starts_with("--") && word.size() <= kLongestFlag;
    words.push_back(is_flag ? fmt::format(R"(<span class="flag">{}</span>)", word) : std::string(word));
  }
  return join(words, " ");
}

std::string small(const std::string& text) {
  return text.empty() ? "" : fmt::format("<small>{}</small>", prose_html(text));
}

// Lines break between flags, and not at their hyphens.
std::string flags_html(const std::string& text) {
  return fmt::format("<span>{}</span>", replace_all(escape_html(text), " --", "</span> <span>--"));
}

std::string html_of(const Heading& heading) { return fmt::format("<h2>{}</h2>\n", escape_html(heading.text)); }

std::string html_of(const Paragraph& paragraph) {
  return fmt::format("<p{}>{}</p>\n", class_of(paragraph.tone), escape_html(paragraph.text));
}

std::string html_of(const Code& code) { return fmt::format("<pre>{}</pre>\n", flags_html(code.text)); }

std::string html_of(const Bullets& bullets) {
  std::string html;
  for (const std::string& item : bullets.items) html += fmt::format("<li>{}</li>\n", prose_html(item));
  return fmt::format("<ul>\n{}</ul>\n", html);
}

std::string html_of(const Facts& facts) {
  std::string html;
  for (const Fact& fact : facts.items) {
    html += fmt::format("<div><dt>{}</dt><dd>{}{}</dd></div>\n", escape_html(fact.label), escape_html(fact.value),
                        small(fact.detail));
  }
  return fmt::format("<dl>\n{}</dl>\n", html);
}

// On a phone, each row of a wide table becomes a card.
bool stacks(const Table& table) {
  return table.look != TableLook::matrix && table.columns.size() > (table.look == TableLook::figures ? 4 : 2);
}

std::string html_of(const Row& row, const Table& table) {
  std::string html = "<tbody><tr>";
  for (size_t column = 0; column < row.cells.size(); ++column) {
    const TableCell& cell = row.cells[column];
    std::string content = prose_html(cell.text);
    for (const std::string& detail : cell.details) content += small(detail);
    const std::string label =
        stacks(table) ? fmt::format(R"( data-column="{}")", escape_html(table.columns.at(column))) : "";
    html += column == 0 ? fmt::format(R"(<th scope="row"{}>{}</th>)", class_of(cell.tone), content)
                        : fmt::format("<td{}{}>{}</td>", class_of(cell.tone), label, content);
  }
  if (!row.remark.empty() || !row.command.empty()) {
    html += fmt::format(R"(</tr><tr class="under"><td colspan="{}">{}<code>{}</code></td>)", table.columns.size(),
                        small(row.remark), flags_html(row.command));
  }
  return html + "</tr></tbody>\n";
}

std::string html_of(const Table& table) {
  std::string html = table.title.empty() ? "<div>" : fmt::format("<div><h3>{}</h3>", escape_html(table.title));
  html += fmt::format(R"(<div class="scroll"><table class="{}{}"><thead><tr>)", name_of(table.look),
                      stacks(table) ? " stacks" : "");
  for (const std::string& column : table.columns)
    html += fmt::format(R"(<th scope="col">{}</th>)", escape_html(column));
  html += "</tr></thead>\n";
  for (const Row& row : table.rows) html += html_of(row, table);
  return html + "</table></div></div>\n";
}

std::string html_of(const Tables& tables) {
  std::string html;
  for (const Table& table : tables.items) html += html_of(table);
  if (tables.items.empty() || tables.items.front().look != TableLook::matrix)
    return fmt::format("<div class=\"tables\">\n{}</div>\n", html);
  constexpr double kColumnRem = 6.6;
  return fmt::format("<div class=\"tables matrices\" style=\"--least: {:.1f}rem\">\n{}</div>\n",
                     1 + (kColumnRem * static_cast<double>(tables.items.front().columns.size())), html);
}

std::string html_of(const Figures& figures) {
  std::string html;
  for (const Figure& figure : figures.items) {
    std::string legend;
    for (const LegendEntry& entry : figure.legend)
      legend += fmt::format("<span>{}{}</span>", entry.key_svg, escape_html(entry.label));
    const bool is_wide = !figure.narrow_svg.empty();
    html += fmt::format("<figure{}><figcaption>{}</figcaption>\n{}\n<div class=\"legend\">{}</div>{}</figure>\n",
                        is_wide ? R"( class="wide")" : "", escape_html(figure.title),
                        is_wide ? fmt::format(R"(<div class="on-wide">{}</div><div class="on-narrow">{}</div>)",
                                              figure.svg, figure.narrow_svg)
                                : figure.svg,
                        legend, small(figure.caption));
  }
  return fmt::format("<section>{}<div class=\"charts\">\n{}</div></section>\n",
                     figures.title.empty() ? "" : html_of(Heading{figures.title}), html);
}

}  // namespace

std::string to_html(const Document& document) {
  std::string html = fmt::format("{0}<title>{1}</title>\n<style>{2}</style>\n</head>\n<body>\n{3}\n<h1>{1}</h1>\n",
                                 kHead, escape_html(document.title), kStyleSheet, fill_definitions());
  for (const Part& part : document.parts) html += std::visit([](const auto& each) { return html_of(each); }, part);
  return html + "</body>\n</html>\n";
}

}  // namespace headroom::report
