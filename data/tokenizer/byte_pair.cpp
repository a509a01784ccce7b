#include "data/tokenizer/byte_pair.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <queue>

#include "data/unicode.h"

namespace headroom {
namespace {

// Printable Latin-1 bytes stand for themselves, and the rest take the code points from 256 on, in order.
const std::array<std::string, 256>& byte_spellings() {
  static const std::array<std::string, 256> all = [] {
    std::array<std::string, 256> spellings;
    int32_t next_spare = 256;
    for (int32_t byte = 0; byte < 256; ++byte) {
      const bool stands_for_itself = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      spellings.at(static_cast<size_t>(byte)) = to_utf8(stands_for_itself ? byte : next_spare++);
    }
    return spellings;
  }();
  return all;
}

uint64_t pair_key(TokenId left, TokenId right) {
  return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
}

// Older files write "left right", newer ones ["left", "right"].
std::pair<std::string, std::string> read_merge(const Json& merge, const JsonFields& model) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
    return {merge[0], merge[1]};
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  const size_t space = text.find(' ');
  if (space == std::string::npos) model.reject("merges", "must be a list of pairs of tokens");
  return {text.substr(0, space), text.substr(space + 1)};
}

}  // namespace

void append_byte_spelling(std::string_view bytes, std::string& spelling) {
  const std::array<std::string, 256>& spellings = byte_spellings();
  for (const char byte : bytes) {
    for (const char part : spellings[static_cast<unsigned char>(byte)]) spelling += part;
  }
}

std::string bytes_spelled_by(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const std::string_view letter = spelling.substr(0, first_code_point(spelling).bytes);
    const auto byte = std::ranges::find(byte_spellings(), letter) - byte_spellings().begin();
    bytes += byte < 256 ? std::string(1, static_cast<char>(byte)) : std::string(letter);
    spelling.remove_prefix(letter.size());
  }
  return bytes;
}

BytePairModel::BytePairModel(const JsonFields& model)
    : fuses_unknowns_(model.flag_or("fuse_unk", false)), takes_whole_words_(model.flag_or("ignore_merges", false)) {
  if (model.text_or("type", "BPE") != "BPE") {
    model.reject("type",
                 "is not BPE, the only kind supported; tokenize the data yourself and give JSON Lines of input_ids");
  }
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.text_or(key, "").empty()) model.reject(key, "is not supported");
  }
  if (model.number_or("dropout", 0, 0, 1) > 0) model.reject("dropout", "is not supported");
  const JsonFields ids = model.object("vocab");
  for (const auto& item : model.at("vocab").items()) {
    const auto id = static_cast<size_t>(ids.integer(item.key(), 0, kLargestTokenId));
    spellings_.resize(std::max(spellings_.size(), id + 1));
    spellings_[id] = vocabulary_.emplace(item.key(), static_cast<TokenId>(id)).first->first;
  }
  merges_into_itself_ = std::vector<std::atomic<bool>>(spellings_.size());

  never_merges_across_words_ = !takes_whole_words_ && id_of(kSpaceMark) >= 0;
  uint32_t rank = 0;
  for (const Json& merge : model.at("merges")) {
    const auto [left, right] = read_merge(merge, model);
    const TokenId result = id_of(left + right);
    if (id_of(left) < 0 || id_of(right) < 0 || result < 0)
      model.reject("merges", "joins tokens that are not in the vocabulary");
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, result};
    if (right.starts_with(kSpaceMark) && !left.ends_with(kSpaceMark)) never_merges_across_words_ = false;
  }
  if (model.has("unk_token")) unknown_id_ = id_of(model.text("unk_token"));
  const bool falls_back = model.flag_or("byte_fallback", false);
  for (size_t byte = 0; byte < fallback_ids_.size(); ++byte)
    fallback_ids_[byte] = falls_back ? id_of(fmt::format("<0x{:02X}>", byte)) : -1;
}

TokenId BytePairModel::id_of(std::string_view spelling) const {
  const auto found = vocabulary_.find(spelling);
  return found == vocabulary_.end() ? -1 : found->second;
}

std::string_view BytePairModel::spelling_of(TokenId id) const {
  return id >= 0 && id <= largest_id() ? spellings_[static_cast<size_t>(id)] : "";
}

