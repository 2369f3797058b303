#include "kernels/backends/startup_check.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "kernels/core/file_descriptor.h"

namespace kernelserve {
namespace {

using Clock = std::chrono::steady_clock;

// The program's wait status. If it is stopped or takes too long, it is killed.
Result<int> Await(pid_t pid, const StartupCheck& check) {
  const Clock::time_point deadline = Clock::now() + check.timeout;
  int status = -1;
  while (waitpid(pid, &status, WNOHANG) == 0) {
    if (const bool cancelled = check.cancelled(); cancelled || Clock::now() >= deadline) {
      kill(pid, SIGKILL);
      TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
      if (cancelled) return Cancelled("the check was stopped");
      return DeadlineExceeded("its cases did not end within ", check.timeout.count(), " ms");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return status;
}

// The first failure, or else the last line, which holds the counts or names the case that crashed.
std::string Summary(int output) {
  std::ifstream lines(StrCat("/proc/self/fd/", output));
  std::string last;
  for (std::string line; std::getline(lines, line); last = line) {
    if (line.starts_with("FAIL ")) return line;
  }
  return last;
}

}  // namespace

std::vector<std::string> UntriedKernels(const Registry& registry, const DeviceInfo& device) {
  std::vector<std::string> names;
  const bool is_gpu = device.backend == Backend::kCuda || device.backend == Backend::kHip;
  if (!is_gpu || device.arch == "sm_90") return names;
  for (const OpDef* op : registry.Ops()) {
    for (const Kernel* kernel : registry.Kernels(op->name, device)) {
      if (kernel->priority > kPortablePriority || kernel->priority_for) {
        names.push_back(kernel->name);
      }
    }
  }
  return names;
}

Status CheckKernel(const std::string& kernel, const DeviceInfo& device, const StartupCheck& check) {
  const FileDescriptor output(memfd_create("selftest", MFD_CLOEXEC));
  if (!output.valid()) return ResourceExhausted("cannot make a file for its output: ", LastError());
  std::vector<std::string> words = {check.selftest, "--device", device.id, "--kernel",
                                    kernel,         "--tier",   "small",   "--all-configs"};
  KS_ASSIGN_OR_RETURN(const pid_t pid,
                      Spawn(check.selftest.c_str(), ExecPointers(words).data(), environ,
                            {{output.get(), STDOUT_FILENO}, {output.get(), STDERR_FILENO}}));
  KS_ASSIGN_OR_RETURN(const int status, Await(pid, check));
  return status == 0 ? Status() : FailedPrecondition(Summary(output.get()));
}

}  // namespace kernelserve
