#include "server/engine/lane.h"

#include <algorithm>
#include <cstring>

namespace kernelserve::engine {
namespace {

// Large enough for full PCIe speed, and small enough to stay in the host's cache.
constexpr int64_t kChunkBytes = int64_t{1} << 20;

// Reads a list of pieces as one run of bytes.
class PieceReader {
 public:
  explicit PieceReader(std::span<const BytePiece> pieces) : pieces_(pieces) { SkipEmpty(); }

  bool done() const { return current_.empty(); }

  // Returns how many bytes it copied.
  int64_t CopyTo(std::byte* out, int64_t capacity) {
    int64_t copied = 0;
    while (!done() && copied < capacity) {
      const int64_t bytes = std::min(std::ssize(current_), capacity - copied);
      std::memcpy(out + copied, current_.data(), bytes);
      copied += bytes;
      current_ = current_.subspan(bytes);
      SkipEmpty();
    }
    return copied;
  }

 private:
  void SkipEmpty() {
    for (; current_.empty() && !pieces_.empty(); pieces_ = pieces_.subspan(1)) {
      current_ = pieces_.front();
    }
  }

  std::span<const BytePiece> pieces_;
  BytePiece current_;
};

}  // namespace

Result<std::unique_ptr<Lane>> Lane::Create(Device& device, int max_steps) {
  std::unique_ptr<Lane> lane(new Lane(device));
  KS_ASSIGN_OR_RETURN(lane->stream_, device.CreateStream());
  KS_ASSIGN_OR_RETURN(lane->error_words_,
                      device.AllocatePinned(max_steps * int64_t{sizeof(ErrorWord)}));
  for (Chunk& chunk : lane->ring_) {
    KS_ASSIGN_OR_RETURN(chunk.memory, device.AllocatePinned(kChunkBytes));
    KS_ASSIGN_OR_RETURN(chunk.copied, device.CreateEvent());
  }
  return lane;
}

Result<Event*> Lane::Mark() {
  if (marks_used_ == marks_.size()) {
    KS_ASSIGN_OR_RETURN(std::unique_ptr<Event> event, device_.CreateEvent());
    marks_.push_back(std::move(event));
  }
  Event* event = marks_[marks_used_++].get();
  KS_RETURN_IF_ERROR(stream_->Record(*event));
  return event;
}

Status Lane::Drain() {
  KS_ASSIGN_OR_RETURN(Event* const end, Mark());
  return end->Wait();
}

std::span<ErrorWord> Lane::ClearErrorWords(size_t steps) {
  const std::span words(static_cast<ErrorWord*>(error_words_.get()), steps);
  std::ranges::uninitialized_fill(words, ErrorWord());
  return words;
}

Status Lane::Upload(std::byte* device, std::span<const BytePiece> pieces) {
  PieceReader reader(pieces);
  for (size_t turn = 0; !reader.done(); ++turn) {
    // A job uploads once and leaves the lane drained, so the first lap needs no wait, and the
    // last chunk no event.
    const Chunk& chunk = ring_[turn % ring_.size()];
    if (turn >= ring_.size()) KS_RETURN_IF_ERROR(chunk.copied->Wait());
    const int64_t bytes = reader.CopyTo(static_cast<std::byte*>(chunk.memory.get()), kChunkBytes);
    KS_RETURN_IF_ERROR(stream_->CopyToDevice(device, chunk.memory.get(), bytes));
    if (!reader.done()) KS_RETURN_IF_ERROR(stream_->Record(*chunk.copied));
    device += bytes;
  }
  return {};
}

}  // namespace kernelserve::engine
