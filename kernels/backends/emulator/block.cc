#include "kernels/backends/emulator/block.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstddef>

// Any code may run during a switch, so callers may assume nothing from such a function's body.
#if __has_cpp_attribute(gnu::noipa)
#define KS_OPAQUE gnu::noipa
#else
#define KS_OPAQUE gnu::noinline
#endif

namespace kernelserve::emulator {

Place place;

namespace {

// The compiler's own setjmp saves three registers, where swapcontext makes a system call.
using Context = std::array<void*, 5>;

[[noreturn, KS_OPAQUE]] void Jump(Context& to) { __builtin_longjmp(to.data(), 1); }

[[KS_OPAQUE]] void Switch(Context& from, Context& to) {
  if (__builtin_setjmp(from.data()) == 0) Jump(to);
}

enum class State : uint8_t { kNew, kReady, kAtInstruction, kAtBarrier, kDone };

struct Fiber {
  Context start;  // The top of its stack, from where it runs a thread of each block.
  Context resume;
  State state;
  WaveInstruction instruction;
};

std::array<Fiber, kMaxThreads> fibers;
std::array<void*, kMaxThreads> operands_of;
int fibers_made = 0;
Context scheduler;
const ThreadBody* thread_body = nullptr;
Votes votes;
Votes counted;
std::string fault;

void FiberMain() {
  if (__builtin_setjmp(fibers[fibers_made].start.data()) != 0) {
    (*thread_body)();
    fibers[place.thread.x].state = State::kDone;
  }
  Jump(scheduler);
}

[[KS_OPAQUE]] void Enter(const ucontext_t& context) {
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
}

bool AddFiber() {
  constexpr size_t kStackBytes = 256 << 10;
  constexpr size_t kGuardBytes = 64 << 10;
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0) return false;
  ucontext_t context = {};
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Staggered, or the tops of all stacks would fall into the same few lines of the cache.
  context.uc_stack.ss_size = kStackBytes - fibers_made % 128 * 576;
  makecontext(&context, FiberMain, 0);
  Enter(context);
  ++fibers_made;
  return true;
}

void Wait(State state) {
  Fiber& self = fibers[place.thread.x];
  self.state = state;
  Switch(self.resume, scheduler);
}

void RunLanes(int first, int lanes, bool reversed) {
  for (int i = 0; i < lanes && fault.empty(); ++i) {
    const int thread = first + (reversed ? lanes - 1 - i : i);
    Fiber& fiber = fibers[thread];
    operands_of[thread] = nullptr;
    if (fiber.state != State::kNew && fiber.state != State::kReady) continue;
    place.thread.x = thread;
    Switch(scheduler, fiber.state == State::kNew ? fiber.start : fiber.resume);
  }
}

// Lets the lanes that wait at an instruction go on, and returns it; null if none waits.
WaveInstruction ReleaseLanes(int first, int lanes) {
  WaveInstruction instruction = nullptr;
  for (int thread = first; thread < first + lanes; ++thread) {
    Fiber& fiber = fibers[thread];
    if (fiber.state != State::kAtInstruction) continue;
    if (instruction != nullptr && instruction != fiber.instruction) {
      fault = "the lanes of a wave are at different instructions";
    }
    instruction = fiber.instruction;
    fiber.state = State::kReady;
  }
  return instruction;
}

// NVIDIA's warps would hang. The halves of a wider wave may part, as they are two warps there.
void CheckConverged(int first, int lanes) {
  constexpr int kWarp = 32;
  for (int begin = 0; begin < lanes; begin += kWarp) {
    const std::span<const Fiber> warp(&fibers[first + begin], std::min(kWarp, lanes - begin));
    const auto has = [&](State state) {
      return std::ranges::find(warp, state, &Fiber::state) != warp.end();
    };
    if (has(State::kAtBarrier) && has(State::kReady)) {
      fault = "some lanes of a warp wait at a barrier while others shuffle";
    }
  }
}

[[KS_OPAQUE]] void Call(WaveInstruction instruction, std::span<void* const> lanes) {
  if (__builtin_setjmp(scheduler.data()) == 0) instruction(lanes);  // It may call Fault.
}

// Until each of its lanes has returned or waits at the barrier.
void RunWave(const Model& model, int first, int lanes) {
  while (fault.empty()) {
    RunLanes(first, lanes, model.reversed);
    if (!fault.empty()) return;
    const WaveInstruction instruction = ReleaseLanes(first, lanes);
    if (instruction == nullptr) return;
    CheckConverged(first, lanes);
    if (fault.empty()) Call(instruction, {&operands_of[first], size_t(model.wave_width)});
  }
}

}  // namespace

std::string RunBlock(const Model& model, const ThreadBody& body) {
  const int threads = static_cast<int>(place.block_size.x);
  const int waves = (threads + model.wave_width - 1) / model.wave_width;
  while (fibers_made < threads) {
    if (!AddFiber()) return "there is no memory for its threads' stacks";
  }
  const std::span<Fiber> block(fibers.data(), threads);
  for (Fiber& fiber : block) fiber.state = State::kNew;
  std::fill_n(operands_of.begin(), waves * model.wave_width, nullptr);
  thread_body = &body;
  place.wave_width = model.wave_width;
  fault.clear();
  do {
    votes = {};
    for (int i = 0; i < waves; ++i) {
      const int first = (model.reversed ? waves - 1 - i : i) * model.wave_width;
      RunWave(model, first, std::min(model.wave_width, threads - first));
    }
    counted = votes;
    for (Fiber& fiber : block) {
      if (fiber.state == State::kAtBarrier) fiber.state = State::kReady;
    }
  } while (fault.empty() && counted.yes + counted.no > 0);
  thread_body = nullptr;
  return fault;
}

Votes Barrier(bool vote) {
  ++(vote ? votes.yes : votes.no);
  Wait(State::kAtBarrier);
  return counted;
}

void Execute(WaveInstruction instruction, void* operands) {
  fibers[place.thread.x].instruction = instruction;
  operands_of[place.thread.x] = operands;
  Wait(State::kAtInstruction);
}

void Fault(const std::string& message) {
  fault = message;
  Jump(scheduler);
}

}  // namespace kernelserve::emulator
