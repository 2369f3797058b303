// A persistent stream with what a job needs beside it. One job uses a lane at a time, and leaves
// it drained.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "kernels/core/device.h"
#include "kernels/core/error_word.h"
#include "server/engine/request.h"

namespace kernelserve::engine {

class Lane {
 public:
  static Result<std::unique_ptr<Lane>> Create(Device& device, int max_steps);

  Stream& stream() { return *stream_; }

  // Forgets the previous job's marks.
  void Reset() { marks_used_ = 0; }
  // Records an event, which stays valid until Reset.
  Result<Event*> Mark();
  // Waits for everything enqueued so far.
  Status Drain();

  // Zeroed words in pinned memory.
  std::span<ErrorWord> ClearErrorWords(size_t steps);

  // Enqueues a copy of the pieces, end to end. They pass through a ring of pinned chunks, so that
  // filling one overlaps the device's copy of another, and are not needed once this returns. A job
  // may call it once.
  Status Upload(std::byte* device, std::span<const BytePiece> pieces);

 private:
  struct Chunk {
    Memory memory;
    std::unique_ptr<Event> copied;
  };

  explicit Lane(Device& device) : device_(device) {}

  Device& device_;
  Memory error_words_;
  std::array<Chunk, 2> ring_;
  std::vector<std::unique_ptr<Event>> marks_;
  size_t marks_used_ = 0;
  std::unique_ptr<Stream> stream_;  // Last, so that it ends before the memory goes.
};

}  // namespace kernelserve::engine
