// How a job is shared out among clusters.
//
// A cluster takes one set: the dense lines of one group, or a strip of neighbouring columns. A set
// is a sequence of 16-byte chunks, of which each block takes an equal share, a batch at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "kernels/ops/reduction/statistic.h"

namespace kernelserve::reduction::clustered {

inline constexpr int kChunkBytes = 16;
inline constexpr int kBatch = 4;     // The chunks that a thread works on at once.
inline constexpr int kInFlight = 3;  // The batches that it has asked for and not yet used.
inline constexpr int kMaxThreads = 512;
inline constexpr int kReservedBytes = 1024;  // Of shared memory, by the system for each block.

// A configuration of the kernel.
struct Config {
  int residents;        // Blocks on a multiprocessor: one's loads overlap another's stores.
  int threads;          // A power of two, from 128 to kMaxThreads.
  int max_cluster;      // A power of two, up to 16.
  int strip_bytes = 0;  // A power of two up to 128; 0 for dense lines.

  std::string name() const {
    return StrCat(residents, "x", threads, "_c", max_cluster,
                  strip_bytes == 0 ? "" : StrCat("_w", strip_bytes));
  }
};

struct Split {
  int64_t sets = 0;
  int columns = 1;      // The groups of a set.
  int lines = 0;        // Its dense lines, or the rows of a strip.
  int across = 0;       // The chunks of one of those.
  uint32_t stride = 0;  // The elements from one to the next.
  // For dense lines: 2^(32 + shift) / across, rounded up, which divides any int exactly.
  uint32_t reciprocal = 0;
  int shift = 0;

  int cluster = 1;
  int threads = 0;
  int share = 0;    // A block's chunks: whole warps of them.
  int batches = 0;  // In a share.
  int slots = 0;    // The batches that stay in shared memory. The others are read twice.

  int opening = 0;             // The batches that a block asks for as it starts.
  int sets_ahead = 0;          // A block prefetches its share of the set this much later; or 0.
  bool factors_ahead = false;  // Whether MapWithFactorsAhead suits the job.

  KS_HOST_DEVICE int chunks() const { return lines * across; }
  bool holds_all() const { return slots == batches; }
  int64_t blocks() const { return sets * cluster; }

