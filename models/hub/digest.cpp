#include "models/hub/digest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <span>

#include "support/errors.h"
#include "support/shared_library.h"

namespace headroom {
namespace {

// Opened only to download, as libcurl is.
struct Crypto {
  template <typename Function>
  static Function* find(const char* symbol) {
    for (const char* soname : {"libcrypto.so.3", "libcrypto.so.1.1"}) {
      if (auto* const found = SharedLibrary(soname).find<Function>(symbol)) return found;
    }
    throw RunError("downloading needs OpenSSL's libcrypto; install it, or give --model a folder");
  }

  decltype(&EVP_MD_CTX_new) create = find<decltype(EVP_MD_CTX_new)>("EVP_MD_CTX_new");
  decltype(&EVP_MD_CTX_free) destroy = find<decltype(EVP_MD_CTX_free)>("EVP_MD_CTX_free");
  decltype(&EVP_sha256) sha256 = find<decltype(EVP_sha256)>("EVP_sha256");
  decltype(&EVP_sha1) sha1 = find<decltype(EVP_sha1)>("EVP_sha1");
  decltype(&EVP_DigestInit_ex) start = find<decltype(EVP_DigestInit_ex)>("EVP_DigestInit_ex");
  decltype(&EVP_DigestUpdate) update = find<decltype(EVP_DigestUpdate)>("EVP_DigestUpdate");
  decltype(&EVP_DigestFinal_ex) finish = find<decltype(EVP_DigestFinal_ex)>("EVP_DigestFinal_ex");
};

const Crypto& crypto() {
  static const Crypto functions;
  return functions;
}

}  // namespace

BlobDigest::BlobDigest(std::string blob_name, int64_t file_bytes) : name_(std::move(blob_name)) {
  const bool is_git_blob = name_.size() == 40 && file_bytes > 0;
  if (name_.find_first_not_of("0123456789abcdef") != std::string::npos || (name_.size() != 64 && !is_git_blob)) return;
  context_.reset(crypto().create(), crypto().destroy);
  if (crypto().start(context_.get(), is_git_blob ? crypto().sha1() : crypto().sha256(), nullptr) != 1)
    throw RunError("OpenSSL cannot compute the Hub's hashes on this system");
  if (is_git_blob) add(fmt::format("blob {}{}", file_bytes, '\0'));
}

void BlobDigest::add(std::string_view bytes) {
  if (context_) crypto().update(context_.get(), std::to_address(bytes.begin()), bytes.size());
}

bool BlobDigest::matches_name() {
  if (!context_) return true;
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int size = 0;
  crypto().finish(context_.get(), digest.data(), &size);
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(size), "")) == name_;
}

}  // namespace headroom
