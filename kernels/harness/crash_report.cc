#include "kernels/harness/crash_report.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>

namespace kernelserve {
namespace {

std::array<char, 256> line;  // Fixed storage, as a signal handler may not allocate.

std::atomic_flag speaking;

void Speak(int signal) {
  // `timeout` signals twice, and the second may not end the process before the line is out.
  if (speaking.test_and_set()) return;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), strlen(line.data()));
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(raise(signal));
}

}  // namespace

CrashReport::CrashReport() {
  struct sigaction action = {};
  action.sa_handler = Speak;
  for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGFPE, SIGABRT}) {
    struct sigaction old = {};
    sigaction(signal, nullptr, &old);
    // Someone else's handler, such as a sanitizer's, says more.
    if (old.sa_handler != SIG_DFL) continue;
    replaced_[signal] = old;
    sigaction(signal, &action, nullptr);
  }
}

CrashReport::~CrashReport() {
  for (const auto& [signal, old] : replaced_) sigaction(signal, &old, nullptr);
}

void CrashReport::Set(const std::string& what) {
  static_cast<void>(
      std::snprintf(line.data(), line.size(), "selftest stopped during %.200s\n", what.c_str()));
}

}  // namespace kernelserve
