// A worker process, as its supervisor sees it.
#pragma once

#include <sys/types.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/status.h"
#include "server/assignment.h"

namespace kernelserve {

// A pipe whose reader gets lines, and never waits.
class LinePipe {
 public:
  LinePipe() = default;
  LinePipe(const LinePipe&) = delete;
  LinePipe& operator=(const LinePipe&) = delete;
  ~LinePipe();

  Status Open();
  // -1 once every writer has closed it.
  int reader() const { return ends_[0]; }
  int writer() const { return ends_[1]; }
  void CloseWriter();

  // The lines that have come. A very long one comes in pieces.
  std::vector<std::string> Read();

 private:
  std::array<int, 2> ends_ = {-1, -1};
  std::string partial_;
};

class Child {
 public:
  // Call it on the main thread: the child dies with the thread that started it.
  static Result<std::unique_ptr<Child>> Start(char** argv, Assignment assignment);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() = default;

  pid_t pid() const { return pid_; }
  // Call Read when one of these is readable, and after the child has ended.
  std::array<int, 2> descriptors() const { return {report_.reader(), stderr_.reader()}; }
  // Logs what the child has printed, and returns its report if that has just come.
  std::optional<std::string> Read();

 private:
  Child() = default;

  pid_t pid_ = 0;
  LinePipe report_;
  LinePipe stderr_;
};

// "exited with status 1" or "was killed by signal 9 (Killed)", for a status of waitpid.
std::string DescribeEnd(int wait_status);

}  // namespace kernelserve
