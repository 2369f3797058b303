// fused_linear for up to 64 rows of x, whose time is that of reading the weights once.
//
// A model's decode step is a chain of such launches, and memory must not fall idle between them.
// So blocks are small, two to a multiprocessor, and each takes one tile of the output's columns. As
// the last ones end, the next kernel's blocks take their places and fill their rings with weights.
// Only the loads of x wait for the result.
//
//   weight producer  one thread   loads weights and the norm's weight by TMA; while the ring stands
//                                 full, fetches the next ones into L2
//   x producer       one thread   waits for the kernel before, then loads x by TMA
//   consumers        eight warps  each multiply 16 rows of weights by x, for one k-block of each
//                                 stage; then add up their parts and apply the epilogue
//
// The weights are the MMA's left operand, so that a group of 8 rows of x is its smallest size. The
// norm is applied in two parts: its weight to x on the way into the MMA, and its scale to the
// result.
#pragma once

#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/fused_linear/op.h"

namespace kernelserve::fused_linear::few_rows {

inline constexpr int kWarpBits = 3;
inline constexpr int kWarps = 1 << kWarpBits;
inline constexpr int kConsumers = kWarps * sm90::kWarpSize;
inline constexpr int kThreads = kConsumers + 2 * sm90::kWarpSize;
inline constexpr int kBlockK = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kMaxRows = 64;
inline constexpr int kMaxStages = 6;
inline constexpr int kWeightBytes = kWarps * kWarpRows * sm90::kRowBytes;  // Of one stage.

// See WarpProducts. A tile then needs at least two row-warps.
constexpr bool PairsWarps(int groups) { return groups == 4; }

// The warps form a grid of row_warps by k_warps. A stage holds k_warps k-blocks of the tile's
// weights, then of x, then of the norm's weight.
struct Tiling {
  int row_bits;    // log2 of row_warps.
  int split_bits;  // log2 of the blocks of a cluster, which split K.
  int steps;       // The stages that pass through one block.
  int stages;
  int norm_at;
  int stage_bytes;
  int barriers_at;
  int stage_cycles;  // The time in which memory gives each block that runs one stage.

  KS_HOST_DEVICE int row_warps() const { return 1 << row_bits; }
  KS_HOST_DEVICE int k_warps() const { return kWarps >> row_bits; }
  KS_HOST_DEVICE int splits() const { return 1 << split_bits; }
};

struct Barriers {
  sm90::Barrier full[kMaxStages];
  sm90::Barrier empty[kMaxStages];
};

// What each warp leaves where the ring was: its accumulators, and the squares of its x.
template <int kGroups>
struct Partials {
  float4 products[kGroups][kConsumers];
  float squares[kWarps][8 * kGroups];  // By k-warp.
};

struct Args {
  CUtensorMap weight;  // [k-block, gate or up, row, 64]
  CUtensorMap x;       // [k-block, row, 64]
  Params p;
  Tiling tiling;
  const void* bias;
  const void* norm_weight;
  const void* residual;
  void* out;
  float inverse_k;
  bool constant_weights;
};

// What every role knows of its block, with its own place in the ring.
struct Block {
  const Args& args;
  const Tiling& tiling = args.tiling;
  std::byte* shared = &sm90::DynamicShared<std::byte>();
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + tiling.barriers_at);
  int rank = static_cast<int>(sm90::ClusterRank());
  int warp_columns = args.p.gated() ? kWarpRows / 2 : kWarpRows;
  int column = static_cast<int>(sm90::ClusterIndex() << tiling.row_bits) * warp_columns;
  int k_blocks = static_cast<int>(args.p.k) / kBlockK;
  int stage = 0;
  uint32_t parity = 0;

