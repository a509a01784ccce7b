// Fused kernels for the cpu device and for the host's optimizer, on plain row-major memory. All work in fp32, round
// once, and take no device memory.
#pragma once

#include <span>

#include "models/model.h"
#include "runtime/kernels/adamw_factors.h"

namespace headroom::cpu {

// With `libtorch`, the cpu device makes the calls that cuda does wherever they run on a CPU, so that tests reach them.
// With `cuda`, the plan has our CUDA kernels, and the cpu device runs its own best where there is none.
enum class Level : uint8_t { libtorch, portable, avx2, avx512, cuda };
constexpr auto names_of(Level /*tag*/) { return spellings("libtorch", "portable", "avx2", "avx512", "cuda"); }
// The processor's highest, or HEADROOM_CPU_KERNELS where that is lower.
Level level();

// Null where there are none.
struct Values {
  void* data = nullptr;
  DType dtype = DType::fp32;

  template <typename Value>
  Value* as() const {
    return static_cast<Value*>(data);
  }
};

struct Shape {
  int64_t rows = 0;
  int64_t columns = 0;
};

struct Norm {
  Shape shape;
  Values input;
  Values weight;
  float* inverse_deviations = nullptr;
  float* means = nullptr;   // Only a layer norm has them.
  float weight_offset = 0;  // This is added to the weight.
};
void norm_forward(const Norm& norm, Values bias, float epsilon, Values output);
// Adds to the parameters' gradients, where they are not null.
void norm_backward(const Norm& norm, Values gradient, Values input_gradient, bool adds, float* weight_gradient,
                   float* bias_gradient);

void swiglu_forward(int64_t count, Values gate, Values up, Values output);
void swiglu_backward(int64_t count, Values gate, Values up, Values gradient, Values gate_gradient, Values up_gradient);

// The table has a head's cosines and then its sines for each position. A direction of -1 turns back.
void rotate(Shape shape, int64_t head_width, int64_t rotary_width, const int64_t* positions, Values table,
            float direction, Values input, Values output);

// Each row's weighted loss goes to `losses`, and its logits become their gradient.
void cross_entropy(Shape shape, float* logits, const int64_t* labels, const float* weights, float* losses);

// One of the strides is 1; for a result, the column's.
struct Strided {
  Values values;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};
void multiply(Shape shape, int64_t depth, const Strided& result, const Strided& left, const Strided& right, bool adds);
// In fp32 too. MKL leaves AVX-512 unused on AMD's processors; docs/figures.md has the rates.
bool outruns_blas();

double sum_of_squares(int64_t count, Values values);

void dequantize_nf4(int64_t count, Nf4Record format, const unsigned char* records, Values weights);

struct Attention {
  AttentionShape shape;
  std::span<const int64_t> starts;  // Each sample has its start, and the end of the last follows.
  Strided query;
  Strided key;
  Strided value;
  Values output;
  float* log_sums = nullptr;  // [heads, tokens]
  std::span<float> scratch;   // an equal part for each thread, of cpu_attention_scratch_elements
};
int threads();
void attention_forward(const Attention& attention);
void attention_backward(const Attention& attention, Values gradient, Values query_gradient, Values key_gradient,
                        Values value_gradient);

struct AdamW {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double gradient_divisor = 1;  // It undoes the loss's scale, and clips.
  int64_t step = 1;
};
AdamWFactors factors_of(const AdamW& settings);
struct AdamWBuffers {
  int64_t count = 0;
  float* master = nullptr;
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  Values gradients;
  Values weights;  // optional: a 16-bit copy of the new master
};
void adamw(const AdamW& settings, const AdamWBuffers& buffers);

struct CodedMoment {
  unsigned char* codes = nullptr;  // If this is null, `values` are the moment itself, and not its blocks' scales.
  float* values = nullptr;
};

struct AdamW8BitBuffers {
  int64_t count = 0;
  Values master;  // A 16-bit one is rounded stochastically, from `first_noise` on.
  CodedMoment first_moment;
  CodedMoment second_moment;
  Values gradients;
  Values weights;  // optional: a 16-bit copy of the new master
  uint32_t first_noise = 0;
};

void adamw_8bit(const AdamW& settings, const AdamW8BitBuffers& buffers);

// Adds to a total in bf16, and rounds each sum stochastically, so that no number of small terms is lost.
void add_stochastically(int64_t count, const float* terms, uint32_t first_noise, Values total);

// Element i gets the noise first_noise + i x kNoiseStride.
void round_stochastically(int64_t count, const float* values, uint32_t first_noise, Values output);

}  // namespace headroom::cpu
