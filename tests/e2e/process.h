// The `kernelserve` command as a child process.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/client.h"
#include "tests/client/support.h"

namespace kernelserve::test {

using Arguments = std::vector<std::string>;

// Polls for up to a minute, which only a hang takes.
bool Eventually(const std::function<bool()>& condition);

// The command that lies beside this program, so that a build tree can be moved. Start it from the
// main thread. It is killed when this object is destroyed, or when the tests crash.
class Process {
 public:
  // It sees no KERNELSERVE_* variable but those in `environment`, as NAME=VALUE.
  explicit Process(Arguments arguments, Arguments environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Signal(int signal);
  bool HasEnded();
  // The exit status; minus the signal's number if one ended it.
  int Wait();

  std::string out() const { return ReadFile(dir_ / "out"); }
  std::string err() const { return ReadFile(dir_ / "err"); }

 private:
  TempDir dir_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

// `kernelserve serve` on free loopback ports, on the device in KERNELSERVE_TEST_DEVICE.
class Server {
 public:
  // Returns once it is serving. `settings` are flags, as KERNELSERVE_* variables.
  explicit Server(const Arguments& settings = {});

  Process& process() { return process_; }
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }

  // These return once the worker has stopped, or has gone with its supervisor.
  void Freeze() const;
  void Kill();
  void Resume() const;

  client::Client Connect(const client::ClientOptions& options = {}) const;
  client::Usage Usage() const;
  // The body of /metrics.
  std::string Metrics() const;

 private:
  TempDir dir_;
  Process process_;
  pid_t worker_ = 0;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace kernelserve::test
