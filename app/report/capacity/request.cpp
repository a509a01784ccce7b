#include "app/report/capacity/request.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "app/question/cluster_flags.h"
#include "app/report/capacity/quantities.h"
#include "app/report/page/escaping.h"
#include "hw_profiles/this_machine.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom::report {
namespace {

constexpr std::string_view kRepeatableFlags = "set server price";

// Runs a look-up whose errors name a flag, and names the entry instead.
template <typename LookUp>
auto at_entry(const Entry& entry, const LookUp& look_up) {
  try {
    return look_up();
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    entry.reject(message.starts_with("--") ? trim(message.substr(message.find(':') + 1)) : message);
  }
}

void check_key(const Entry& entry, const std::vector<std::string>& known) {
  if (entry.key.empty()) entry.reject(fmt::format("'{}' must be KEY=VALUE", entry.text));
  if (std::ranges::count(known, entry.key) > 0) return;
  const std::string nearest = suggestion(entry.key, known);
  entry.reject(fmt::format("'{}' is not a known key{}", entry.name,
                           nearest.empty() ? "; the keys are " + join(known, ", ") : nearest));
}

bool read_switch(const Entry& entry) {
  const std::string value = lowercase(entry.scalar());
  if (!is_among(value, "true yes on 1 false no off 0")) entry.reject(fmt::format("'{}' must be true or false", value));
  return is_among(value, "true yes on 1");
}

template <typename Read>
auto read_list(const Entry& entry, const Read& read) {
  std::vector<decltype(read(entry))> values;
  for (const Entry& item : entry.items()) {
    if (auto value = read(item); std::ranges::count(values, value) == 0) values.push_back(std::move(value));
  }
  if (values.empty()) entry.reject("names nothing");
  return values;
}

std::vector<int64_t> read_numbers(const Entry& entry, int64_t least, int64_t most) {
  auto numbers = read_list(entry, [=](const Entry& item) { return read_whole_number(item, least, most); });
  std::ranges::sort(numbers);
  return numbers;
}

std::vector<int64_t> read_lengths(const Entry& entry) {
  std::vector<int64_t> lengths = read_numbers(entry, 2, kLongestSequence);
  const bool looks_like_thousands = lengths.size() == 2 &&
                                    entry.text == fmt::format("{},{:03}", lengths[0], lengths[1]) &&
                                    std::has_single_bit(static_cast<uint64_t>((1000 * lengths[0]) + lengths[1]));
  if (looks_like_thousands)
    entry.reject(
        fmt::format("'{}' could be one length or two; leave out the comma, or put a space after it", entry.text));
  return lengths;
}

template <typename Enum>
std::vector<Enum> read_names(const Entry& entry) {
  return read_list(entry, [](const Entry& item) { return parse_name<Enum>(printable(item.scalar()), item.place); });
}

std::vector<Entry> entries_of_file(const ReportFlags& flags) {
  std::vector<std::string> known;
  std::ranges::transform(kReportOptions, std::back_inserter(known),
                         [](const ReportOption& option) { return std::string(option.name); });
  std::ranges::transform(flags.shareable, std::back_inserter(known), &SharedFlag::name);
  std::vector<Entry> entries;
  for (Entry& entry : read_entries(flags.file)) {
    if (is_among(entry.key, "models seq-lens tunings stacks prices servers")) entry.key.pop_back();
    check_key(entry, known);
    if (std::ranges::count(entries, entry.key, &Entry::key) > 0) entry.reject("is given twice");
    if (!entry.is_empty()) entries.push_back(std::move(entry));
  }
  return entries;
}

// A flag replaces the file's key, or adds to it where it is repeatable.
std::vector<Entry> gather_entries(const ReportFlags& flags) {
  std::vector<Entry> entries = flags.file.empty() ? std::vector<Entry>() : entries_of_file(flags);
  for (const GivenFlag& flag : flags.given) {
    std::erase_if(entries, [&flag](const Entry& entry) {
      const bool counts_tokens_otherwise = (flag.name == "tokens" && is_among(entry.key, "data epochs")) ||
                                           (flag.name == "data" && entry.key == "tokens");
      return (entry.key == flag.name && !is_among(flag.name, kRepeatableFlags)) ||
             (counts_tokens_otherwise && !entry.place.starts_with("--"));
    });
    entries.push_back({flag.name, flag.name, "--" + flag.name, std::string(trim(flag.value))});
  }
  return entries;
}

class RequestReader {
 public:
  explicit RequestReader(const ReportFlags& flags) : flags_(flags) {}

