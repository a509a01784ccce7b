// Causal attention, a block of queries at a time against only the keys that they can see. One piece of work is one
// sample's K/V head, with all the query heads that share it.
#include <omp.h>

#include "planner/operators/kernel_table.h"
#include "runtime/kernels/cpu/small_product.h"
#include "support/units.h"

namespace headroom::cpu {
namespace {

static_assert(kCpuAttentionRows % kTileRows == 0);

// One head's columns of one sample's rows, in the caller's memory.
struct Head {
  Values values;
  int64_t first = 0;
  int64_t stride = 0;
};

class Piece {
 public:
  Piece(const Attention& attention, int64_t piece)
      : attention_(attention),
        shape_(attention.shape),
        kv_head_(piece % shape_.kv_heads),
        start_(attention.starts[static_cast<size_t>(piece / shape_.kv_heads)]),
        tokens_(attention.starts[static_cast<size_t>(piece / shape_.kv_heads) + 1] - start_),
        width_(round_up(shape_.head_width, kTileColumns)),
        length_(cpu_attention_padded_tokens(tokens_)),
        free_(attention.scratch.data() + (std::ssize(attention.scratch) / threads() * omp_get_thread_num())) {}

  template <typename Vectors>
  void forward(Vectors vectors) {
    const Matrix keys = load_transposed(kv(attention_.key));
    const Matrix values = load(take(length_, width_), kv(attention_.value), 0, tokens_, tokens_);
    const Matrix queries = take(kCpuAttentionRows, width_);
    const Matrix scores = take(kCpuAttentionRows, length_);
    for_each_block([&](int64_t head, const Block& block) {
      load(queries, own(attention_.query, head), block.first, block.rows, kCpuAttentionRows, shape_.scale);
      multiply(vectors, {block.rows, block.keys}, scores, queries, keys.from(0, block.first_key), shape_.head_width,
               false);
      for (int64_t row = 0; row < block.rows; ++row) {
        const std::span<float> seen = mask(scores, block, row);
        const auto [largest, sum] = exponentiate(seen.data(), std::ssize(seen));
        log_sum(head, block.first + row) = largest + std::log(sum);
        const float inverse = 1 / sum;
        for (float& score : seen) score *= inverse;
      }
      multiply(vectors, {block.rows, width_}, queries, scores, values.from(block.first_key), block.keys, false);
      store(queries, own(attention_.output, head), block.first, block.rows);
    });
  }

  template <typename Vectors>
  void backward(Vectors vectors, Values gradient, Values query_gradient, Values key_gradient, Values value_gradient) {
    const Matrix keys_across = load_transposed(kv(attention_.key));
    const Matrix values_across = load_transposed(kv(attention_.value));
    const Matrix keys = load(take(length_, width_), kv(attention_.key), 0, tokens_, tokens_, shape_.scale);
    const Matrix key_sums = load(take(length_, width_), {}, 0, 0, length_);
    const Matrix value_sums = load(take(length_, width_), {}, 0, 0, length_);
    const Matrix queries = take(kCpuAttentionRows, width_);
    const Matrix incoming = take(kCpuAttentionRows, width_);
    const Matrix shares = take(kCpuAttentionRows, length_);
    const Matrix slopes = take(kCpuAttentionRows, length_);
    for_each_block([&](int64_t head, const Block& block) {
      load(queries, own(attention_.query, head), block.first, block.rows, kCpuAttentionRows, shape_.scale);
      load(incoming, own(gradient, head), block.first, block.rows, kCpuAttentionRows);
      const Shape scores{block.rows, block.keys};
      multiply(vectors, scores, shares, queries, keys_across.from(0, block.first_key), shape_.head_width, false);
      multiply(vectors, scores, slopes, incoming, values_across.from(0, block.first_key), shape_.head_width, false);
      for (int64_t row = 0; row < block.rows; ++row)
        pass_softmax_back(mask(shares, block, row), mask(slopes, block, row).data(), log_sum(head, block.first + row));
      const Shape sums{block.keys, width_};
      multiply(vectors, sums, value_sums.from(block.first_key), shares.transposed(), incoming, block.rows, true);
      multiply(vectors, sums, key_sums.from(block.first_key), slopes.transposed(), queries, block.rows, true);
      multiply(vectors, {block.rows, width_}, queries, slopes, keys.from(block.first_key), block.keys, false);
      store(queries, own(query_gradient, head), block.first, block.rows);
    });
    store(key_sums, kv(key_gradient), 0, tokens_);
    store(value_sums, kv(value_gradient), 0, tokens_);
  }

 private:
  struct Block {
    int64_t first;
    int64_t rows;
    int64_t first_key;
    int64_t keys;
  };

