// Bearer tokens, from a file that may change while the server runs.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve::rpc {

// At most a few MiB, as befits keys and tokens. `what` names the file in errors.
Result<std::string> ReadSmallFile(std::string_view what, const std::string& path);

// No message from here ever holds a token. Safe to call from any thread.
class Tokens {
 public:
  static Result<std::unique_ptr<Tokens>> Load(const std::string& path);

  // The name that goes with an `authorization` header; else UNAUTHENTICATED.
  Result<std::string> Identify(std::string_view header) const;

  // Reads the file again. After an error the earlier tokens stay. Only one thread may call it.
  Status Reload();

 private:
  // Looking up a hash takes a time that says nothing about any token.
  using Digest = std::array<uint8_t, 32>;
  using Names = absl::flat_hash_map<Digest, std::string>;

  explicit Tokens(std::string path) : path_(std::move(path)) {}

  static Digest Hash(std::string_view text);
  static Result<Names> Parse(const std::string& text);

  const std::string path_;
  Digest loaded_text_ = {};
  mutable absl::Mutex mutex_;
  Names names_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::rpc
