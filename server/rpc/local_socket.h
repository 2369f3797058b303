// The Unix socket's file, and the socket beside it that takes file descriptors.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/core/file_descriptor.h"
#include "kernelserve/status.h"
#include "server/engine/limits.h"

namespace kernelserve::rpc {

// Holds a path for this server alone, and removes both sockets when it dies. A client hands over a
// memfd at the second one and gets a ticket for it, as docs/sharing.md describes.
class LocalSocket {
 public:
  // Replaces sockets that a dead server left, and refuses those of a live one.
  static Result<std::unique_ptr<LocalSocket>> Claim(const std::string& path, unsigned mode);
  ~LocalSocket();

  // `bind` makes a socket's file, which never has a wider mode than the one asked for.
  void WithMode(const std::function<void()>& bind) const;

  // Safe to call from any thread.
  Result<FileDescriptor> Redeem(std::string_view ticket);

 private:
  struct Waiting {
    FileDescriptor file;
    engine::Clock::time_point expiry;
  };

  LocalSocket(std::string path, unsigned mode) : path_(std::move(path)), mode_(mode) {}

  Status Listen();
  void Serve(const std::stop_token& stop);
  Result<std::string> Receive(const FileDescriptor& connection);

  const std::string path_;
  const unsigned mode_;
  FileDescriptor listener_;
  std::mutex mutex_;
  std::map<std::string, Waiting, std::less<>> tickets_;
  std::jthread thread_;
};

}  // namespace kernelserve::rpc