  Request read() {
    for (const Entry& entry : gather_entries(flags_)) {
      request_.places["--" + entry.key] = entry.place;
      if (!read_grid(entry) && !read_limits(entry)) read_shared(entry);
    }
    if (request_.gpu_types.empty() && request_.servers.empty()) {
      if (installed_gpus().empty())
        throw InputError("--gpu: this machine has none, so name some of `headroom gpus`, or a --server");
      std::vector<std::string> ignored;
      request_.gpu_types.push_back({resolve_cluster({}, /*runs_here=*/false, ignored).gpu.name});
    }
    if (request_.gpu_counts.empty() && !request_.gpu_types.empty()) request_.gpu_counts = {1, 2, 4, kUsualGpusPerNode};
    for (GpuType& type : request_.gpu_types) type.price_per_hour = rent_of(type.name);
    for (Server& server : request_.servers) server.gpu.price_per_hour = rent_of(server.gpu.name);
    request_.currency = money_.currency();
    std::ranges::stable_sort(request_.shared_flags, {}, &GivenFlag::name);
    return std::move(request_);
  }

 private:
  // A path in the file is from the file's own folder, if it is there.
  std::string path_or_name(const Entry& entry, const std::string& text) const {
    std::error_code ignored;
    const fs::path beside = fs::path(flags_.file).parent_path() / text;
    return !entry.place.starts_with("--") && fs::exists(beside, ignored) ? beside.string() : text;
  }

  std::string read_gpu(const Entry& entry, const std::string& text) const {
    return at_entry(entry, [&] { return find_gpu(path_or_name(entry, text)).name; });
  }

  std::optional<double> rent_of(const std::string& gpu) const {
    for (const std::string& name : {gpu, std::string()}) {
      if (const auto found = rents_.find(name); found != rents_.end()) return found->second;
    }
    return std::nullopt;
  }

  bool read_grid(const Entry& entry) {
    if (entry.key == "model") {
      request_.models = read_list(entry, [this](const Entry& item) { return path_or_name(item, item.scalar()); });
    } else if (entry.key == "gpu") {
      for (const std::string& name :
           read_list(entry, [this](const Entry& item) { return read_gpu(item, item.scalar()); }))
        request_.gpu_types.push_back({name});
    } else if (entry.key == "gpus") {
      request_.gpu_counts = read_numbers(entry, 1, kMostGpus);
    } else if (entry.key == "seq-len") {
      request_.seq_lens = read_lengths(entry);
    } else if (entry.key == "tuning") {
      request_.tunings = read_names<Tuning>(entry);
    } else if (entry.key == "stack") {
      request_.stacks = read_names<Stack>(entry);
    } else if (entry.key == "server") {
      const bool is_list = !entry.children.empty() && entry.children.front().key.empty();
      for (const Entry& item : is_list ? entry.children : std::vector{entry}) add_server(item);
    } else if (entry.key == "title") {
      request_.title = entry.scalar();
    } else {
      return false;
    }
    return true;
  }

  bool read_limits(const Entry& entry) {
    if (entry.key == "tokens") {
      request_.tokens = read_tokens(entry);
    } else if (entry.key == "data") {
      request_.data_file = path_or_name(entry, entry.scalar());
    } else if (entry.key == "epochs") {
      request_.epochs = read_epochs(entry);
    } else if (entry.key == "deadline") {
      request_.deadline_seconds = read_deadline_seconds(entry);
    } else if (entry.key == "budget") {
      request_.budget = money_.read_sum(entry);
    } else if (entry.key == "electricity") {
      request_.price_per_kilowatt_hour = money_.read_rate(entry, "kwh");
    } else if (entry.key == "currency") {
      money_.take_currency(entry, entry.scalar());
    } else if (entry.key == "price") {
      read_prices(entry);
    } else {
      return false;
    }
    return true;
  }

  void read_prices(const Entry& entry) {
    const std::vector<Entry> prices = entry.pairs();
    for (const Entry& price : prices) {
      if (price.key.empty() && prices.size() > 1)
        entry.reject("name each price's GPU, and write decimals with a point, as in a100-80gb=1.80,l4=0.60");
      const std::string gpu = price.key.empty() ? "" : read_gpu(price, price.name);
      if (!price.is_empty()) rents_[gpu] = money_.read_rate(price, "h hr hour gpu-hour");
    }
  }

  void read_shared(const Entry& entry) {
    std::vector<GivenFlag>& shared = request_.shared_flags;
    if (!std::ranges::find(flags_.shareable, entry.key, &SharedFlag::name)->takes_value) {
      if (read_switch(entry)) shared.push_back({entry.key});
    } else if (entry.key == "set") {
      for (const Entry& pair : entry.pairs())
        shared.push_back({entry.key, pair.key.empty() ? pair.text : fmt::format("{}={}", pair.name, pair.scalar())});
    } else {
      const std::vector<std::string> values = entry.children.empty()
                                                  ? std::vector{entry.text}
                                                  : read_list(entry, [](const Entry& item) { return item.scalar(); });
      if (values.front().empty()) entry.reject("needs a value");
      shared.push_back({entry.key, join(values, ",")});
    }
  }

