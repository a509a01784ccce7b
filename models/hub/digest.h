#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace headroom {

// The Hub names a large file by its SHA-256, and a small one by git's hash of it.
class BlobDigest {
 public:
  BlobDigest(std::string blob_name, int64_t file_bytes);

  void add(std::string_view bytes);
  // True too for a name of neither form, as some mirrors give. Call it once.
  bool matches_name();

 private:
  std::string name_;
  std::shared_ptr<evp_md_ctx_st> context_;
};

}  // namespace headroom
