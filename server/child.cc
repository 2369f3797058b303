#include "server/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "server/log.h"

namespace kernelserve {
namespace {

constexpr size_t kPipeBytes = 1 << 16;
constexpr size_t kLongestLine = 2048;

void Close(int& descriptor) {
  if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

Status CannotStart(int error) {
  return FailedPrecondition("cannot start a worker process: ",
                            std::generic_category().message(error));
}

}  // namespace

LinePipe::~LinePipe() {
  for (int& end : ends_) Close(end);
}

Status LinePipe::Open() {
  if (pipe2(ends_.data(), O_CLOEXEC) == 0 && fcntl(reader(), F_SETFL, O_NONBLOCK) == 0) return {};
  return CannotStart(errno);
}

void LinePipe::CloseWriter() { Close(ends_[1]); }

std::vector<std::string> LinePipe::Read() {
  // One pipeful at a time, so that a child that never stops printing cannot hold up the others.
  std::string block(kPipeBytes, '\0');
  const ssize_t size = reader() < 0 ? 0 : read(reader(), block.data(), block.size());
  if (size == 0) {
    Close(ends_[0]);
    partial_ += '\n';
  }
  partial_.append(block, 0, std::max<ssize_t>(size, 0));
  std::vector<std::string> lines;
  std::string_view rest = partial_;
  for (size_t end = 0; (end = std::min(rest.find('\n'), kLongestLine)) < rest.size();) {
    if (end > 0) lines.emplace_back(rest.substr(0, end));
    rest.remove_prefix(rest[end] == '\n' ? end + 1 : end);
  }
  partial_.erase(0, partial_.size() - rest.size());
  return lines;
}

// A new program, not just a fork: libraries start threads before main, and a fork has none of them.
Result<std::unique_ptr<Child>> Child::Start(char** argv, Assignment assignment) {
  std::unique_ptr<Child> child(new Child);
  KS_RETURN_IF_ERROR(child->report_.Open());
  KS_RETURN_IF_ERROR(child->stderr_.Open());
  assignment.supervisor = getpid();
  assignment.report_descriptor = child->report_.writer();
  // In the child, the number of an end that only the supervisor needs is free for the log.
  assignment.log_descriptor = child->report_.reader();

  std::string variable = assignment.ToVariable();
  std::vector<char*> environment = {variable.data()};
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    environment.push_back(*inherited);
  }
  environment.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, assignment.log_descriptor);
  posix_spawn_file_actions_adddup2(&actions, child->stderr_.writer(), STDERR_FILENO);
  // Onto itself, which keeps it open in the new program.
  posix_spawn_file_actions_adddup2(&actions, assignment.report_descriptor,
                                   assignment.report_descriptor);
  const int error =
      posix_spawn(&child->pid_, "/proc/self/exe", &actions, nullptr, argv, environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return CannotStart(error);
  child->report_.CloseWriter();
  child->stderr_.CloseWriter();
  return child;
}

std::optional<std::string> Child::Read() {
  // The second read finds the pipe's end, and with it a last line that has no newline.
  for (int turn = 0; turn < 2; ++turn) {
    for (const std::string& line : stderr_.Read()) {
      LogBulk(LogLevel::kWarning, "stderr", line, {{"worker", int64_t{pid_}}});
    }
  }
  const std::vector<std::string> reports = report_.Read();
  return reports.empty() ? std::nullopt : std::optional(reports[0]);
}

std::string DescribeEnd(int wait_status) {
  if (WIFEXITED(wait_status)) return StrCat("exited with status ", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the supervisor's main thread calls it.
  return StrCat("was killed by signal ", signal, " (", strsignal(signal), ")");
}

}  // namespace kernelserve
