#include "support/python.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <system_error>
#include <utility>

#include "support/errors.h"
#include "support/names.h"

namespace headroom {
namespace {

// A file in the current folder must not stand in for a library, and os._exit keeps the pipe open until the status is
// set.
constexpr const char* kLoader = R"(import os, sys
del sys.path[0]
status = 0
try:
    exec(compile(sys.argv.pop(1), "headroom", "exec"), {"__name__": "__main__"})
    sys.stdout.flush()
except BaseException as error:
    said = str(error) if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    print("\n" + " ".join(said.split()), file=sys.stderr, flush=True)
    status = 2
os._exit(status)
)";

// Its arguments begin with the number of modules, and then each one's name and source.
constexpr EmbeddedFile kPackageLoader = {"", R"(import importlib, importlib.util, sys
sources = {"headroom_embedded." + sys.argv.pop(1): sys.argv.pop(1) for _ in range(int(sys.argv.pop(1)))}
sources["headroom_embedded"] = ""
class Importer:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self, is_package="." not in name) if name in sources else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
importlib.import_module("headroom_embedded.main").main()
)"};

std::vector<std::string> after_modules(std::span<const EmbeddedFile> modules,
                                       const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {std::to_string(modules.size())};
  for (const EmbeddedFile& module : modules)
    words.insert(words.end(), {std::string(module.name), std::string(module.text)});
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

std::array<int, 2> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  return ends;
}

void close_once(int& descriptor) {
  if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

}  // namespace

std::string find_python() {
  if (std::optional<std::string> named = environment_variable("HEADROOM_PYTHON")) return *named;
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  std::vector<fs::path> pythons = {folder / "python3"};
  if (const std::optional<std::string> environment = environment_variable("VIRTUAL_ENV"))
    pythons.insert(pythons.begin(), fs::path(*environment) / "bin" / "python3");
  // The record's last line is the folder of PyTorch, in ENVIRONMENT/lib/pythonX.Y/site-packages.
  if (const fs::path record = folder / "headroom-runtime.libtorch"; fs::exists(record)) {
    const std::string text = read_text_file(record);
    pythons.push_back(
        (fs::path(trim(text.substr(text.find('\n') + 1))) / "../../../../bin/python3").lexically_normal());
  }
  for (const fs::path& python : pythons) {
    if (access(python.c_str(), X_OK) == 0) return python;
  }
  return "python3";
}

PythonProcess::PythonProcess(const EmbeddedFile& script, const std::vector<std::string>& arguments,
                             std::string_view purpose) {
  std::vector<std::string> words = {find_python(), "-c", kLoader, std::string(script.text)};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  auto [their_input, input] = make_pipe();
  auto [output, their_output] = make_pipe();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, their_input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, their_output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, errors_.path().c_str(), O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int error = posix_spawnp(&process_, pointers.front(), &actions, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(their_input);
  close(their_output);
  input_ = input;
  output_ = output;
  if (error == 0) return;
  close_once(input_);
  close_once(output_);
  throw InputError(
      fmt::format("{} needs Python, and '{}' cannot be run; activate an environment, or set HEADROOM_PYTHON", purpose,
                  words.front()));
}

PythonProcess::PythonProcess(std::span<const EmbeddedFile> modules, const std::vector<std::string>& arguments,
                             std::string_view purpose)
    : PythonProcess(kPackageLoader, after_modules(modules, arguments), purpose) {}

PythonProcess::~PythonProcess() {
  if (process_ != 0 && waitpid(process_, nullptr, WNOHANG) == 0) {
    kill(-process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  close_once(input_);
  close_once(output_);
}

fs::path PythonProcess::output() const { return fmt::format("/proc/self/fd/{}", output_); }

void PythonProcess::end_input() { close_once(input_); }

std::string PythonProcess::read_to_end(double most_seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(most_seconds);
  std::string text;
  std::array<char, 4096> piece{};
  for (pollfd watched{output_, POLLIN, 0};;) {
    const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return text;
    if (poll(&watched, 1, static_cast<int>(left)) <= 0) continue;
    const ssize_t count = read(output_, piece.data(), piece.size());
    if (count <= 0) return text;
    text.append(piece.data(), static_cast<size_t>(count));
  }
}

// The launcher reaps every child, so the script may have no status left to give.
std::string PythonProcess::finish() {
  if (process_ == 0) return "";
  pollfd watched{output_, POLLIN, 0};
  const bool has_ended = poll(&watched, 1, 0) > 0 && (static_cast<unsigned>(watched.revents) & unsigned{POLLHUP}) != 0;
  const pid_t process = std::exchange(process_, 0);
  int status = 0;
  if (waitpid(process, &status, WNOHANG) == 0) {
    if (!has_ended) kill(-process, SIGKILL);
    waitpid(process, &status, 0);
  }
  if (status == 0 || !has_ended) return "";
  if (WIFSIGNALED(status)) return fmt::format("Python was ended by signal {}", WTERMSIG(status));
  const std::string errors = read_bytes(errors_.path());
  const std::string_view said = trim(errors);
  return said.empty() ? "Python failed" : std::string(said.substr(said.rfind('\n') + 1).substr(0, 600));
}

}  // namespace headroom