  void read_server_key(const Entry& entry, Server& server) {
    const std::string& text = entry.scalar();
    if (entry.key == "name") server.name = text;
    if (entry.key == "gpu") server.gpu.name = read_gpu(entry, text);
    if (entry.key == "gpus") server.gpus = read_whole_number(entry, 1, kMostGpus);
    if (entry.key == "owned") server.is_owned = read_switch(entry);
    if (entry.key == "price") server.price = money_.read_sum(entry);
    if (entry.key == "power") server.kilowatts = read_kilowatts(entry);
    if (entry.key == "lifetime") server.lifetime_seconds = read_lifetime_seconds(entry);
    if (entry.key == "utilisation") server.utilisation = read_share(entry);
    if (entry.key == "nodes") read_whole_number(entry, 1, kMostGpus);
    if (is_among(entry.key, "host-ram gpu-memory")) parse_bytes(printable(text), entry.place);
    if (is_among(entry.key, "link network")) find_link(printable(text), entry.place);
    if (is_among(entry.key, "nodes host-ram gpu-memory link network")) server.flags.push_back({entry.key, text});
  }

  void add_server(const Entry& entry) {
    Server server;
    std::vector<std::string> given;
    for (Entry& pair : entry.pairs()) {
      pair.key = pair.key == "utilization" ? "utilisation" : pair.key == "ram" ? "host-ram" : pair.key;
      check_key(pair, {"name", "gpu", "gpus", "nodes", "host-ram", "gpu-memory", "link", "network", "owned", "price",
                       "power", "lifetime", "utilisation"});
      if (std::ranges::count(given, pair.key) > 0) pair.reject(fmt::format("'{}' is given twice", pair.key));
      if (pair.is_empty()) continue;
      read_server_key(pair, server);
      given.push_back(pair.key);
    }
    for (const std::string_view key : split(server.price > 0 ? "gpu gpus lifetime utilisation" : "gpu gpus", ' ')) {
      if (std::ranges::count(given, key) == 0)
        entry.reject(fmt::format("a server {}needs '{}'", key.starts_with("gpu") ? "" : "with a price ", key));
    }
    if (server.name.empty()) server.name = fmt::format("Server {}", request_.servers.size() + 1);
    if (std::ranges::count(request_.servers, server.name, &Server::name) > 0)
      entry.reject(fmt::format("two servers are named '{}'", server.name));
    request_.servers.push_back(std::move(server));
  }

  const ReportFlags& flags_;
  Request request_;
  MoneyReader money_;
  std::map<std::string, double> rents_;  // The keys are GPUs, and the empty one stands for all others.
};

}  // namespace

Request read_request(const ReportFlags& flags) {
  if (flags.file.empty() && std::ranges::count(flags.given, "model", &GivenFlag::name) == 0)
    throw InputError("--model is required, or a YAML or JSON file that names the models");
  Request request = RequestReader(flags).read();
  const auto reject_if = [&request](bool is_wrong, const char* flag, const char* cause) {
    const auto place = request.places.find(flag);
    if (is_wrong) throw InputError(fmt::format("{}: {}", place == request.places.end() ? flag : place->second, cause));
  };
  const bool has_data = !request.data_file.empty();
  reject_if(request.models.empty(), "--model", "is required, as a flag or as a key of the file");
  reject_if(request.seq_lens.empty() && !has_data, "--seq-len", "is required, unless --data gives it");
  reject_if(request.tokens && has_data, "--tokens", "give the tokens or the data, not both");
  reject_if(request.epochs && !has_data, "--epochs", "needs --data; --tokens counts every epoch already");
  const bool has_length = request.tokens || has_data;
  reject_if(request.deadline_seconds && !has_length, "--deadline", "needs --tokens or --data");
  reject_if(request.budget && !has_length, "--budget", "needs --tokens or --data");
  const bool has_price =
      std::ranges::any_of(request.gpu_types, [](const GpuType& type) { return type.price_per_hour.has_value(); }) ||
      std::ranges::any_of(request.servers, [](const Server& server) { return server.price.has_value(); });
  reject_if(request.budget && !has_price, "--budget", "needs a --price for one of the GPUs; none is built in");
  if (request.title.empty()) request.title = "Capacity report";
  return request;
}

}  // namespace headroom::report
