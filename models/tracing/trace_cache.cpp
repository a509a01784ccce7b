#include "models/tracing/trace_cache.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "support/cache.h"
#include "support/checksum.h"
#include "support/console.h"
#include "support/errors.h"
#include "support/python.h"

namespace headroom {

std::span<const EmbeddedFile> tracer_modules();

namespace tracing {
namespace {

// The slowest family in transformers takes a tenth of this.
constexpr double kMostTracingSeconds = 150;

// Installing, upgrading or removing a package changes the time of its files, and of the folder that holds it.
std::string stamp_of(const Json& paths) {
  std::string stamp;
  for (const Json& path : paths) {
    struct stat status{};
    if (stat(path.get_ref<const std::string&>().c_str(), &status) != 0) status = {};
    stamp += fmt::format("{}.{} ", status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  }
  return stamp;
}

// The variables decide which Python a bare name means, and where it finds its libraries.
fs::path cache_file_of(const std::string& config_text) {
  const std::string python = find_python();
  std::string key = fmt::format("{}\n{}\n{}\n", python, environment_variable("PYTHONPATH").value_or(""),
                                contains(python, "/") ? "" : environment_variable("PATH").value_or(""));
  for (const EmbeddedFile& module : tracer_modules()) key += module.text;
  return cache_folder() / "traces" / checksum_of(key + config_text);
}

// A cached file is its checksum, the stamp of the libraries, and the tracer's output, each on a line.
std::optional<Json> read_cached(const fs::path& file) {
  const std::string bytes = read_from_cache(file);
  const std::vector<std::string_view> lines = split(bytes, '\n');
  if (lines.size() != 3 || lines[0] != checksum_of(lines[2])) return std::nullopt;
  Json output = Json::parse(lines[2]);
  if (trim(lines[1]) != trim(stamp_of(output.at("library_paths")))) return std::nullopt;
  return output;
}

Json run_tracer(const std::string& config_text, const fs::path& cache_file) {
  if (isatty(STDERR_FILENO) != 0) note("Tracing the model with transformers. This takes some seconds, and only once.");
  const UnnamedFile config(UnnamedFile::Place::memory);
  File(config.path(), File::Mode::write).write_at(0, std::as_bytes(std::span(config_text)));
  PythonProcess process(tracer_modules(), {config.path_for_other_processes()}, "tracing");
  const std::string printed(trim(process.read_to_end(kMostTracingSeconds)));
  if (const std::string failure = process.finish(); !failure.empty()) throw InputError(failure);
  Json output = Json::parse(printed, nullptr, /*allow_exceptions=*/false);
  if (!output.is_object()) throw InputError(fmt::format("Python gave no trace within {} seconds", kMostTracingSeconds));
  write_to_cache(cache_file,
                 fmt::format("{}\n{}\n{}", checksum_of(printed), stamp_of(output.at("library_paths")), printed));
  return output;
}

TraceOutcome load(const std::string& config_text) {
  const fs::path file = cache_file_of(config_text);
  std::optional<Json> output = read_cached(file);
  try {
    if (!output) output = run_tracer(config_text, file);
  } catch (const InputError& error) {
    return {.why_not = error.what()};
  }
  if (output->contains("why_not")) return {.why_not = output->at("why_not")};
  return {std::make_shared<Trace>(read_trace(*output))};
}

}  // namespace

TraceOutcome find_trace(const std::string& config_text) {
  static std::mutex mutex;
  static std::map<std::string, TraceOutcome> known;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(config_text);
  return found != known.end() ? found->second : known[config_text] = load(config_text);
}

}  // namespace tracing
}  // namespace headroom
