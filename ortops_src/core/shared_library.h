// A library that is opened on first use, so that libortops.so loads without it.
#pragma once

#include <dlfcn.h>

#include "core/error.h"

namespace ortops {

class SharedLibrary {
 public:
  SharedLibrary(const char* file, const char* title, const char* remedy)
      : file_(file), handle_(dlopen(file, RTLD_NOW)) {
    if (!handle_) throw RuntimeError(concat("cannot open ", title, " (", dlerror(), "): ", remedy));
  }

  template <typename Function>
  Function* find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return reinterpret_cast<Function*>(symbol);
    throw RuntimeError(concat(file_, " has no ", name));
  }

 private:
  const char* file_;
  void* handle_;
};

}  // namespace ortops
