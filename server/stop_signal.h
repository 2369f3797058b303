// Waiting for SIGTERM or SIGINT, and bounding what follows.
#pragma once

#include <csignal>
#include <thread>

namespace kernelserve {

// Catches both signals while it lives. One at a time.
class StopSignal {
 public:
  StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  // Returns once either has come, even if that was before this call.
  static void Wait();
  // Whether Wait would return at once.
  static bool Came();

 private:
  struct sigaction previous_term_ = {};
  struct sigaction previous_interrupt_ = {};
};

// Ends the process, with status 1, unless the thread is destroyed within `seconds`. A kernel that
// is running cannot be stopped any other way.
std::jthread ExitUnlessDoneWithin(double seconds);

}  // namespace kernelserve