  __device__ int KBlock(int step) const { return (rank * tiling.steps + step) * tiling.k_warps(); }
  __device__ uint32_t Stage() const {
    return sm90::SharedAddress(shared) + stage * tiling.stage_bytes;
  }
  __device__ void Advance() {
    if (++stage == tiling.stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// ---- The producers ----

// Fetches a few stages after the ring's into L2, until x arrives. It keeps to memory's rate, since
// a longer queue would delay the kernels that this one waits for. More would push the first ones
// out.
__device__ inline void PrefetchWhileWaiting(const Block& block) {
  constexpr int kMostStages = 4;
  const Tiling& tiling = block.tiling;
  int64_t due = clock64() + tiling.stage_cycles * (tiling.stages - 1);
  for (int step = tiling.stages; step < min(tiling.steps, tiling.stages + kMostStages); ++step) {
    do {
      if (block.barriers.full[0].HasEnded(0)) return;
      __nanosleep(40);
    } while (clock64() < due);
    sm90::TmaPrefetch(block.args.weight, {0, block.column, 0, block.KBlock(step)});
    due += tiling.stage_cycles;
  }
}

__device__ inline void LoadWeights(Block block) {
  const Args& args = block.args;
  const Tiling& tiling = block.tiling;
  // Early enough that the next kernel's blocks are ready when a place is free.
  const int trigger = tiling.steps - (tiling.steps > 16 ? 5 : 3);
  if (!args.constant_weights) sm90::PdlWait();
  for (int step = 0; step < tiling.steps; ++step, block.Advance()) {
    if (step >= trigger) sm90::PdlLaunchDependents();
    if (step == tiling.stages && args.constant_weights) PrefetchWhileWaiting(block);
    const int k_block = block.KBlock(step);
    const int norm_blocks = args.p.has_norm ? min(block.k_blocks - k_block, tiling.k_warps()) : 0;
    const int norm_bytes = max(norm_blocks, 0) * sm90::kRowBytes;
    sm90::Barrier& full = block.barriers.full[block.stage];
    block.barriers.empty[block.stage].Wait(block.parity ^ 1);
    full.ArriveExpecting(kWeightBytes + norm_bytes);
    sm90::TmaLoad(block.Stage(), args.weight, {0, block.column, 0, k_block}, full,
                  sm90::L2Hint::kEvictFirst);
    if (norm_bytes == 0) continue;
    sm90::BulkLoad(block.Stage() + tiling.norm_at,
                   static_cast<const std::byte*>(args.norm_weight) + k_block * sm90::kRowBytes,
                   norm_bytes, full);
  }
}

__device__ inline void LoadX(Block block) {
  const Tiling& tiling = block.tiling;
  sm90::PrefetchMap(block.args.x);
  sm90::PdlWait();
  for (int step = 0; step < tiling.steps; ++step, block.Advance()) {
    sm90::Barrier& full = block.barriers.full[block.stage];
    block.barriers.empty[block.stage].Wait(block.parity ^ 1);
    full.ArriveExpecting(tiling.norm_at - kWeightBytes);
    sm90::TmaLoad(block.Stage() + kWeightBytes, block.args.x, {0, 0, block.KBlock(step)}, full);
  }
}

// ---- The consumers ----

__device__ inline void SyncConsumers() { sm90::NamedSync(1, kConsumers); }

// One warp's products with kGroups groups of 8 rows of x. A fragment is 16 rows of weights; with a
// gate, its first 8 are the gate's and the others are the same columns' up rows.
//
// From four groups on, reading x from shared memory takes longer than the weights take to arrive.
// So, as registers allow, two neighbouring warps each take both their fragments for half of K.
template <typename T, int kGroups>
class WarpProducts {
 public:
  __device__ explicit WarpProducts(const Block& block)
      : row_warp_(sm90::WarpIndex() & (block.tiling.row_warps() - 1)),
        k_warp_(sm90::WarpIndex() >> block.tiling.row_bits) {
    const int lane = sm90::LaneIndex();
    const int second_half = block.args.p.gated() ? 8 * block.tiling.row_warps() : 8;
    const int first_chunk = row_warp_ % kFragments * 4;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int row = (row_warp_ ^ i) * block.warp_columns + lane / 8 % 2 * second_half + lane % 8;
      weight_[i] = sm90::SwizzledOffset((k_warp_ * kWarpRows << block.tiling.row_bits) + row,
                                        first_chunk + lane / 16);
    }
    // Rows of x past the last read whatever follows it, and their results are dropped.
    x_ = kWeightBytes +
         sm90::SwizzledOffset(k_warp_ * static_cast<int>(block.args.p.rows) + lane % 8,
                              first_chunk + lane / 8);
    norm_ = block.tiling.norm_at + k_warp_ * sm90::kRowBytes + (first_chunk + lane / 8) * 16;
    // The warps that see the same x share out the work of summing its squares.
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool own =
          ((group * kFragments ^ row_warp_) & (block.tiling.row_warps() - kFragments)) == 0;
      squared_groups_ |= own && block.args.p.has_norm ? 1U << group : 0;
    }
  }

  template <bool kNorm>
  __device__ void MultiplyStages(Block& block) {
    const int own_steps =
        (block.k_blocks - block.KBlock(0) - k_warp_ + block.tiling.k_warps() - 1) >>
        (kWarpBits - block.tiling.row_bits);
#pragma unroll 1
    for (int step = 0; step < block.tiling.steps; ++step, block.Advance()) {
      block.barriers.full[block.stage].Wait(block.parity);
      if (step < own_steps) Multiply<kNorm>(block.Stage());
      __syncwarp();
      if (sm90::LaneIndex() == 0) block.barriers.empty[block.stage].Arrive();
    }
  }

  __device__ void Publish(Partials<kGroups>& partials) {
    const bool odd = row_warp_ % kFragments != 0;
    const int quad = sm90::LaneIndex() / 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (Squares(group)) squares_[group] = gpu::LaneSum<4>(squares_[group]);
      if (kFragments == 1) continue;
      partials.products[group][threadIdx.x ^ sm90::kWarpSize] = Sums(kGroups + group);
      if (Squares(group) && odd) partials.squares[k_warp_][8 * group + quad] = squares_[group];
    }
    if (kFragments > 1) SyncConsumers();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float4& products = partials.products[group][threadIdx.x];
      float& squares = partials.squares[k_warp_][8 * group + quad];
      const float4 own = Sums(group);
      const float4 more = kFragments > 1 ? products : (kGroups == 1 ? Sums(1) : float4{});
      products = {own.x + more.x, own.y + more.y, own.z + more.z, own.w + more.w};
      if (Squares(group) && !odd && sm90::LaneIndex() % 4 == 0)
        squares = squares_[group] + (kFragments > 1 ? squares : 0);
    }
  }

 private:
  static constexpr int kFragments = PairsWarps(kGroups) ? 2 : 1;
  static constexpr int kGroupBytes = 8 * sm90::kRowBytes;
  static constexpr int kGroupsAtOnce = std::min(kGroups, 2);  // As registers allow.

  __device__ bool Squares(int group) const { return (squared_groups_ >> group & 1) != 0; }

  __device__ float4 Sums(int set) const {
    return {accum_[set][0], accum_[set][1], accum_[set][2], accum_[set][3]};
  }

  // The chunks of a swizzled row are reached by flipping bits of the address.
  template <bool kNorm>
  __device__ void Multiply(uint32_t stage) {
#pragma unroll
    for (int half = 0; half < 2 / kFragments; ++half) {
      uint32_t weights[kFragments][2][4];
      uint32_t norm[4];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        sm90::LoadMatrices(weights[i / 2][i % 2],
                           stage + (weight_[i / 2] ^ (64 * half + i % 2 * 32)));
      if constexpr (kNorm) sm90::LoadMatrices(norm, stage + norm_ + 64 * half);
#pragma unroll
      for (int first = 0; first < kGroups; first += kGroupsAtOnce) {
        uint32_t x[kGroupsAtOnce][4];
#pragma unroll
        for (int i = 0; i < kGroupsAtOnce; ++i)
          sm90::LoadMatrices(x[i], stage + (x_ ^ 64 * half) + (first + i) * kGroupBytes);
#pragma unroll
        for (int i = 0; kNorm && i < kGroupsAtOnce; ++i) Normalize(x[i], norm, first + i);
#pragma unroll
        for (int i = 0; i < 2 * kFragments * kGroupsAtOnce; ++i) {
          const int group = i % kGroupsAtOnce;
          const int fragment = i / kGroupsAtOnce % kFragments;
          const int k = i / kGroupsAtOnce / kFragments;
          sm80::WarpMma<T>(accum_[kGroups == 1 ? k : fragment * kGroups + first + group],
                           weights[fragment][k], x[group][2 * k], x[group][2 * k + 1]);
        }
      }
    }
  }

  __device__ void Normalize(uint32_t (&x)[4], const uint32_t (&norm)[4], int group) {
    if (kGroups == 1 || Squares(group)) {
      float sums[2] = {squares_[group], 0};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = gpu::Unpack2<T>(x[i]);
        sums[i % 2] = fmaf(two.x, two.x, fmaf(two.y, two.y, sums[i % 2]));
      }
      squares_[group] = sums[0] + sums[1];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x[i]) : "r"(norm[i]));
  }

  int row_warp_;
  int k_warp_;
  uint32_t weight_[kFragments];  // This lane's offsets in a stage, for ldmatrix.
  uint32_t x_;
  uint32_t norm_;
  uint32_t squared_groups_ = 0;
  // An MMA waits for the one before it on the same accumulators, so a lone group has two sets.
  float accum_[std::max(kFragments * kGroups, 2)][4] = {};
  float squares_[kGroups] = {};
};

