#include "models/hub/http.h"

#include <curl/curl.h>

#include <array>
#include <cstdlib>
#include <exception>
#include <memory>

#include "support/errors.h"
#include "support/files.h"
#include "support/names.h"
#include "support/shared_library.h"

namespace headroom {
namespace {

constexpr long kConnectTimeoutSeconds = 10;
constexpr long kStallTimeoutSeconds = 120;

// libcurl and its thirty libraries take longer to load than `fit` takes to answer, so it is not linked.
struct Curl {
  SharedLibrary library{"libcurl.so.4"};
  decltype(&curl_easy_init) init = library.find<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_setopt) set = library.find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = library.find<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_getinfo) info = library.find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_cleanup) cleanup = library.find<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
};

struct Transfer {
  HttpResponse response;
  const HttpReceiver* receive = nullptr;
  int64_t offset_bytes = 0;
  std::exception_ptr error;  // An exception may not cross libcurl's frames, so it waits here.
};

size_t on_header(char* data, size_t /*one*/, size_t size, void* state) {
  const std::string_view line(data, size);
  auto& transfer = *static_cast<Transfer*>(state);
  if (line.starts_with("HTTP/")) {
    transfer.response.headers.clear();
    transfer.offset_bytes = 0;
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    const std::string name = lowercase(line.substr(0, colon));
    const std::string& value = transfer.response.headers[name] = trim(line.substr(colon + 1));
    if (name == "content-range" && value.starts_with("bytes "))
      transfer.offset_bytes = std::strtoll(value.substr(value.find(' ')).c_str(), nullptr, 10);
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* state) {
  auto& transfer = *static_cast<Transfer*>(state);
  try {
    (*transfer.receive)(transfer.offset_bytes, {data, size});
    transfer.offset_bytes += static_cast<int64_t>(size);
    return size;
  } catch (...) {
    transfer.error = std::current_exception();
    return 0;
  }
}

HttpResponse request(const std::string& url, const std::string& token, int64_t first_byte,
                     const HttpReceiver* receive) {
  static const Curl curl;
  if (curl.init == nullptr) throw RunError("downloading needs libcurl.so.4; install libcurl, or give --model a folder");
  const std::unique_ptr<CURL, decltype(curl.cleanup)> handle(curl.init(), curl.cleanup);
  const auto set = [&](CURLoption option, auto value) { curl.set(handle.get(), option, value); };

  Transfer transfer{.receive = receive};
  std::array<char, CURL_ERROR_SIZE> failure{};
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "headroom/" HEADROOM_VERSION);
  set(CURLOPT_ERRORBUFFER, failure.data());
  set(CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kStallTimeoutSeconds);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, &transfer);
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const auto bundle = environment_variable(variable)) set(CURLOPT_CAINFO, bundle->c_str());
  }
  if (!token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  if (receive == nullptr) {
    set(CURLOPT_NOBODY, 1L);
  } else {
    if (first_byte > 0) set(CURLOPT_RANGE, (std::to_string(first_byte) + "-").c_str());
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, &transfer);
  }

  const CURLcode result = curl.perform(handle.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  long status = 0;
  if (result == CURLE_OK || result == CURLE_HTTP_RETURNED_ERROR)
    curl.info(handle.get(), CURLINFO_RESPONSE_CODE, &status);
  transfer.response.status = status;
  transfer.response.failure = failure.data();
  curl_off_t connect_microseconds = 0;
  curl.info(handle.get(), CURLINFO_PRETRANSFER_TIME_T, &connect_microseconds);
  transfer.response.is_unreachable = result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_RESOLVE_PROXY ||
                                     result == CURLE_COULDNT_CONNECT || result == CURLE_PEER_FAILED_VERIFICATION ||
                                     (result == CURLE_OPERATION_TIMEDOUT && connect_microseconds == 0);
  return transfer.response;
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpResponse http_head(const std::string& url, const std::string& token) { return request(url, token, 0, nullptr); }

HttpResponse http_get(const std::string& url, const std::string& token, int64_t first_byte,
                      const HttpReceiver& receive) {
  return request(url, token, first_byte, &receive);
}

}  // namespace headroom
