#include "app/report/capacity/entries.h"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "app/report/page/escaping.h"
#include "support/errors.h"
#include "support/json.h"
#include "support/names.h"
#include "support/pasted_text.h"

namespace headroom::report {
namespace {

// Anchors can make a small file stand for a huge one, or for an endless one.
constexpr size_t kMostEntries = 20'000;
constexpr int kDeepestNesting = 6;

std::string key_of(std::string_view name) {
  return replace_all(replace_all(lowercase(trim(name)), "_", "-"), " ", "-");
}

// Turns a Markdown fence, and a line of comment in JSON, into YAML's comments.
std::string with_yaml_comments(std::string text) {
  for (size_t at = text.find_first_not_of(" \n"); at < text.size();
       at = text.find_first_not_of(" \n", text.find('\n', at))) {
    if (text.compare(at, 3, "```") == 0 || text.compare(at, 3, "// ") == 0) text[at] = '#';
  }
  return text;
}

// JSON escapes a character past U+FFFF as two halves, which yaml-cpp refuses.
std::string with_whole_characters(std::string text) {
  constexpr size_t kPairLength = 12;
  for (size_t at = text.find('\\'); at < text.size(); at = text.find('\\', at + 2)) {
    const std::string pair = lowercase(text.substr(at, kPairLength));
    if (pair.size() < kPairLength || !pair.starts_with("\\ud") || pair.substr(6, 3) != "\\ud") continue;
    const Json character = Json::parse('"' + pair + '"', nullptr, /*allow_exceptions=*/false);
    if (character.is_string()) text.replace(at, kPairLength, character.get<std::string>());
  }
  return text;
}

class Reader {
 public:
  explicit Reader(const fs::path& file) : file_(file.string()) {}

  void fill(Entry& entry, const YAML::Node& node, int depth) {
    if (++count_ > kMostEntries || depth > kDeepestNesting)
      entry.reject("has more entries or levels than a report takes");
    if (node.IsScalar()) entry.text = trim(node.Scalar());
    if (node.IsSequence()) {
      for (const YAML::Node& item : node) {
        Entry child{.name = entry.name, .place = place_of(item, entry.name)};
        fill(child, item, depth + 1);
        if (!child.is_empty()) entry.children.push_back(std::move(child));
      }
    } else if (node.IsMap()) {
      for (const auto& pair : node) add_pair(entry, pair.first, pair.second, depth);
    }
  }

 private:
  std::string place_of(const YAML::Node& node, const std::string& name) const {
    return fmt::format("{}:{}: {}", file_, node.Mark().line + 1, printable(name));
  }

  void add_pair(Entry& map, const YAML::Node& key, const YAML::Node& value, int depth) {
    const std::string name(trim(key.Scalar()));
    Entry child{.key = key_of(name), .name = name, .place = place_of(key, name)};
    if (name.empty()) child.reject("a key must be a word");
    if (std::ranges::count(map.children, child.key, &Entry::key) > 0) child.reject("is given twice");
    fill(child, value, depth + 1);
    map.children.push_back(std::move(child));
  }

  std::string file_;
  size_t count_ = 0;
};

void check_is_utf8(const std::string& text, const fs::path& file) {
  if (contains(text, "\uFFFD")) return;
  for (size_t start = 0, line = 1; start < text.size(); ++line) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view part = std::string_view(text).substr(start, end - start);
    if (contains(printable(part), "\uFFFD") || part.find('\0') != std::string_view::npos)
      throw InputError(fmt::format("{}:{}: the text is not UTF-8; save it as UTF-8", file.string(), line));
    start = end + 1;
  }
}

// At a stray comma, yaml-cpp starts one empty document after another for ever.
void check_documents_end(const std::string& text) {
  struct Watcher final : YAML::EventHandler {
    int last_start = -1;

    void OnDocumentStart(const YAML::Mark& mark) override {
      if (std::exchange(last_start, mark.pos) == mark.pos) throw YAML::ParserException(mark, "a stray character");
    }
    void OnDocumentEnd() override {}
    void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
    void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
    void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t, const std::string&) override {}
    void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
    void OnSequenceEnd() override {}
    void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
    void OnMapEnd() override {}
  } watcher;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  while (parser.HandleNextDocument(watcher)) {
  }
}

}  // namespace

void Entry::reject(std::string_view cause) const { throw InputError(fmt::format("{}: {}", place, printable(cause))); }

const std::string& Entry::scalar() const {
  if (!children.empty()) reject("must be one value, not a list or a map");
  return text;
}

std::vector<Entry> Entry::items() const {
  for (const Entry& child : children) {
    if (!child.key.empty()) reject("must be a list, not a map");
  }
  std::vector<Entry> found = children;
  for (const std::string_view part : split(text, ',')) found.push_back({.place = place, .text = std::string(part)});
  return found;
}

std::vector<Entry> Entry::pairs() const {
  if (!children.empty() && !children.front().key.empty()) return children;
  std::vector<Entry> found;
  for (Entry& item : items()) {
    if (const size_t equals = item.text.rfind('='); equals != std::string::npos) {
      item.name = trim(item.text.substr(0, equals));
      item.key = key_of(item.name);
      item.text = std::string(trim(item.text.substr(equals + 1)));
    }
    const std::vector<Entry> inner = item.children.empty() ? std::vector{item} : item.pairs();
    found.insert(found.end(), inner.begin(), inner.end());
  }
  return found;
}

// JSON is read as the YAML that it is, which gives each key its line.
std::vector<Entry> read_entries(const fs::path& file) {
  const std::string plain = with_tabs_as_levels(with_plain_spaces(with_unix_line_ends(read_text_file(file))));
  const std::string text = with_whole_characters(with_yaml_comments(replace_all(plain, "\t", " ")));
  check_is_utf8(text, file);
  Entry root{.place = file.string()};
  try {
    check_documents_end(text);
    std::vector<YAML::Node> documents = YAML::LoadAll(text);
    const auto has_content = [](const YAML::Node& document) { return !document.IsNull(); };
    const auto first = std::ranges::find_if(documents, has_content);
    if (first == documents.end() || !first->IsMap())
      root.reject("must hold keys and their values, as in 'model: llama-7b'");
    if (std::ranges::count_if(documents, has_content) > 1) root.reject("holds several documents; a report takes one");
    Reader(file).fill(root, *first, 0);
  } catch (const YAML::Exception& error) {
    throw InputError(
        fmt::format("{}:{}: not valid YAML or JSON: {}", file.string(), error.mark.line + 1, printable(error.msg)));
  }
  return root.children;
}

}  // namespace headroom::report
