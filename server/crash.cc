#include "server/crash.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "server/signals.h"

namespace kernelserve::crash {
namespace {

constexpr int kMostDelayMs = 2000;
constexpr int kLookIntervalMs = 10;

std::atomic<int> fatal_signal = 0;
std::atomic<bool> may_proceed = false;
std::array<struct sigaction, NSIG> earlier_actions;  // A sanitizer may have set them.

extern "C" void OnFatalSignal(int signal, siginfo_t* info, void* /*context*/) {
  fatal_signal = signal;
  signals::Wake();
  for (int waited = 0; waited < kMostDelayMs && !may_proceed; waited += kLookIntervalMs) {
    poll(nullptr, 0, kLookIntervalMs);
  }
  sigaction(signal, &earlier_actions[signal], nullptr);
  // A faulting instruction raises it again by itself, which keeps its address for the core dump.
  if (info->si_code <= 0) static_cast<void>(raise(signal));
}

}  // namespace

void Delay() {
  struct sigaction action = {};
  action.sa_sigaction = OnFatalSignal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
}

int Signal() { return fatal_signal; }

void Proceed() {
  may_proceed = true;
  while (true) pause();
}

}  // namespace kernelserve::crash
