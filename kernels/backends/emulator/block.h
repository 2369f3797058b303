// Runs one block of a kernel, with a fiber for each of its threads.
//
// A thread runs until it must wait. A wave runs as far as it can before the next one starts, so a
// missing barrier gives a wrong result in one of the two orders, and gives it every time.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "kernels/backends/emulator/models.h"

namespace kernelserve::emulator {

inline constexpr int kMaxThreads = 1024;

struct Index {
  unsigned x = 0;
};

// Of the thread that is running. One launch runs at a time in the process.
struct Place {
  Index thread, block, block_size, grid_size;
  int wave_width = 0;
};
extern Place place;

using ThreadBody = std::function<void()>;

// Runs `body` for each thread of place.block. Returns the fault that ended it; empty for none.
std::string RunBlock(const Model& model, const ThreadBody& body);

// The rest is for kernels.

// Waits for every thread of the block that has not returned, and counts their votes.
struct Votes {
  int yes = 0;
  int no = 0;
};
Votes Barrier(bool vote);

// An instruction that a wave executes together. It runs once, on every lane's `operands`; those
// of a lane that takes no part are null.
using WaveInstruction = void (*)(std::span<void* const> lanes);
void Execute(WaveInstruction instruction, void* operands);

// Abandons the launch, which fails with this message.
[[noreturn]] void Fault(const std::string& message);

}  // namespace kernelserve::emulator
