#include "server/engine/schedule/stream_worker.h"

#include <algorithm>

#include "kernels/core/arith.h"
#include "kernels/core/bulk_copy.h"

namespace kernelserve::engine {
namespace {

// Large enough for full PCIe speed, and small enough to stay in the host's cache.
constexpr int64_t kChunkBytes = int64_t{1} << 20;
// Up to these sizes a kernel has finished a copy before a copy engine would have.
constexpr int64_t kSmallHostBytes = int64_t{16} << 10;
constexpr int64_t kSmallDeviceBytes = int64_t{1} << 20;

// Reads a list of pieces as one run of bytes.
class PieceReader {
 public:
  explicit PieceReader(std::span<const BytePiece> pieces) : pieces_(pieces) {}

  // There must be enough left to fill `out`.
  void CopyTo(std::span<std::byte> out) {
    while (!out.empty()) {
      for (; current_.empty(); pieces_ = pieces_.subspan(1)) current_ = pieces_.front();
      const size_t bytes = std::min(current_.size(), out.size());
      BulkCopy(out.data(), current_.data(), bytes);
      out = out.subspan(bytes);
      current_ = current_.subspan(bytes);
    }
  }

 private:
  std::span<const BytePiece> pieces_;
  BytePiece current_;
};

}  // namespace

Result<std::unique_ptr<StreamWorker>> StreamWorker::Create(Device& device) {
  std::unique_ptr<StreamWorker> worker(new StreamWorker(device));
  KS_ASSIGN_OR_RETURN(worker->stream_, device.CreateStream());
  KS_ASSIGN_OR_RETURN(worker->small_uploads_, device.AllocatePinned(kChunkBytes));
  for (Chunk& chunk : worker->ring_) {
    KS_ASSIGN_OR_RETURN(chunk.memory, device.AllocatePinned(kChunkBytes));
    KS_ASSIGN_OR_RETURN(chunk.copied, device.CreateEvent());
  }
  return worker;
}

void StreamWorker::Reset() {
  constexpr size_t kKeptEvents = 8192;
  if (events_.size() > kKeptEvents) events_.resize(kKeptEvents);
  events_used_ = chunks_used_ = 0;
  small_upload_bytes_ = 0;
  gathered_.clear();
}

Result<Event*> StreamWorker::RecordEvent() {
  if (events_used_ == events_.size()) {
    KS_ASSIGN_OR_RETURN(std::unique_ptr<Event> event, device_.CreateEvent());
    events_.push_back(std::move(event));
  }
  Event* event = events_[events_used_++].get();
  KS_RETURN_IF_ERROR(stream_->Record(*event));
  return event;
}

Status StreamWorker::Synchronize() {
  KS_ASSIGN_OR_RETURN(Event* const end, RecordEvent());
  return end->Wait();
}

Result<SectionCounters*> StreamWorker::ClearSectionCounters(size_t step) {
  if (step >= section_counters_.size()) section_counters_.resize(step + 1);
  Memory& counters = section_counters_[step];
  if (!counters) {
    KS_ASSIGN_OR_RETURN(counters, device_.Allocate(sizeof(SectionCounters)));
  }
  KS_RETURN_IF_ERROR(stream_->FillBytes(counters.get(), 0, sizeof(SectionCounters)));
  return static_cast<SectionCounters*>(counters.get());
}

// A job finds the stream idle, so the first pass round the ring needs no wait. A chunk's event is
// recorded only when another is wanted, so a small upload needs none.
Result<const StreamWorker::Chunk*> StreamWorker::NextFreeChunk() {
  const size_t turn = chunks_used_++;
  if (turn > 0) KS_RETURN_IF_ERROR(stream_->Record(*ring_[(turn - 1) % ring_.size()].copied));
  const Chunk& chunk = ring_[turn % ring_.size()];
  if (turn >= ring_.size()) KS_RETURN_IF_ERROR(chunk.copied->Wait());
  return &chunk;
}

Status StreamWorker::Upload(std::byte* device, int64_t bytes, const Fill& fill) {
  for (int64_t done = 0; done < bytes; done += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, bytes - done);
    KS_ASSIGN_OR_RETURN(const Chunk* const chunk, NextFreeChunk());
    KS_RETURN_IF_ERROR(fill(done, std::span(chunk->data(), size)));
    KS_RETURN_IF_ERROR(stream_->CopyToDevice(device + done, chunk->data(), size));
  }
  return {};
}

Status StreamWorker::Upload(std::byte* device, std::span<const BytePiece> pieces) {
  int64_t bytes = 0;
  for (const BytePiece piece : pieces) bytes += std::ssize(piece);
  PieceReader reader(pieces);
  return Upload(device, bytes, [&](int64_t /*done*/, std::span<std::byte> chunk) {
    reader.CopyTo(chunk);
    return Status();
  });
}

// The stream's order keeps these copies behind any upload from the same chunks.
Status StreamWorker::Download(const std::byte* device, int64_t bytes, const Take& take) {
  const auto chunk_at = [&](int64_t done) -> const Chunk& {
    return ring_[static_cast<size_t>(done / kChunkBytes) % ring_.size()];
  };
  const auto size_at = [&](int64_t done) { return std::min(kChunkBytes, bytes - done); };
  const auto fetch = [&](int64_t done) -> Status {
    if (done >= bytes) return {};
    KS_RETURN_IF_ERROR(stream_->CopyToHost(chunk_at(done).data(), device + done, size_at(done)));
    return stream_->Record(*chunk_at(done).copied);
  };
  KS_RETURN_IF_ERROR(fetch(0));
  for (int64_t done = 0; done < bytes; done += kChunkBytes) {
    KS_RETURN_IF_ERROR(fetch(done + kChunkBytes));
    KS_RETURN_IF_ERROR(chunk_at(done).copied->Wait());
    KS_RETURN_IF_ERROR(take(done, std::span(chunk_at(done).data(), size_at(done))));
  }
  return {};
}

Status StreamWorker::Gather(const SmallCopy& copy) {
  if (copy.bytes > kSmallDeviceBytes) {
    return copy.from == nullptr ? stream_->FillBytes(copy.to, 0, copy.bytes)
                                : stream_->CopyOnDevice(copy.to, copy.from, copy.bytes);
  }
  if (copy.bytes > 0) gathered_.push_back(copy);
  return {};
}

Status StreamWorker::GatherUpload(std::byte* device, const HostBytes& bytes) {
  constexpr int64_t kWidestLoad = 16;
  const int64_t size = bytes.size();
  if (size > std::min(kSmallHostBytes, kChunkBytes - small_upload_bytes_)) {
    return Upload(device, bytes.pieces);
  }
  std::byte* const pinned = static_cast<std::byte*>(small_uploads_.get()) + small_upload_bytes_;
  small_upload_bytes_ += RoundUp(size, kWidestLoad);
  PieceReader(bytes.pieces).CopyTo(std::span(pinned, size));
  return Gather({device, pinned, size});
}

Status StreamWorker::GatherDownload(const SmallCopy& copy) {
  if (copy.bytes <= kSmallHostBytes) return Gather(copy);
  return stream_->CopyToHost(copy.to, copy.from, copy.bytes);
}

Status StreamWorker::Flush() {
  if (gathered_.empty()) return {};
  Status status = stream_->CopySmall(gathered_);
  gathered_.clear();
  return status;
}

}  // namespace kernelserve::engine
