#include "kernels/backends/startup_check.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>
#include <system_error>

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

// Everything up to the end of the file, which comes when the program ends.
Result<std::string> ReadAll(int fd, const StartupCheck& check) {
  constexpr int kPollMs = 100;
  const Clock::time_point deadline = Clock::now() + check.timeout;
  std::string text;
  std::array<char, 4096> buffer = {};
  while (Clock::now() < deadline) {
    if (check.cancelled()) return Cancelled("the check was stopped");
    pollfd readable = {.fd = fd, .events = POLLIN};
    if (poll(&readable, 1, kPollMs) <= 0) continue;
    const ssize_t count = read(fd, buffer.data(), buffer.size());
    if (count == 0) return text;
    if (count > 0) text.append(buffer.data(), count);
  }
  return DeadlineExceeded("its cases did not end within ", check.timeout.count(), " ms");
}

// The first failure, or else the last line, which holds the counts or names the case that crashed.
std::string Summary(const std::string& output) {
  std::istringstream lines(output);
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
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ResourceExhausted("cannot make a pipe");
  const FileDescriptor from_child(ends[0]);
  KS_ASSIGN_OR_RETURN(const pid_t pid, Spawn({check.selftest, "--device", device.id, "--kernel",
                                              kernel, "--tier", "small", "--all-configs"},
                                             FileDescriptor(ends[1]).get()));
  const Result<std::string> output = ReadAll(from_child.get(), check);
  if (!output.ok()) kill(pid, SIGKILL);
  int status = -1;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  KS_RETURN_IF_ERROR(output.status());
  return status == 0 ? Status() : FailedPrecondition(Summary(*output));
}

}  // namespace kernelserve