// The cluster's warps share out its accumulator fragments: each finishes those of one row-warp, for
// every so many groups. A lane has two rows of x, and two columns or one column's gate and up. It
// is made before the main loop, so that its loads have arrived when that ends.
template <typename T, int kGroups>
class Epilogue {
 public:
  __device__ explicit Epilogue(const Block& block) : block_(block), p_(block.args.p) {
    const int warp = (sm90::WarpIndex() << block.tiling.split_bits) + block.rank;
    const int row_warp = warp & (block.tiling.row_warps() - 1);
    const int column = block.column + row_warp * block.warp_columns + sm90::LaneIndex() / 4;
    const auto n = static_cast<int>(p_.n);
    slot_ = row_warp * sm90::kWarpSize + sm90::LaneIndex();
    row_ = (warp >> block.tiling.row_bits) * 8 + sm90::LaneIndex() % 4 * 2;
    rows_ = column < n ? static_cast<int>(p_.rows) : 0;
    second_column_ = !p_.gated() && column + 8 < n;
    index_ = row_ * n + column;
    if (p_.has_bias && row_ < rows_) {
      const T* bias = static_cast<const T*>(block.args.bias) + column;
      biases_[0] = bias[0];
      if (p_.gated() || second_column_) biases_[1] = bias[p_.gated() ? n : 8];
    }
    LoadResiduals();
  }

