#pragma once

#include <gmock/gmock.h>

#include <random>
#include <string>

#include "../helpers/scratch_folder.h"
#include "models/source.h"
#include "planner/stacks/stacks.h"
#include "support/errors.h"

namespace headroom {

inline auto throws_input_error(const std::string& part) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(part));
}

inline Model model_from(const std::string& config) {
  return describe_model(ModelSource{.name = "test", .config_text = config, .config_origin = "config.json"});
}

inline Job job_of(const std::string& preset, const std::string& gpu, int64_t gpus, int64_t seq_len) {
  return {std::make_shared<Model>(describe_model(find_model(preset))),
          {.seq_len = seq_len, .global_batch = kDefaultGlobalBatch},
          {.gpu = find_gpu(gpu), .host = gpu_server_host(), .network = find_link("100gbit", ""), .gpus = gpus}};
}

// Seeded small jobs, of either kind of model, and strategies for them. No call or operator takes two draws, since
// compilers evaluate its operands in different orders and would then test different jobs.
class RandomJobs {
 public:
  explicit RandomJobs(uint64_t seed) : random_(seed) {}

  int64_t from(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % static_cast<uint64_t>(most - least + 1));
  }

  Job job() {
    const auto sized = [this](const std::string& key, int64_t unit, int64_t most) {
      return R"(, ")" + key + R"(": )" + std::to_string(unit * from(1, most));
    };
    std::string shared = sized("vocab_size", 997, 30);
    shared += from(0, 1) == 1 ? R"(, "tie_word_embeddings": true})" : R"(, "tie_word_embeddings": false})";
    std::string llama = R"({"model_type": "qwen3", "num_attention_heads": 8, "num_key_value_heads": 2)";
    llama += sized("hidden_size", 256, 4);
    llama += sized("intermediate_size", 501, 6);
    llama += sized("num_hidden_layers", 1, 5);
    std::string gpt2 = R"({"model_type": "gpt2", "n_head": 4)";
    gpt2 += sized("n_embd", 256, 4);
    gpt2 += sized("n_layer", 1, 5);
    const int64_t gpus = from(1, 4);
    Job made = job_of("gpt2", "a100-40gb-pcie", gpus, from(100, 1024));
    made.model = std::make_shared<Model>(model_from((from(0, 1) == 1 ? llama : gpt2) + shared));
    made.workload.global_batch = from(1, 16);
    made.workload.clips = from(0, 2) > 0;
    made.cluster.drive = {INT64_MAX, kUsualDriveBytesPerSecond};
    return made;
  }

  // Each layer of its model comes from one of two that differ in the MLP's width, the heads and the window.
  Job job_with_unequal_layers() {
    const int64_t layers = from(2, 5);
    const auto draw = [this, layers](const std::string& attention) {
      return model_from(R"({"model_type": "mistral", "vocab_size": 5000, "hidden_size": 512, "intermediate_size": )" +
                        std::to_string(501 * from(1, 8)) + R"(, "num_hidden_layers": )" + std::to_string(layers) +
                        attention);
    };
    Model model = draw(R"(, "num_attention_heads": 8, "num_key_value_heads": 2, "sliding_window": null})");
    const Model other = draw(R"(, "num_attention_heads": 4, "num_key_value_heads": 4, "sliding_window": 64})");
    for (size_t index = 0; index < model.blocks.size(); ++index) {
      const Block& block = other.blocks[index];
      if (block.role != BlockRole::layer || (block.layer < 2 ? block.layer : from(0, 1)) == 0) continue;
      model.blocks[index] = block;
      model.groups[block.group] = other.groups[block.group];
    }
    Job made = job();
    made.model = std::make_shared<Model>(std::move(model));
    return made;
  }

  Strategy strategy(const Job& job) {
    using enum Optimizer;
    const auto pick = [this](auto first, auto... rest) {
      return std::array{first, rest...}.at(static_cast<size_t>(from(0, sizeof...(rest))));
    };
    const int64_t layers = job.model->layers;
    const auto none_or_up_to = [this](int64_t most) {
      const int64_t is_drawn = from(0, 1);
      return is_drawn * from(0, most);
    };
    const GivenOptions given{.tuning = pick(Tuning::full, Tuning::full, Tuning::full, Tuning::lora, Tuning::qlora),
                             .optimizer = pick(adamw, adamw, adamw_8bit, adafactor, sgd, lomo)};
    Choices choices = with_given(
        given,
        Choices{.precision = pick(Precision::fp32, Precision::mixed_bf16, Precision::mixed_fp16, Precision::pure_bf16),
                .sharding = static_cast<Sharding>(from(job.cluster.gpus > 1 ? 1 : 0, 4)),
                .offload = Offload{from(0, 1) == 1, from(0, 2) == 1, from(0, 2) == 1},
                .checkpointed_layers = from(0, layers),
                .loss = static_cast<Loss>(from(0, 1)),
                .micro_batch = from(1, samples_per_rank(job, {})),
                .prefetch_depth = from(0, 1),
                .tile_tokens = pick(0, 0, 70),
                .drive_layers = none_or_up_to(layers),
                .partial_offload = {from(0, layers), from(0, layers), from(0, layers)},
                .shard_ranks = job.cluster.gpus == 4 ? 2 * from(0, 1) : 0});
    if (forbids_accumulation(choices)) choices.micro_batch.reset();
    return with_defaults(job, choices);
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace headroom
