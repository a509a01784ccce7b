#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "support/json.h"

namespace headroom {

using TokenId = int32_t;

inline constexpr TokenId kLargestTokenId = (1 << 22) - 1;  // 16 times Gemma's vocabulary
inline constexpr std::string_view kSpaceMark = "\u2581";   // SentencePiece's spelling of a space

// GPT-2's printable spelling of bytes, and back. What spells no byte is kept.
void append_byte_spelling(std::string_view bytes, std::string& spelling);
std::string bytes_spelled_by(std::string_view spelling);

// The "model" of a tokenizer.json: byte-pair merges over the letters of a word. Threads may share one.
class BytePairModel {
 public:
  explicit BytePairModel(const JsonFields& model);
  BytePairModel(const BytePairModel&) = delete;
  BytePairModel& operator=(const BytePairModel&) = delete;
  ~BytePairModel() = default;

  void encode(std::string_view word, std::vector<TokenId>& ids) const;
  // -1 where there is none.
  TokenId id_of(std::string_view spelling) const;
  // Returns an empty text for an id that has no spelling.
  std::string_view spelling_of(TokenId id) const;
  // The byte that an id stands for under byte fallback, or -1.
  int fallback_byte_of(TokenId id) const;
  TokenId largest_id() const { return static_cast<TokenId>(spellings_.size()) - 1; }

 private:
  struct Merge {
    uint32_t rank;
    TokenId result;
  };

  struct TextHash {
    using is_transparent = void;
    size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
  };

  void encode_word(std::string_view word, std::vector<TokenId>& ids) const;
  void append_letters(std::string_view word, std::vector<TokenId>& ids) const;
  void merge_from(size_t first, std::vector<TokenId>& ids) const;

  std::unordered_map<std::string, TokenId, TextHash, std::equal_to<>> vocabulary_;
  std::vector<std::string_view> spellings_;  // A token's id is its index.
  std::unordered_map<uint64_t, Merge> merges_;
  // A token's flag is set once the merges were seen to turn its spelling into that token. Most words then take one
  // look-up.
  mutable std::vector<std::atomic<bool>> merges_into_itself_;
  std::array<TokenId, 256> fallback_ids_{};  // -1 for a byte that has none
  TokenId unknown_id_ = -1;                  // without one, unknown letters are dropped
  bool fuses_unknowns_;
  bool takes_whole_words_;
  bool never_merges_across_words_ = false;  // A text can then be cut before each run of spaces.
};

}  // namespace headroom
