// Names that nobody can guess.
#pragma once

#include <absl/strings/escaping.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>

namespace kernelserve::engine {

inline constexpr size_t kSecretBytes = 16;

template <size_t kBytes = kSecretBytes>
std::string RandomHex() {
  std::array<char, kBytes> bytes = {};
  if (getentropy(bytes.data(), kBytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy");
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

}  // namespace kernelserve::engine