  static void pass_softmax_back(std::span<float> scores, float* slopes, float log_sum) {
    float* const shares = scores.data();
    const int64_t count = std::ssize(scores);
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (int64_t key = 0; key < count; ++key) {
      shares[key] = exponential(shares[key] - log_sum);
      mean += shares[key] * slopes[key];
    }
    for (int64_t key = 0; key < count; ++key) slopes[key] = shares[key] * (slopes[key] - mean);
  }

  int64_t first_key_of(int64_t query) const {
    return shape_.window_tokens > 0 ? std::max<int64_t>(0, query + 1 - shape_.window_tokens) : 0;
  }

  template <typename Visit>
  void for_each_block(const Visit& visit) const {
    const int64_t group = shape_.heads / shape_.kv_heads;
    for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head) {
      for (int64_t first = 0; first < tokens_; first += kCpuAttentionRows) {
        const int64_t rows = std::min(kCpuAttentionRows, tokens_ - first);
        const int64_t first_key = first_key_of(first) / kTileColumns * kTileColumns;
        visit(head, Block{first, rows, first_key, first + rows - first_key});
      }
    }
  }

  // Zeroes what the query cannot see, up to the end of the last tile, and returns the rest.
  std::span<float> mask(const Matrix& scores, const Block& block, int64_t row) const {
    float* const first = scores.at(row, first_key_of(block.first + row) - block.first_key);
    float* const end = scores.at(row, block.first + row + 1 - block.first_key);
    std::fill(scores.at(row), first, 0.0F);
    std::fill(end, scores.at(row, block.keys + kTileRows), 0.0F);
    return {first, end};
  }

  float& log_sum(int64_t head, int64_t query) const {
    return attention_.log_sums[(head * attention_.starts.back()) + start_ + query];
  }

  Head head_of(Values values, int64_t head, int64_t heads) const {
    return {values, ((start_ * heads) + head) * shape_.head_width, heads * shape_.head_width};
  }
  Head own(const Strided& rows, int64_t head) const {
    return {rows.values, (start_ * rows.row_stride) + (head * shape_.head_width), rows.row_stride};
  }
  Head kv(const Strided& rows) const { return own(rows, kv_head_); }
  Head own(Values values, int64_t head) const { return head_of(values, head, shape_.heads); }
  Head kv(Values values) const { return head_of(values, kv_head_, shape_.kv_heads); }

  Matrix take(int64_t rows, int64_t columns) { return {std::exchange(free_, free_ + (rows * columns)), columns}; }

  // The rows of `room_rows` that the head does not fill are zero.
  Matrix load(const Matrix& target, const Head& head, int64_t first, int64_t rows, int64_t room_rows,
              double scale = 1) const {
    if (rows < room_rows || width_ > shape_.head_width) std::fill(target.at(0), target.at(room_rows), 0.0F);
    copy_in(target, head, first, rows, static_cast<float>(scale));
    return target;
  }

  Matrix load_transposed(const Head& head) {
    const Matrix target = take(width_, length_);
    std::fill(target.at(0), target.at(width_), 0.0F);
    copy_in(target.transposed(), head, 0, tokens_, 1);
    return target;
  }

  void copy_in(const Matrix target, const Head& head, int64_t first, int64_t rows, float scale) const {
    with_type(head.values.dtype, [&, columns = shape_.head_width]<typename Value>(Value /*zero*/) {
      for (int64_t row = 0; row < rows; ++row) {
        const Value* const source = head.values.as<Value>() + head.first + ((first + row) * head.stride);
        for (int64_t column = 0; column < columns; ++column) *target.at(row, column) = scale * widen(source[column]);
      }
    });
  }

  void store(const Matrix source, const Head& head, int64_t first, int64_t rows) const {
    with_type(head.values.dtype, [&, columns = shape_.head_width]<typename Value>(Value /*zero*/) {
      for (int64_t row = 0; row < rows; ++row) {
        Value* const target = head.values.as<Value>() + head.first + ((first + row) * head.stride);
        for (int64_t column = 0; column < columns; ++column) target[column] = narrow<Value>(source.at(row)[column]);
      }
    });
  }

  const Attention& attention_;
  const AttentionShape& shape_;
  int64_t kv_head_;
  int64_t start_;
  int64_t tokens_;
  int64_t width_;   // It includes padding.
  int64_t length_;  // It includes padding.
  float* free_;
};

int64_t pieces_of(const Attention& attention) { return (std::ssize(attention.starts) - 1) * attention.shape.kv_heads; }

}  // namespace

void attention_forward(const Attention& attention) {
  for_each_piece(pieces_of(attention), [&](int64_t piece, auto vectors) { Piece(attention, piece).forward(vectors); });
}

void attention_backward(const Attention& attention, Values gradient, Values query_gradient, Values key_gradient,
                        Values value_gradient) {
  for_each_piece(pieces_of(attention), [&](int64_t piece, auto vectors) {
    Piece(attention, piece).backward(vectors, gradient, query_gradient, key_gradient, value_gradient);
  });
}

}  // namespace headroom::cpu
