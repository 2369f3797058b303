#include "server/child.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>

#include "kernels/core/process.h"
#include "server/log.h"

namespace kernelserve {

Status LinePipe::Open() {
  std::array<int, 2> ends = {-1, -1};
  const bool opened = pipe2(ends.data(), O_CLOEXEC) == 0;
  reader = FileDescriptor(ends[0]);
  writer = FileDescriptor(ends[1]);
  if (opened && fcntl(reader.get(), F_SETFL, O_NONBLOCK) == 0) return {};
  return FailedPrecondition("cannot make a pipe: ", LastError());
}

std::vector<std::string> LinePipe::Read() {
  constexpr size_t kPipeBytes = 1 << 16;
  constexpr size_t kLongestLine = 2048;
  // One pipeful at a time, so that a child that never stops printing cannot hold up the others.
  std::string block(kPipeBytes, '\0');
  const ssize_t size = reader.valid() ? read(reader.get(), block.data(), block.size()) : 0;
  if (size == 0) {
    reader = FileDescriptor();
    partial += '\n';
  }
  partial.append(block, 0, std::max<ssize_t>(size, 0));
  std::vector<std::string> lines;
  std::string_view rest = partial;
  for (size_t end = 0; (end = std::min(rest.find('\n'), kLongestLine)) < rest.size();) {
    if (end > 0) lines.emplace_back(rest.substr(0, end));
    rest.remove_prefix(rest[end] == '\n' ? end + 1 : end);
  }
  partial.erase(0, partial.size() - rest.size());
  return lines;
}

// A new program, not just a fork: libraries start threads before main, and a fork has none of them.
Result<Child> Child::Start(char** argv, Assignment assignment) {
  Child child;
  KS_RETURN_IF_ERROR(child.report_.Open());
  KS_RETURN_IF_ERROR(child.stderr_.Open());
  assignment.supervisor = getpid();
  const int report = assignment.report_descriptor = child.report_.writer.get();
  // In the child, the number of an end that only the supervisor needs is free for the log.
  assignment.log_descriptor = child.report_.reader.get();

  std::vector<std::string> environment = {assignment.ToVariable()};
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    environment.emplace_back(*inherited);
  }
  // The report goes onto its own number, which keeps it open in the new program.
  KS_ASSIGN_OR_RETURN(child.pid_, Spawn("/proc/self/exe", argv, ExecPointers(environment).data(),
                                        {{STDERR_FILENO, assignment.log_descriptor},
                                         {child.stderr_.writer.get(), STDERR_FILENO},
                                         {report, report}}));
  child.report_.writer = FileDescriptor();
  child.stderr_.writer = FileDescriptor();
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
