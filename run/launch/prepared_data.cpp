#include "run/launch/prepared_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/dataset.h"
#include "data/packing.h"
#include "data/sample_view.h"
#include "hw_profiles/this_machine.h"
#include "planner/job/job.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

// For packing and for cutting text, where no length is given. LLaMA was pre-trained at this one.
constexpr int64_t kUsualSeqLen = 2048;

int64_t longest_of(const TokenFileWriter& writer) {
  return writer.samples().empty() ? 0 : std::ranges::max(writer.samples(), {}, &SampleEntry::tokens).tokens;
}

PreparedFile count_samples(const TokenFileWriter& writer) {
  PreparedFile file{.samples = std::ssize(writer.samples())};
  for (const SampleEntry& sample : writer.samples()) {
    file.tokens += sample.tokens;
    file.targets += sample.targets;
  }
  return file;
}

void report(const fs::path& data_file, const TokenFileWriter& writer, const DatasetSummary& summary,
            const SampleLimits& limits) {
  const PreparedFile file = count_samples(writer);
  std::string line = fmt::format("{}: {}, {} tokens, the longest {}", data_file.string(),
                                 format_plural(file.samples, "sample"), format_count(file.tokens), longest_of(writer));
  if (summary.truncated > 0) line += fmt::format("; {} cut to {} tokens", summary.truncated, limits.most_tokens);
  if (summary.cut_texts > 0)
    line +=
        fmt::format("; {} divided into samples of {}", format_plural(summary.cut_texts, "text"), limits.text_tokens);
  if (summary.skipped > 0) line += fmt::format("; {} skipped, with no token to learn", summary.skipped);
  fmt::print(stderr, "{}\n", line);
}

PreparedFile finish(TokenFileWriter& writer, const fs::path& path, bool packs, int64_t seq_len) {
  PreparedFile file = count_samples(writer);
  std::vector<uint32_t> sequences =
      packs ? pack_samples(writer.samples(), seq_len) : std::vector<uint32_t>(writer.samples().size());
  if (!packs) std::iota(sequences.begin(), sequences.end(), uint32_t{0});
  file.path = path;
  file.sequences = int64_t{std::ranges::max(sequences)} + 1;
  file.fingerprint = writer.finish(sequences);
  return file;
}

}  // namespace

PreparedData::PreparedData(const DataRequest& request, const ModelSource& source, const Model& model,
                           const fs::path& run_folder)
    : unix_time_(request.unix_time != 0 ? request.unix_time : std::time(nullptr)),
      encoder_(std::make_shared<RecordEncoder>(model.vocabulary, request.chat_template, unix_time_, [source] {
        return fetch_model_files(source, {.tokenizer = true, .companions = true});
      })) {
  if (std::isnan(request.eval_split) || request.eval_split < 0 || request.eval_split >= 1)
    throw InputError("--eval-split must be from 0 to below 1");
  if (request.eval_split > 0 && !request.eval_file.empty())
    throw InputError("give --eval-data or --eval-split, not both");
  const int64_t most_tokens = request.seq_len > 0 ? request.seq_len : std::min(model.max_positions, kLongestSequence);
  const SampleLimits limits{most_tokens, request.seq_len > 0 ? most_tokens : std::min(most_tokens, kUsualSeqLen),
                            request.packs};
  const auto read = [&](const fs::path& file, TokenFileWriter& writer) {
    DatasetSummary summary =
        write_samples(file, *encoder_, limits, request.threads > 0 ? request.threads : usable_cores(), writer);
    report(file, writer, summary, limits);
    return summary;
  };

  const fs::path train_path = run_folder / "train-tokens";
  const fs::path eval_path = run_folder / "eval-tokens";
  TokenFileWriter train(train_path);
  std::optional<TokenFileWriter> eval;
  const DatasetSummary summary = read(request.train_file, train);
  if (!request.eval_file.empty()) read(request.eval_file, eval.emplace(eval_path));
  if (request.eval_split > 0) {
    TokenFileWriter& held_out = eval.emplace(eval_path);
    train.move_samples(choose_held_out(summary.continues_record, request.eval_split, request.seed), held_out);
    fmt::print(stderr, "Held out for evaluation: {}\n", format_plural(std::ssize(held_out.samples()), "sample"));
  }
  if (const ChatFormat* chat = encoder_->used_chat_format()) {
    fmt::print(stderr, "Chat format: {}\n",
               replace_all(chat->source().origin, (tokenizer_folder() / "").string(), "the model's "));
  } else if (!request.chat_template.empty()) {
    fmt::print(stderr, "--chat-template is not used, since the data has no conversation\n");
  }

  choose_seq_len(request, std::max(longest_of(train), eval ? longest_of(*eval) : 0), limits.text_tokens);
  train_ = finish(train, train_path, request.packs, seq_len_);
  if (eval) eval_ = finish(*eval, eval_path, request.packs, seq_len_);
  if (request.packs) {
    fmt::print(stderr, "Packed into {} of {} tokens, {:.1f}% full\n", format_plural(train_.sequences, "sequence"),
               seq_len_, 100 * static_cast<double>(train_.tokens) / static_cast<double>(train_.sequences * seq_len_));
  }
}

void PreparedData::choose_seq_len(const DataRequest& request, int64_t longest_tokens, int64_t usual_tokens) {
  seq_len_ = request.seq_len;
  if (seq_len_ > 0) return;
  seq_len_ = request.packs ? std::max(longest_tokens, usual_tokens) : longest_tokens;
  seq_len_assumption_ = fmt::format("--seq-len {}, {}", seq_len_,
                                    seq_len_ > usual_tokens || !request.packs ? "the longest sample" : "for packing");
}

fs::path PreparedData::tokenizer_folder() const {
  const ModelTokenizer* model = encoder_->used_tokenizer();
  return model != nullptr ? model->folder : fs::path();
}

std::string PreparedData::show_sample() const {
  const Sample sample = TokenFile(train_.path).read(0).front();
  const ModelTokenizer* model = encoder_->used_tokenizer();
  return fmt::format("The first sample has {} and {}:\n{}", format_plural(std::ssize(sample.ids), "token"),
                     format_plural(count_targets(sample), "target"),
                     format_sample(sample, model != nullptr ? model->tokenizer.get() : nullptr));
}

void PreparedData::write_chat_files(const fs::path& output_folder) const {
  if (const ChatFormat* chat = encoder_->used_chat_format())
    headroom::write_chat_files(chat->source(), chat->stop_ids(), tokenizer_folder(), output_folder);
}

}  // namespace headroom
