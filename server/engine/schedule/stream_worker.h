// A device stream, with the events and pinned staging buffers that a job needs beside it. One job
// uses it at a time, and leaves the stream idle.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/backends/sections.h"
#include "kernels/core/device.h"
#include "server/engine/memory/bytes.h"

namespace kernelserve::engine {

// The time between two events of one stream.
struct Interval {
  Event* begin = nullptr;
  Event* end = nullptr;

  Result<double> Micros() const {
    if (begin == end) return 0.0;
    KS_ASSIGN_OR_RETURN(const double micros, end->MicrosSince(*begin));
    return std::max(micros, 0.0);
  }
};

class StreamWorker {
 public:
  static Result<std::unique_ptr<StreamWorker>> Create(Device& device);

  Stream& stream() { return *stream_; }

  // For the start of a job.
  void Reset();
  // Records an event, which stays valid until ReuseEventsAfter or Reset takes it back.
  Result<Event*> RecordEvent();
  size_t recorded_events() const { return events_used_; }
  void ReuseEventsAfter(size_t count) { events_used_ = count; }
  // Waits for everything enqueued so far.
  Status Synchronize();

  // Enqueues the clearing of one step's profiling counters, and returns their device address.
  Result<SectionCounters*> ClearSectionCounters(size_t step);

  // Bytes of ordinary memory pass through a ring of pinned chunks, so that the host works on one
  // while the device copies another. The functions get each chunk in order, with the number of
  // bytes before it.
  using Fill = std::function<Status(int64_t done, std::span<std::byte> chunk)>;
  using Take = std::function<Status(int64_t done, std::span<const std::byte> chunk)>;

  // These only enqueue, but have read their source when they return. Pieces go end to end.
  Status Upload(std::byte* device, int64_t bytes, const Fill& fill);
  Status Upload(std::byte* device, std::span<const BytePiece> pieces);
  // Waits for the bytes.
  Status Download(const std::byte* device, int64_t bytes, const Take& take);

  // These keep small copies for Flush, which enqueues them all together, and enqueue large ones at
  // once. The first is within the device, and the last goes to pinned memory.
  Status Gather(const SmallCopy& copy);
  Status GatherUpload(std::byte* device, const HostBytes& bytes);
  Status GatherDownload(const SmallCopy& copy);
  Status Flush();

 private:
  struct Chunk {
    Memory memory;
    std::unique_ptr<Event> copied;

    std::byte* data() const { return static_cast<std::byte*>(memory.get()); }
  };

  explicit StreamWorker(Device& device) : device_(device) {}

  Result<const Chunk*> NextFreeChunk();

  Device& device_;
  Memory small_uploads_;  // Pinned. A job fills it once, from its start.
  int64_t small_upload_bytes_ = 0;
  std::vector<SmallCopy> gathered_;
  std::vector<Memory> section_counters_;  // Only ever asked for in a profiling build.
  std::array<Chunk, 2> ring_;
  size_t chunks_used_ = 0;
  std::vector<std::unique_ptr<Event>> events_;
  size_t events_used_ = 0;
  std::unique_ptr<Stream> stream_;  // Last, so that it ends before the memory goes.
};

}  // namespace kernelserve::engine
