// The user's data, tokenized and packed before any rank starts. The tokens are in files with no name, which end with
// the run's processes.
#pragma once

#include <memory>
#include <string>

#include "data/dataset.h"
#include "models/source.h"

namespace headroom {

struct DataRequest {
  std::string train_file;  // Both may list several sources.
  std::string eval_file;   // empty for none
  double eval_split = 0;   // the share of the training records to hold out instead
  uint64_t seed = 0;       // It chooses the records that are held out.
  int64_t seq_len = 0;     // 0 takes it from the data
  bool packs = false;
  std::string chat_template;  // a built-in name or a file; empty for the model's own
  // The time that a template may print, as Llama 3.2's does; 0 is now. A resumed run needs its first start's.
  int64_t unix_time = 0;
  std::optional<Overlong> overlong;
  bool learns_base_stop = false;  // See EncoderOptions.
  int64_t text_tokens = 0;        // the length into which plain text is cut; 0 takes it from `seq_len`
  int64_t threads = 0;            // 0 is every usable core
  std::string columns;
  TrainOn train_on{};
  bool reads_pairs = false;  // A sequence is then a chosen sample and a rejected one.
};

struct PreparedFile {
  fs::path path;  // This is the token file, and is empty where there is none.
  int64_t sequences = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  uint64_t fingerprint = 0;  // It is a checksum of the file's contents.
  RecordCounts counts;       // They describe the file that it was read from.
};

class PreparedData {
 public:
  // Prints each file's counts to standard error. Throws InputError for bad records.
  PreparedData(const DataRequest& request, const ModelSource& source, const Model& model);

  const PreparedFile& train() const { return train_; }
  const PreparedFile& eval() const { return eval_; }
  int64_t seq_len() const { return seq_len_; }
  // Such as "--seq-len 153, the longest sample"; empty where it was given.
  const std::string& seq_len_assumption() const { return seq_len_assumption_; }
  int64_t text_tokens() const { return text_tokens_; }
  // Accounts for every record. docs/reference.md has the keys.
  OrderedJson counts_to_json() const;
  const std::map<int64_t, int64_t>& samples_by_length() const { return samples_by_length_; }
  int64_t unix_time() const { return unix_time_; }
  // Returns an empty path where the data needed no tokenizer.
  fs::path tokenizer_folder() const;

  // Returns the first training sample with its targets marked, and `more` from evenly spaced places, as whole lines.
  std::string show_samples(int64_t more = 0) const;
  // After the tokenizer's files were copied there: the template that was used, and its stop ids in
  // generation_config.json. Does nothing if no conversation was rendered.
  void write_chat_files(const fs::path& output_folder) const;

 private:
  void prepare(const DataRequest& request, const Model& model);
  void drop_trained_samples(const DataRequest& request, TokenFileWriter& train, TokenFileWriter& eval);
  void choose_seq_len(const DataRequest& request, int64_t longest_tokens, int64_t usual_tokens);

  int64_t unix_time_;
  std::shared_ptr<RecordEncoder> encoder_;
  std::unique_ptr<UnnamedFile> train_tokens_;
  std::unique_ptr<UnnamedFile> eval_tokens_;
  PreparedFile train_;
  PreparedFile eval_;
  int64_t seq_len_ = 0;
  int64_t text_tokens_ = 0;
  int64_t also_in_training_ = 0;
  std::string seq_len_assumption_;
  std::map<int64_t, int64_t> samples_by_length_;
};

}  // namespace headroom
