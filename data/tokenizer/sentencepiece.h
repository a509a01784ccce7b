// A SentencePiece tokenizer.model. The library would cost `headroom` its quick start, and a few fields are all we need.
#pragma once

#include <string>
#include <vector>

#include "data/tokenizer/byte_pair.h"

namespace headroom {

// The fields, numbers and defaults are those of sentencepiece_model.proto (google/sentencepiece).
struct SentencePieceModel {
  enum class Type : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

  struct Piece {
    std::string text;
    float score = 0;
    Type type = Type::normal;
  };

  std::vector<Piece> pieces;  // A piece's id is its index.
  bool is_byte_pair = false;
  bool falls_back_to_bytes = false;
  bool ends_words_with_spaces = false;
  bool maps_letters = false;
  bool adds_leading_space = true;
  bool removes_extra_spaces = true;
  bool marks_spaces = true;
  std::string start_piece = "<s>";
  std::string end_piece = "</s>";
};

SentencePieceModel read_sentencepiece_model(const fs::path& path);

// Each pair of ids that spells a third piece, in the order of merging: by that piece's score as SentencePiece has it,
// or by its id as transformers' LlamaTokenizer does.
std::vector<std::pair<TokenId, TokenId>> merges_of(const SentencePieceModel& model, bool ranks_by_id);

}  // namespace headroom
