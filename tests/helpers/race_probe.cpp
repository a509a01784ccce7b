// The runtime under ThreadSanitizer. It cannot see into LibTorch's kernels, so each step also reads or writes a word
// that stands for each of its buffers.
#include <array>

#include "app/runtime/runtime_main.h"
#include "support/files.h"

// Nor can it see the counts that keep Gloo's objects alive.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's name
extern "C" const char* __tsan_default_suppressions() { return "race:libtorch_cpu.so\n"; }

int main(int argc, char** argv) {
  using namespace headroom;
  static std::array<volatile int64_t, 100'000> words{};
  const bool is_one_word = environment_variable("ONE_WORD").has_value();
  return runtime_main(argc, argv, [is_one_word](const Step& step, const BufferTable& /*buffers*/) {
    for (const Use& use : step.uses) {
      volatile int64_t& word = words.at(is_one_word ? 0 : use.buffer);
      const int64_t value = word;
      if (use.access != Access::read) word = value + 1;
    }
  });
}
