#include "kernels/backends/startup_check.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <system_error>
#include <thread>

#include "kernels/core/file_descriptor.h"

namespace kernelserve {
namespace {

using Clock = std::chrono::steady_clock;

// Starts a program whose output and errors go to `output`.
Result<pid_t> Spawn(std::vector<std::string> words, int output) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_adddup2(&actions, output, fd);
  }
  pid_t pid = 0;
  const int error = posix_spawn(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return pid;
  return FailedPrecondition("cannot run ", words[0], ": ", std::generic_category().message(error));
}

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

std::filesystem::path SelftestProgram() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored)
      .replace_filename("kernelserve-selftest");
}

Status CheckKernel(const std::string& kernel, const DeviceInfo& device, const StartupCheck& check) {
  const FileDescriptor output(memfd_create("selftest", MFD_CLOEXEC));
  if (!output.valid()) return ResourceExhausted("cannot make a file for its output: ", LastError());
  KS_ASSIGN_OR_RETURN(const pid_t pid, Spawn({check.selftest, "--device", device.id, "--kernel",
                                              kernel, "--tier", "small", "--all-configs"},
                                             output.get()));
  KS_ASSIGN_OR_RETURN(const int status, Await(pid, check));
  return status == 0 ? Status() : FailedPrecondition(Summary(output.get()));
}

}  // namespace kernelserve
