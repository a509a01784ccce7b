#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace headroom {

struct HttpResponse {
  int64_t status = 0;                          // 0 where the transfer failed
  std::string failure;                         // This says why the transfer failed.
  bool is_unreachable = false;                 // No connection could be made at all.
  std::map<std::string, std::string> headers;  // These are the last answer's, with names in lower case.

  std::string header(const std::string& name) const;
};

// Does not follow redirects. `token` may be empty.
HttpResponse http_head(const std::string& url, const std::string& token);

// Takes a part of the body, and its place in the whole file.
using HttpReceiver = std::function<void(int64_t offset_bytes, std::string_view bytes)>;

// Asks for the file from `first_byte` on, though a server may send all of it. It follows redirects, and sends the token
// to the first host alone. An error's body is not passed to `receive`.
HttpResponse http_get(const std::string& url, const std::string& token, int64_t first_byte,
                      const HttpReceiver& receive);

}  // namespace headroom
