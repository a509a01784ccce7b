#include "run/launch/runtime_program.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "hw_profiles/this_machine.h"
#include "support/cache.h"
#include "support/checksum.h"
#include "support/errors.h"

namespace headroom {
namespace {

constexpr const char* kRuntime = "headroom-runtime";

struct Runtime {
  fs::path program;
  LibTorch libtorch;
};

fs::path program_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }
fs::path library_folder() { return program_folder().parent_path() / "lib"; }
fs::path build_script() { return library_folder() / "headroom" / "runtime-kit" / "build_runtime.py"; }
bool can_execute(const fs::path& program) { return access(program.c_str(), X_OK) == 0; }

// In a build folder, where the LibTorch may have been upgraded since.
Runtime runtime_beside() {
  const fs::path program = program_folder() / kRuntime;
  if (!can_execute(program))
    throw InputError(
        fmt::format("training needs {}, which is built against LibTorch; scripts/build makes it", program.string()));
  const std::string record = read_text_file(program.string() + ".libtorch");
  const std::string built_for = record.substr(0, record.find('\n'));
  const fs::path root = trim(std::string_view(record).substr(built_for.size()));
  const std::optional<LibTorch> now = libtorch_in(root);
  if (now && now->version.starts_with(built_for + ".")) return {program, *now};
  throw InputError(fmt::format("the runtime was built for PyTorch {}, but {} now has {}; run scripts/build again",
                               built_for, root.string(), now ? now->version : "none"));
}

// Where an installed copy keeps its runtime for the active PyTorch, built or not. It finds both by their paths.
Runtime installed_runtime() {
  const std::optional<LibTorch> active = active_libtorch(program_folder());
  if (!active || !active->is_new_enough()) {
    const std::vector<InstalledGpu> gpus = installed_gpus();
    const int capability =
        gpus.empty() ? 0 : std::ranges::min(gpus, {}, &InstalledGpu::compute_capability).compute_capability;
    throw InputError(
        fmt::format("training needs PyTorch 2.10 or newer, and this environment has {}; run `{}`, and then `headroom "
                    "build-runtime`",
                    active ? active->version : "none", pytorch_install_command(capability)));
  }
  const std::string pair = checksum_of(library_folder().string() + "\n" + active->root.string());
  return {cache_folder() / "runtimes" / pair /
              (active->version + "-" + checksum_of_file(library_folder() / "libheadroom.so")) / kRuntime,
          *active};
}

std::string why_not_built(const Runtime& wanted) {
  const fs::path folder = wanted.program.parent_path();
  std::error_code none;
  for (const fs::path& other : fs::directory_iterator(folder.parent_path(), none)) {
    if (!can_execute(other / kRuntime)) continue;
    const std::string name = other.filename();
    const std::string version = name.substr(0, name.rfind('-'));
    if (version == wanted.libtorch.version) return "the runtime was built by an earlier headroom";
    return fmt::format("the runtime was built for PyTorch {}, and this environment now has {}", version,
                       wanted.libtorch.version);
  }
  return fmt::format("the runtime is not built yet for this environment's PyTorch {}", wanted.libtorch.version);
}

Runtime usual_runtime() {
  if (!fs::exists(build_script())) return runtime_beside();
  Runtime runtime = installed_runtime();
  if (can_execute(runtime.program)) return runtime;
  throw InputError(why_not_built(runtime) + "; run `headroom build-runtime`, which takes a few minutes");
}

}  // namespace

fs::path find_runtime() {
  const std::optional<std::string> named = environment_variable("HEADROOM_RUNTIME");
  if (!named) return usual_runtime().program;
  if (!can_execute(*named)) throw InputError(fmt::format("HEADROOM_RUNTIME: '{}' is not a program", *named));
  return *named;
}

fs::path find_runtime_without_cuda() {
  fs::path program = find_runtime();
  const fs::path twin = program.string() + "-cpu";
  return !environment_variable("HEADROOM_RUNTIME") && can_execute(twin) ? twin : program;
}

fs::path build_runtime() {
  if (!fs::exists(build_script())) return runtime_beside().program;
  const auto [program, libtorch] = installed_runtime();
  if (can_execute(program)) return program;
  fmt::print(stderr, "Building the runtime for PyTorch {}\n", libtorch.describe());
  std::vector<std::string> words = {libtorch.python.empty() ? "python3" : libtorch.python,
                                    "-B",
                                    build_script(),
                                    libtorch.root,
                                    libtorch.cuda,
                                    program};
  std::ranges::transform(words, words.begin(), shell_quote);
  if (std::system(join(words, " ").c_str()) != 0)  // NOLINT(bugprone-command-processor): every word is quoted
    throw RunError("the runtime was not built; docs/quick-start.md says what it needs");
  return program;
}

std::string describe_libtorch() {
  if (const std::optional<std::string> named = environment_variable("HEADROOM_RUNTIME"))
    return "that of HEADROOM_RUNTIME, " + *named;
  try {
    return usual_runtime().libtorch.describe();
  } catch (const InputError& error) {
    return fmt::format("none in use: {}", error.what());
  }
}

}  // namespace headroom
