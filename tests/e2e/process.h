// The `kernelserve` command as a child process.
#pragma once

#include <sys/types.h>

#include <string>
#include <utility>

#include "bench/transport/child.h"
#include "kernelserve/client.h"
#include "tests/client/support.h"

namespace kernelserve::test {

using bench::Arguments;
using bench::Eventually;

// The command that lies beside this program, so that a build tree can be moved.
class Process {
 public:
  explicit Process(Arguments arguments, Arguments environment = {})
      : child_("kernelserve", std::move(arguments), std::move(environment)) {}

  void Signal(int signal) { child_.Signal(signal); }
  bool HasEnded() { return child_.HasEnded(); }
  // The exit status; minus the signal's number if one ended it.
  int Wait();

  std::string out() const { return child_.Read("out"); }
  std::string err() const { return child_.Read("err"); }

 private:
  bench::Child child_;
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
