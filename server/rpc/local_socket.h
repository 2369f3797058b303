// The Unix socket's file, and the socket beside it that takes file descriptors.
#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/core/file_descriptor.h"
#include "kernelserve/status.h"
#include "server/engine/common/limits.h"

namespace kernelserve::rpc {

// Holds a path for this server alone, and removes both sockets when it dies. A client hands over a
// memfd at the second one and gets a ticket for it, as docs/sharing.md describes.
class LocalSocket {
 public:
  // Replaces sockets that a dead server left, and refuses those of a live one.
  static Result<std::unique_ptr<LocalSocket>> Claim(const std::string& path, unsigned mode);
  ~LocalSocket();

  // The listening socket for calls. It can be taken once.
  FileDescriptor TakeListener() { return std::move(call_listener_); }

  // Safe to call from any thread.
  Result<FileDescriptor> Redeem(std::string_view ticket);

 private:
  struct Waiting {
    FileDescriptor file;
    engine::Clock::time_point expiry;
  };

  LocalSocket(std::string path, unsigned mode) : path_(std::move(path)), mode_(mode) {}

  Result<FileDescriptor> Listen(const std::string& path) const;
  Status Start();
  void Serve(const std::stop_token& stop);
  Result<std::string> Receive(const FileDescriptor& connection);

  const std::string path_;
  const unsigned mode_;
  FileDescriptor call_listener_;
  FileDescriptor listener_;  // For descriptors.
  absl::Mutex mutex_;
  std::map<std::string, Waiting, std::less<>> tickets_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace kernelserve::rpc
