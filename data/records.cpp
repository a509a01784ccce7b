#include "data/records.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "data/unicode.h"
#include "support/errors.h"
#include "support/pasted_text.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr size_t kLargestRecordBytes = 64 * kMiB;  // over ten times the text of the longest sequence
constexpr std::string_view kNoRecord =
    "expected a record, {...}; data is a JSON list of objects, one object on each line, or a .txt file, and a table "
    "needs its extension, such as .csv";
constexpr size_t kStretchBytes = 128 * kKiB;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool starts_as_json(std::string_view text) {
  if (text = trim(text); text.starts_with('[')) text = trim(text.substr(1));
  return text.starts_with('{') && trim(text.substr(1)).starts_with('"');
}

void drop_trailing_comma(std::string& json) {
  const size_t last = json.find_last_not_of(" \t\r\n");
  if (last != std::string::npos && json[last] == ',') json[last] = ' ';
}

// The last place where every tokenizer would start a token anyway: at a lone space before a word, or after a lone
// line end. In text with neither, between two letters.
size_t last_cut(std::string_view text) {
  const auto is_letter = [&](size_t index) { return std::isalpha(static_cast<unsigned char>(text[index])) != 0; };
  for (size_t cut = text.size() - 2; cut > text.size() / 2; --cut) {
    if (text[cut] == ' ' && is_letter(cut - 1) && is_letter(cut + 1)) return cut;
  }
  for (size_t cut = text.size() - 4; cut > text.size() / 2; --cut) {
    const std::string_view before = text.substr(0, cut - (text[cut - 2] == '\r' ? 2 : 1));
    if (text[cut - 1] == '\n' && !is_white_space(last_code_point(before).point) &&
        !is_white_space(first_code_point(text.substr(cut)).point))
      return cut;
  }
  size_t cut = text.size() - 1;
  while (cut > text.size() - 4 && (is_continuation_byte(text[cut]) || text[cut - 1] == '\r')) --cut;
  return cut;
}

}  // namespace

RecordReader::RecordReader(const fs::path& file, std::string name, bool may_be_plain_text)
    : name_(std::move(name)), stream_(file) {
  is_plain_text_ = may_be_plain_text && !starts_as_json(ahead(kKiB));
  if (is_plain_text_) return;
  if (ahead(4).starts_with("PAR1") || ahead(4).starts_with("PK\3\4") || ahead(4).starts_with("\x1F\x8B"))
    reject(1,
           "this is Parquet, a spreadsheet or an archive; give Parquet and gzip their usual extensions, and save a "
           "spreadsheet as CSV");
  skip_separators();
  is_in_array_ = ahead(1).starts_with('[');
  if (is_in_array_) take(1);
}

void RecordReader::reject(int64_t line, std::string_view cause) const {
  throw InputError(fmt::format("{}:{}: {}", name_, line, cause));
}

// Shorter only at the end of the file.
std::string_view RecordReader::ahead(size_t least_bytes) {
  if (buffer_.size() - position_ < least_bytes) {
    buffer_.erase(0, std::exchange(position_, 0));
    while (buffer_.size() < least_bytes && stream_.read_more(buffer_)) {
    }
  }
  return std::string_view(buffer_).substr(position_);
}

std::string_view RecordReader::take(size_t bytes) {
  const std::string_view taken = std::string_view(buffer_).substr(position_, bytes);
  line_ += std::ranges::count(taken, '\n');
  position_ += taken.size();
  return taken;
}

bool RecordReader::skip_comment() {
  const bool is_line = ahead(2).starts_with("//");
  if (!is_line && !ahead(2).starts_with("/*")) return false;
  const int64_t first_line = line_;
  for (take(2); !ahead(2).empty() && !ahead(2).starts_with(is_line ? "\n" : "*/");) take(1);
  if (!is_line && take(2).empty()) reject(first_line, "a comment is never closed");
  return true;
}

