// The three kinds of failure. Adapters turn them into Python exceptions or ORT statuses.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

// Marks what the Python module needs from libortops.so; every other symbol is hidden.
#define ORTOPS_API __attribute__((visibility("default")))

namespace ortops {

struct ORTOPS_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct ORTOPS_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The arguments were right, and the device or a library failed.
using RuntimeError = std::runtime_error;

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// For a CPU kernel's checks of the values in its tensors.
template <typename... Parts>
void require_value(bool condition, const Parts&... parts) {
  if (!condition) throw ValueError(concat(parts...));
}

}  // namespace ortops
