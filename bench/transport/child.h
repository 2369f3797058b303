// Programs that lie beside this one, as child processes. The tests use these too.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/status.h"

namespace kernelserve::bench {

using Arguments = std::vector<std::string>;

// Polls for up to two minutes, which only a hang takes.
bool Eventually(const std::function<bool()>& condition);

// Empty if there is no such file.
std::string ReadFile(const std::string& path);

// A field of /proc/PID/status, such as "VmRSS", in bytes. 0 when the process is gone.
int64_t MemoryOf(pid_t pid, const std::string& field);

// Start it from the main thread. It is killed when this object is destroyed, or this process dies.
class Child {
 public:
  // It sees no KERNELSERVE_* variable. A leading "{}" in an argument stands for a new folder of its
  // own.
  Child(const std::string& program, Arguments arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void Signal(int signal);
  bool HasEnded();
  // An error, with the end of what it wrote to stderr, unless it exits with 0.
  Status Wait();
  // Waits for a whole first line in a file of its folder. Its stdout is "out".
  Result<std::string> AwaitLine(const std::string& file);

  std::string Path(const std::string& file) const { return folder_ + "/" + file; }
  std::string Read(const std::string& file) const;

 private:
  Status Failure(std::string_view what) const;

  std::string program_;
  std::string folder_;
  pid_t pid_ = 0;
  std::optional<int> status_;  // Its exit status, or minus the signal that ended it.
};

// `kernelserve serve` on a free loopback port, and on a Unix socket of its own.
class Server {
 public:
  // Returns once it is serving. `flags` may replace --listen.
  static Result<std::unique_ptr<Server>> Start(const std::string& device, Arguments flags = {});
  explicit Server(Arguments arguments) : child_("kernelserve", std::move(arguments)) {}

  Child& supervisor() { return child_; }
  const std::string& address() const { return address_; }
  std::string socket_address() const { return "unix:" + child_.Path("socket"); }
  // The process that serves, below the supervisor.
  pid_t worker() const;

  // Returns once every thread of the worker has stopped.
  void Freeze() const;
  void Resume() const;

  // Each returns once the port is free.
  Status Kill();
  Status Drain();

 private:
  Child child_;
  std::string address_;
};

}  // namespace kernelserve::bench
