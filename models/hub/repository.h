// One model on the Hugging Face Hub, through the cache that huggingface_hub uses:
//   models--OWNER--NAME/{refs/main, blobs/ETAG, snapshots/COMMIT/FILE -> blob, .no_exist/COMMIT/FILE}
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "models/hub/http.h"
#include "support/files.h"

namespace headroom {

// This is the only folder within a repository from which files are fetched.
inline constexpr const char* kChatTemplatesFolder = "additional_chat_templates";

bool is_hub_id(std::string_view name);
bool hub_is_offline();

// All files come from one commit: the one given, or else the cached one, unless there is none or `newest` is set.
class HubRepository {
 public:
  explicit HubRepository(std::string id, bool newest = false, std::string commit = "");

  const std::string& id() const { return id_; }
  fs::path fetch(const std::string& file);
  std::optional<fs::path> fetch_if_present(const std::string& file);
  bool is_cached(const std::string& file) const;

 private:
  std::string url_of(const std::string& file) const;
  HttpResponse ask_about(const std::string& file) const;
  void fetch_rest(const std::string& file, const File& partial, int64_t expected_bytes) const;
  void download(const std::string& file, const fs::path& blob, int64_t expected_bytes) const;
  [[noreturn]] void fail(const std::string& file, const HttpResponse& response) const;

  std::string id_;
  std::string endpoint_;
  std::string token_;
  fs::path folder_;
  std::string commit_;
};

}  // namespace headroom
