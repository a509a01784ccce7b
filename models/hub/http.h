#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace headroom {

struct HttpResponse {
  int64_t status = 0;                          // 0 where the transfer failed
  std::string failure;                         // why it did
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const;
};

// Does not follow redirects. `token` may be empty.
HttpResponse http_head(const std::string& url, const std::string& token);

// Follows redirects, and sends the token to the first host alone. An error's body is not passed to `receive`.
HttpResponse http_get(const std::string& url, const std::string& token,
                      const std::function<void(std::string_view)>& receive);

}  // namespace headroom