int BytePairModel::fallback_byte_of(TokenId id) const {
  const auto byte = static_cast<int>(std::ranges::find(fallback_ids_, id) - fallback_ids_.begin());
  return byte < 256 ? byte : -1;
}

void BytePairModel::encode(std::string_view word, std::vector<TokenId>& ids) const {
  while (never_merges_across_words_) {
    size_t cut = 0;
    while (word.substr(cut).starts_with(kSpaceMark)) cut += kSpaceMark.size();
    cut = word.find(kSpaceMark, cut);
    if (cut == std::string_view::npos) break;
    encode_word(word.substr(0, cut), ids);
    word.remove_prefix(cut);
  }
  encode_word(word, ids);
}

void BytePairModel::encode_word(std::string_view word, std::vector<TokenId>& ids) const {
  const TokenId whole = id_of(word);
  if (whole >= 0 && (takes_whole_words_ || merges_into_itself_[static_cast<size_t>(whole)])) {
    ids.push_back(whole);
    return;
  }
  const size_t first = ids.size();
  append_letters(word, ids);
  merge_from(first, ids);
  if (ids.size() == first + 1 && ids.back() == whole) merges_into_itself_[static_cast<size_t>(whole)] = true;
}

void BytePairModel::append_letters(std::string_view word, std::vector<TokenId>& ids) const {
  const auto fallback_id = [this](char byte) { return fallback_ids_[static_cast<unsigned char>(byte)]; };
  for (bool follows_unknown = false; !word.empty();) {
    const std::string_view letter = word.substr(0, first_code_point(word).bytes);
    word.remove_prefix(letter.size());
    const bool is_fused = std::exchange(follows_unknown, false) && fuses_unknowns_;
    if (const TokenId id = id_of(letter); id >= 0) {
      ids.push_back(id);
    } else if (std::ranges::all_of(letter, [&](char byte) { return fallback_id(byte) >= 0; })) {
      for (const char byte : letter) ids.push_back(fallback_id(byte));
    } else if (unknown_id_ >= 0) {
      if (!is_fused) ids.push_back(unknown_id_);
      follows_unknown = true;
    }
  }
}

// A linked list and a heap, so that a very long word does not take quadratic time.
void BytePairModel::merge_from(size_t first, std::vector<TokenId>& ids) const {
  struct Symbol {
    TokenId id;
    size_t previous;
    size_t next;
  };
  std::vector<Symbol> symbols(ids.size() - first);
  for (size_t index = 0; index < symbols.size(); ++index) symbols[index] = {ids[first + index], index - 1, index + 1};

  struct Candidate {
    uint32_t rank;
    size_t left;
    TokenId left_id;
    TokenId right_id;
    TokenId result;

    bool operator<(const Candidate& other) const { return std::pair(rank, left) > std::pair(other.rank, other.left); }
  };
  std::vector<Candidate> storage;
  storage.reserve(symbols.size());
  std::priority_queue candidates(std::less<>(), std::move(storage));
  const auto id_after = [&](size_t left) {
    return symbols[left].next < symbols.size() ? symbols[symbols[left].next].id : -1;
  };
  const auto offer = [&](size_t left) {
    if (left >= symbols.size() || id_after(left) < 0) return;
    if (const auto found = merges_.find(pair_key(symbols[left].id, id_after(left))); found != merges_.end())
      candidates.push({found->second.rank, left, symbols[left].id, id_after(left), found->second.result});
  };
  for (size_t left = 0; left < symbols.size(); ++left) offer(left);

  while (!candidates.empty()) {
    const auto [rank, left, left_id, right_id, result] = candidates.top();
    candidates.pop();
    if (symbols[left].id != left_id || id_after(left) != right_id) continue;  // a neighbour was merged first
    Symbol& right = symbols[symbols[left].next];
    symbols[left].id = result;
    symbols[left].next = right.next;
    right.id = -1;
    if (right.next < symbols.size()) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  ids.resize(first);
  for (size_t index = 0; index < symbols.size(); index = symbols[index].next) ids.push_back(symbols[index].id);
}

}  // namespace headroom
