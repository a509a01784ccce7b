// Runs a script of ours in the user's Python, for what only Python's libraries do well.
#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "support/embedded.h"
#include "support/files.h"

namespace headroom {

// Returns HEADROOM_PYTHON, or else the Python of the activated environment, the one beside this program, the one that a
// build from source was made with, or the one on PATH.
std::string find_python();

// The script's standard input ends when it is to finish. It reports a failure by exiting after one last line on its
// standard error. It has a session of its own, so Ctrl-C reaches it only through us.
class PythonProcess {
 public:
  // Throws InputError, which says that `purpose` needs Python, where there is none.
  PythonProcess(const EmbeddedFile& script, const std::vector<std::string>& arguments, std::string_view purpose);
  // The same for the modules of a package, whose function `main.main` is called.
  PythonProcess(std::span<const EmbeddedFile> modules, const std::vector<std::string>& arguments,
                std::string_view purpose);
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;
  ~PythonProcess();

  // Returns a path from which the script's standard output can be read.
  fs::path output() const;
  void end_input();
  // Reads the rest of the output, until the script ends or the time is up.
  std::string read_to_end(double most_seconds);
  // Ends the script if it is still running. Returns its last line of errors if it failed by itself.
  std::string finish();

 private:
  UnnamedFile errors_{UnnamedFile::Place::memory};
  pid_t process_ = 0;
  int input_ = -1;
  int output_ = -1;
};

}  // namespace headroom
