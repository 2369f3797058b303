#include "server/stop_signal.h"

#include <semaphore.h>

#include <cstdlib>
#include <iostream>

#include "server/engine/periodic.h"

namespace kernelserve {
namespace {

// A handler, not sigwait: libraries start threads before main, and those do not block signals.
sem_t& Stopped() {
  static sem_t semaphore;
  return semaphore;
}

extern "C" void OnStopSignal(int /*signal*/) { sem_post(&Stopped()); }

}  // namespace

StopSignal::StopSignal() {
  sem_init(&Stopped(), 0, 0);
  struct sigaction action = {};
  action.sa_handler = OnStopSignal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, &previous_term_);
  sigaction(SIGINT, &action, &previous_interrupt_);
}

StopSignal::~StopSignal() {
  sigaction(SIGTERM, &previous_term_, nullptr);
  sigaction(SIGINT, &previous_interrupt_, nullptr);
}

bool StopSignal::Came() {
  int count = 0;
  return sem_getvalue(&Stopped(), &count) == 0 && count > 0;
}

void StopSignal::Wait() {
  while (sem_wait(&Stopped()) != 0) {
  }
}

std::jthread ExitUnlessDoneWithin(double seconds) {
  return engine::Periodically(engine::FromSeconds(seconds), [] {
    std::cerr << "kernelserve: the device is still busy; exiting without waiting for it\n";
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace kernelserve