  __device__ void Run(const Partials<kGroups>& partials) {
    const int part_bits = kWarpBits - block_.tiling.row_bits + block_.tiling.split_bits;
#pragma unroll 1
    while (row_ < rows_) {
      float values[4] = {};
      float squares[2] = {};
      AddParts(partials, 1 << part_bits, values, squares);
      Finish(values, squares);
      const int at = index_;
      const int rows_left = rows_ - row_;
      row_ += 8 << part_bits;
      index_ += static_cast<int>(p_.n) * 8 << part_bits;
      LoadResiduals();
      if (p_.out_dtype == DType::kF32) {
        Store<float>(values, at, rows_left);
      } else {
        Store<T>(values, at, rows_left);
      }
    }
  }

 private:
  // Always in the same order, so that results repeat. A few at a time, whose loads overlap.
  __device__ void AddParts(const Partials<kGroups>& partials, int parts, float (&values)[4],
                           float (&squares)[2]) const {
    constexpr int kAtOnce = 4;
    const Tiling& tiling = block_.tiling;
    const uint32_t products_at = sm90::SharedAddress(&partials.products[row_ >> 3][slot_]);
    const uint32_t squares_at = sm90::SharedAddress(&partials.squares[0][row_]);
#pragma unroll 1
    for (int first = 0; first < parts; first += kAtOnce) {
      float products[kAtOnce][4] = {};
      float of_rows[kAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int rank = (first + i) & (tiling.splits() - 1);
        const int k_warp = (first + i) >> tiling.split_bits;
        const uint32_t skipped = k_warp * sm90::kWarpSize * sizeof(float4) << tiling.row_bits;
        if (i >= parts) break;
        sm90::LoadInCluster(products[i], sm90::InBlock(products_at + skipped, rank));
        if (!p_.has_norm) continue;
        sm90::LoadInCluster(of_rows[i],
                            sm90::InBlock(squares_at + k_warp * sizeof(partials.squares[0]), rank));
      }
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) values[i % 4] += products[i / 4][i % 4];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) squares[i % 2] += of_rows[i / 2][i % 2];
    }
  }

  // Calls body(i, offset) on each of the lane's four values that is part of the output.
  template <typename Body>
  __device__ void ForEachOutput(int rows_left, Body body) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i % 2 < rows_left && (i < 2 || second_column_))
        body(i, i % 2 * static_cast<int>(p_.n) + i / 2 * 8);
    }
  }

  __device__ void LoadResiduals() {
    if (!p_.has_residual) return;
    const T* residual = static_cast<const T*>(block_.args.residual) + index_;
    ForEachOutput(rows_ - row_, [&](int i, int offset) { residuals_[i] = residual[offset]; });
  }

  __device__ void Finish(float (&values)[4], const float (&squares)[2]) const {
    if (p_.has_norm) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] *= rsqrtf(squares[i % 2] * block_.args.inverse_k + p_.eps);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += gpu::ToFloat(biases_[i / 2]);
    const auto gate = [&](auto activation) {
      values[0] = activation(values[0]) * values[2];
      values[1] = activation(values[1]) * values[3];
    };
    if (p_.gate == Gate::kSilu) {
      gate([](float x) { return sm90::FastSilu(x); });
    } else if (p_.gate == Gate::kGelu) {
      gate([](float x) { return sm90::FastGelu(x); });
    } else if (p_.gate == Gate::kGeluTanh) {
      gate([](float x) { return sm90::FastGeluTanh(x); });
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += gpu::ToFloat(residuals_[i]);
  }

  template <typename Out>
  __device__ void Store(const float (&values)[4], int at, int rows_left) const {
    Out* out = static_cast<Out*>(block_.args.out) + at;
    ForEachOutput(rows_left,
                  [&](int i, int offset) { out[offset] = gpu::FromFloat<Out>(values[i]); });
  }

  const Block& block_;
  const Params& p_;
  int slot_;  // Among the fragments of one group and k-warp.
  int row_;
  int rows_;
  int index_;  // In the output.
  bool second_column_;
  T biases_[2] = {};
  T residuals_[4] = {};
};

