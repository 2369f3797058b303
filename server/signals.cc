#include "server/signals.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <system_error>

namespace kernelserve::signals {
namespace {

std::atomic<int> wake_descriptor = -1;
std::atomic<bool> stop_requested = false;

// A handler, not sigwait: libraries start threads before main, and those do not block signals.
extern "C" void OnSignal(int signal) {
  const int interrupted_errno = errno;
  if (signal != SIGCHLD) stop_requested = true;
  Wake();
  errno = interrupted_errno;
}

}  // namespace

void Catch() {
  wake_descriptor = eventfd(0, EFD_CLOEXEC);
  if (wake_descriptor < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  struct sigaction action = {};
  action.sa_handler = OnSignal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGCHLD}) sigaction(signal, &action, nullptr);
  action.sa_handler = SIG_IGN;
  sigaction(SIGPIPE, &action, nullptr);
}

bool StopRequested() { return stop_requested; }

int WakeDescriptor() { return wake_descriptor; }

void Wait() {
  eventfd_t count = 0;
  while (eventfd_read(wake_descriptor, &count) != 0 && errno == EINTR) {
  }
}

void WaitAtMost(double seconds) {
  pollfd wake = {.fd = wake_descriptor, .events = POLLIN};
  if (poll(&wake, 1, static_cast<int>(std::ceil(std::clamp(seconds, 0.0, 1e6) * 1e3))) > 0) Wait();
}

void Wake() { eventfd_write(wake_descriptor, 1); }

}  // namespace kernelserve::signals
