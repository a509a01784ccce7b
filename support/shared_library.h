#pragma once

#include <dlfcn.h>

namespace headroom {

// A library opened on first need and never closed, so that commands without that need start faster and run without it.
class SharedLibrary {
 public:
  explicit SharedLibrary(const char* soname) : handle_(dlopen(soname, RTLD_LAZY | RTLD_LOCAL)) {}

  // Returns null where the library or the symbol is missing.
  template <typename Function>
  Function* find(const char* symbol) const {
    return handle_ == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(handle_, symbol));
  }

 private:
  void* handle_;
};

}  // namespace headroom