template <typename T, int kGroups>
__device__ void Consume(Block block) {
  auto& partials = *reinterpret_cast<Partials<kGroups>*>(block.shared);
  WarpProducts<T, kGroups> products(block);
  sm90::PdlWait();
  Epilogue<T, kGroups> epilogue(block);
  // The product of x and the norm's weight could pass f16's range.
  constexpr bool kCanNormalize = std::is_same_v<T, gpu::BFloat16>;
  if (kCanNormalize && block.args.p.has_norm) {
    products.template MultiplyStages<kCanNormalize>(block);
  } else {
    products.template MultiplyStages<false>(block);
  }
  SyncConsumers();  // No warp still reads the ring.
  products.Publish(partials);
  const bool split = block.tiling.split_bits > 0;
  split ? sm90::ClusterSyncShared() : SyncConsumers();
  epilogue.Run(partials);
  __syncwarp();
  if (split) sm90::ClusterSyncRelaxed();  // A block's shared memory goes when it ends.
}

// The limit on registers leaves room for a small kernel beside two blocks, where it can.
template <typename T, int kGroups>
__global__ void __maxnreg__(kGroups == 1 ? 64 : (kGroups == 2 ? 80 : 96))
    FewRowsKernel(const __grid_constant__ Args args) {
  const Block block = {args};
  const int warp = sm90::WarpIndex();
  if (threadIdx.x < kMaxStages) {
    block.barriers.full[threadIdx.x].Init(2);
    block.barriers.empty[threadIdx.x].Init(kWarps);
    sm90::FenceBarrierInit();
  }
  if (threadIdx.x == kConsumers) sm90::PrefetchMap(args.weight);
  __syncthreads();
  if (warp < kWarps) {
    Consume<T, kGroups>(block);
  } else if (sm90::LaneIndex() == 0) {
    warp == kWarps ? LoadWeights(block) : LoadX(block);
  }
}

}  // namespace kernelserve::fused_linear::few_rows
