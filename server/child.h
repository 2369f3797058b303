// A worker process, as its supervisor sees it.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/file_descriptor.h"
#include "server/assignment.h"

namespace kernelserve {

// A pipe whose reader gets lines, and never waits.
struct LinePipe {
  Status Open();
  // The lines that have come. A very long one comes in pieces.
  std::vector<std::string> Read();

  FileDescriptor reader;  // Closed once every writer has closed the pipe.
  FileDescriptor writer;
  std::string partial;
};

class Child {
 public:
  // Call it on the main thread: the child dies with the thread that started it.
  static Result<Child> Start(char** argv, Assignment assignment);

  pid_t pid() const { return pid_; }
  // Call Read when one of these is readable, and after the child has ended.
  std::array<int, 2> descriptors() const { return {report_.reader.get(), stderr_.reader.get()}; }
  // Logs what the child has printed, and returns its report if that has just come.
  std::optional<std::string> Read();

 private:
  pid_t pid_ = 0;
  LinePipe report_;
  LinePipe stderr_;
};

// "exited with status 1" or "was killed by signal 9 (Killed)", for a status of waitpid.
std::string DescribeEnd(int wait_status);

}  // namespace kernelserve