// Files that were joined have a byte-order mark in between.
void RecordReader::skip_separators() {
  for (std::string_view rest = ahead(3); !rest.empty(); rest = ahead(3)) {
    const size_t bytes = rest.starts_with(kByteOrderMark) ? kByteOrderMark.size() : rest.find_first_not_of(" \t\r\n,");
    if (bytes == 0 && !skip_comment()) return;
    take(bytes);
  }
}

// An object that is never closed ends with its line, so that the parser's error names that line and not the next
// record's.
Record RecordReader::next_object() {
  Record record{.line = line_};
  int64_t depth = 0;
  bool in_string = false;
  for (std::string_view rest = ahead(3); !rest.empty(); rest = ahead(3)) {
    if (record.text.size() > kLargestRecordBytes)
      reject(record.line,
             fmt::format("this record is larger than {}, or is never closed", format_bytes(kLargestRecordBytes)));
    const auto matters = [in_string](char letter) {
      return letter == '"' || letter == '\n' || letter == '\\' ||
             (!in_string && (letter == '{' || letter == '}' || letter == ']' || letter == '/' || letter == 'N'));
    };
    const char letter = rest.front();
    if (!matters(letter)) {
      record.text += take(static_cast<size_t>(std::ranges::find_if(rest, matters) - rest.begin()));
    } else if (letter == '\n' && (in_string || (!is_in_array_ && rest.starts_with("\n{")))) {
      break;
    } else if (rest.starts_with("NaN")) {  // how Python writes an empty cell of a table
      take(3);
      record.text += "null";
    } else if (const int64_t line = line_; letter == '/' && skip_comment()) {
      record.text.append(" ").append(static_cast<size_t>(line_ - line), '\n');
    } else {
      if (letter == '}' || letter == ']') drop_trailing_comma(record.text);
      record.text += take(letter == '\\' ? 2 : 1);
      if (letter == '"') in_string = !in_string;
      if (letter == '{') ++depth;
      if (letter == '}' && --depth == 0) break;
    }
  }
  record.text.resize(trim(record.text).size());
  return record;
}

std::optional<Record> RecordReader::next_stretch() {
  const std::string_view rest = ahead(kStretchBytes).substr(0, kStretchBytes);
  if (rest.empty()) return std::nullopt;
  const int64_t line = line_;
  const std::string_view text = take(rest.size() < kStretchBytes ? rest.size() : last_cut(rest));
  const std::string_view invalid = strip_front(text, [](int32_t point) { return point > 0; });
  if (!invalid.empty()) reject(line_ - std::ranges::count(invalid, '\n'), "the text is not UTF-8; save it as UTF-8");
  return Record{with_unix_line_ends(std::string(text)), line};
}

std::optional<Record> RecordReader::next() {
  if (is_plain_text_) return next_stretch();
  skip_separators();
  if (ahead(1).starts_with('{')) {
    has_record_ = true;
    return next_object();
  }
  if (is_in_array_ && ahead(1).empty()) reject(line_, "the list is never closed; the file may be cut short");
  if (is_in_array_ && ahead(1).starts_with(']')) {
    take(1);
    skip_separators();
    is_in_array_ = false;
    if (!ahead(1).empty()) reject(line_, "more follows the end of the list");
  }
  if (ahead(1).empty()) return std::nullopt;
  if (is_in_array_ || !has_record_) reject(line_, kNoRecord);
  Record stray{.line = line_, .is_stray = true};
  while (!ahead(2).empty() && !ahead(2).starts_with("\n{")) take(1);
  return stray;
}

Json parse_record(const Record& record, const std::string& file) {
  if (record.is_stray) throw InputError(fmt::format("{}:{}: {}", file, record.line, kNoRecord));
  try {
    return parse_json(record.text, file, record.line);
  } catch (const InputError& error) {
    const std::string_view after_name = std::string_view(error.what()).substr(file.size());
    if (!after_name.starts_with(": ")) throw;
    throw InputError(fmt::format("{}:{}{}", file, record.line, after_name));
  }
}

}  // namespace headroom