  // Shared memory has rows of a Partial for each column, and then the slots. The rows are for each
  // warp, for the block, and for the Norms.
  KS_HOST_DEVICE int scratch_bytes() const {
    static_assert(sizeof(Norm) == sizeof(Partial));
    return RoundUp((threads / 32 + 2) * columns * int{sizeof(Partial)}, 128);
  }
  int shared_bytes() const {
    return scratch_bytes() + std::min(share, slots * kBatch * threads) * kChunkBytes;
  }
};

// Fills in the sets of a job.
inline Result<Split> SetsOf(const Job& job, int strip_bytes) {
  // Below these, merging and the ends of lines would cost more than a second read.
  constexpr int kLeastChunks = 1024;
  constexpr int kLeastAlignedLine = 8;
  constexpr int kLeastRaggedLine = 64;
  constexpr int kMaxChunks = 1 << 20;  // So that f32 counts every element.

  if (job.elements() == 0) return Decline("it needs some values");
  const auto [outer, length, inner] = job.view;
  const int64_t per_chunk = kChunkBytes / SizeOf(job.x.dtype);
  Split split = {.sets = job.groups};
  int64_t across = length / per_chunk;
  int64_t lines = job.lines_per_group();
  int64_t stride = lines == 1 ? length : job.groups * length;
  if (inner != 1) {
    if (inner % per_chunk != 0) return Decline("it needs rows of a multiple of 16 bytes");
    across = std::min<int64_t>(strip_bytes / kChunkBytes,
                               std::bit_ceil(static_cast<uint64_t>(inner / per_chunk)));
    lines = length;
    stride = inner;
    split.columns = static_cast<int>(across * per_chunk);
    split.sets = outer * CeilDiv(inner, split.columns);
  } else if (across < (length % per_chunk == 0 ? kLeastAlignedLine : kLeastRaggedLine)) {
    return Decline("it needs longer runs of neighbouring values");
  }
  if (across * lines < kLeastChunks || across * lines > kMaxChunks) {
    return Decline("it needs from 16 KiB to 16 MiB in a row, a channel or a strip of columns");
  }
  if (lines * stride > UINT32_MAX - 2 * per_chunk) {
    return Decline("it needs a channel or a column to lie within 2^32 elements");
  }
  split.lines = static_cast<int>(lines);
  split.across = static_cast<int>(across);
  split.stride = static_cast<uint32_t>(stride);
  if (inner == 1) {
    split.shift = static_cast<int>(std::bit_width(static_cast<uint64_t>(across - 1))) - 1;
    split.reciprocal = static_cast<uint32_t>(CeilDiv(int64_t{1} << (32 + split.shift), across));
  }
  return split;
}

// A quarter of the sets that run at once. From further ahead, the stores in between push the
// prefetched lines out of L2.
inline int SetsAhead(const Split& split, const DeviceInfo& device) {
  // The registers allow two of the largest blocks.
  const int64_t residents = std::min<int64_t>(
      2 * kMaxThreads / split.threads,
      (device.shared_memory_bytes + kReservedBytes) / (split.shared_bytes() + kReservedBytes));
  const int64_t resident_sets = residents * device.processors / split.cluster;
  return split.sets > resident_sets ? static_cast<int>(CeilDiv(resident_sets, 4)) : 0;
}

// Whether a row's weight, and its bias if it has one, divide into the same chunks as x.
inline bool HasFactorsLikeX(const Job& job) {
  const auto like_x = [&](const Array& array) {
    return array.present() && array.dtype == job.x.dtype;
  };
  return like_x(job.weight) && (like_x(job.bias) || !job.bias.present()) &&
         job.view.length * SizeOf(job.x.dtype) % kChunkBytes == 0;
}

// The smallest cluster that holds a set and leaves no multiprocessor idle, as far as `config`
// allows.
inline Result<Split> SplitOf(const Job& job, const Config& config, const DeviceInfo& device) {
  constexpr int kMaxGpcs = 8;

  if ((job.view.inner == 1) != (config.strip_bytes == 0)) {
    return Decline("that configuration is for another axis");
  }
  KS_ASSIGN_OR_RETURN(Split split, SetsOf(job, config.strip_bytes));
  split.threads = config.threads;
  const int batch_chunks = kBatch * split.threads;
  const int64_t block_bytes =
      (device.shared_memory_bytes + kReservedBytes) / config.residents - kReservedBytes;
  const auto room = static_cast<int>((block_bytes - split.scratch_bytes()) / kChunkBytes);

  // A cluster lies within one GPC, and the largest has at least the average size.
  const int max_cluster = std::min(config.max_cluster, CeilDiv(device.processors, kMaxGpcs));
  for (;; split.cluster *= 2) {
    split.share = RoundUp(CeilDiv(split.chunks(), split.cluster), 32);
    const bool idles = split.blocks() < device.processors && split.share > batch_chunks;
    if (2 * split.cluster > max_cluster || (split.share <= room && !idles)) break;
  }
  split.batches = CeilDiv(split.share, batch_chunks);
  split.slots = split.share <= room ? split.batches : room / batch_chunks;
  if (!split.holds_all() && split.slots < kInFlight) return Decline("it needs more shared memory");
  if (split.blocks() > INT32_MAX) return Decline("it needs fewer rows");
  split.opening = std::max(split.slots, kInFlight);
  if (split.columns == 1) split.sets_ahead = SetsAhead(split, device);
  split.factors_ahead = split.holds_all() && HasFactorsLikeX(job);
  return split;
}

}  // namespace kernelserve::reduction::clustered
