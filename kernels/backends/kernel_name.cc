#include "kernels/backends/kernel_name.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <string_view>

namespace kernelserve {

std::string ShortKernelName(const std::string& symbol) {
  if (symbol.empty()) return "kernel";
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (demangled == nullptr) return symbol;
  // The name is the last word outside all brackets.
  std::string name;
  int depth = 0;
  for (const char c : std::string_view(demangled.get())) {
    if (c == '<' || c == '(' || c == '[') {
      ++depth;
    } else if (c == '>' || c == ')' || c == ']') {
      --depth;
    } else if (depth == 0 && (c == ':' || c == ' ')) {
      name.clear();
    } else if (depth == 0) {
      name += c;
    }
  }
  return name.empty() ? symbol : name;
}

}  // namespace kernelserve
