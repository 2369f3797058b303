// Asynchronous copies between global and shared memory, issued by one thread. Coordinates are in
// elements, in the order of the map's axes.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tensor_map.h"

namespace kernelserve::sm90 {

// How long L2 should keep what a copy touches. The values are `createpolicy` results.
enum class L2Hint : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12f0000000000000,
};

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Expands ISSUE(dimensions, coordinate list) for the rank of `at`; operands 0 to 4 are its items.
#define KS_TMA_BY_RANK(ISSUE)                             \
  static_assert(kRank >= 2 && kRank <= 5);                \
  if constexpr (kRank == 2) ISSUE("2d", "{%0,%1}");       \
  if constexpr (kRank == 3) ISSUE("3d", "{%0,%1,%2}");    \
  if constexpr (kRank == 4) ISSUE("4d", "{%0,%1,%2,%3}"); \
  if constexpr (kRank == 5) ISSUE("5d", "{%0,%1,%2,%3,%4}")
#define KS_TMA_COORDINATES \
  "r"(at[0]), "r"(at[1]), "r"(at[2 % kRank]), "r"(at[3 % kRank]), "r"(at[4 % kRank])

// TmaLoad(tile, map, {column, row}, barrier). The whole box counts toward the barrier's bytes,
// even where it lies outside the tensor.
template <int kRank>
__device__ inline void TmaLoad(uint32_t shared, const CUtensorMap& map, const int (&at)[kRank],
                               Barrier& done, L2Hint hint = L2Hint::kNormal) {
#define KS_ISSUE(DIMS, AT)                                                                   \
  asm volatile("cp.async.bulk.tensor." DIMS                                                  \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                        \
               ".L2::cache_hint [%5], [%6, " AT "], [%7], %8;" ::KS_TMA_COORDINATES,         \
               "r"(shared), "l"(&map), "r"(done.address()), "l"(static_cast<uint64_t>(hint)) \
               : "memory")
  KS_TMA_BY_RANK(KS_ISSUE);
#undef KS_ISSUE
}

// The same, to the same tile and barrier in each block of the cluster whose bit is in `blocks`.
template <int kRank>
__device__ inline void TmaLoadMulticast(uint32_t shared, const CUtensorMap& map,
                                        const int (&at)[kRank], Barrier& done, uint16_t blocks,
                                        L2Hint hint = L2Hint::kNormal) {
#define KS_ISSUE(DIMS, AT)                                                                         \
  asm volatile(                                                                                    \
      "cp.async.bulk.tensor." DIMS                                                                 \
      ".shared::cluster.global.mbarrier::complete_tx::bytes"                                       \
      ".multicast::cluster.L2::cache_hint [%5], [%6, " AT "], [%7], %8, %9;" ::KS_TMA_COORDINATES, \
      "r"(shared), "l"(&map), "r"(done.address()), "h"(blocks), "l"(static_cast<uint64_t>(hint))   \
      : "memory")
  KS_TMA_BY_RANK(KS_ISSUE);
#undef KS_ISSUE
}

// Brings a box into L2 only.
template <int kRank>
__device__ inline void TmaPrefetch(const CUtensorMap& map, const int (&at)[kRank]) {
#define KS_ISSUE(DIMS, AT)                                                 \
  asm volatile("cp.async.bulk.prefetch.tensor." DIMS ".L2.global [%5, " AT \
               "];" ::KS_TMA_COORDINATES,                                  \
               "l"(&map)                                                   \
               : "memory")
  KS_TMA_BY_RANK(KS_ISSUE);
#undef KS_ISSUE
}

// The tile may be reused after CommitStores and WaitStoresRead, in the issuing thread.
template <int kRank>
__device__ inline void TmaStore(const CUtensorMap& map, const int (&at)[kRank], uint32_t shared,
                                L2Hint hint = L2Hint::kNormal) {
#define KS_ISSUE(DIMS, AT)                                              \
  asm volatile("cp.async.bulk.tensor." DIMS                             \
               ".global.shared::cta.bulk_group.L2::cache_hint"          \
               " [%6, " AT "], [%5], %7;" ::KS_TMA_COORDINATES,         \
               "r"(shared), "l"(&map), "l"(static_cast<uint64_t>(hint)) \
               : "memory")
  KS_TMA_BY_RANK(KS_ISSUE);
#undef KS_ISSUE
}

#undef KS_TMA_COORDINATES
#undef KS_TMA_BY_RANK

// A run of bytes, with no map. Addresses and size are multiples of 16.
__device__ inline void BulkLoad(uint32_t shared, const void* global, uint32_t bytes, Barrier& done,
                                L2Hint hint = L2Hint::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(done.address()), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

// Brings a run of bytes into L2 only.
__device__ inline void BulkPrefetch(const void* global, uint32_t bytes,
                                    L2Hint hint = L2Hint::kNormal) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
               "r"(bytes), "l"(static_cast<uint64_t>(hint))
               : "memory");
}

__device__ inline void PrefetchLine(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ inline void CommitStores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest kPending groups have left shared memory.
template <int kPending = 0>
__device__ inline void WaitStoresRead() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all but the latest kPending groups have reached global memory.
template <int kPending = 0>
__device__ inline void WaitStoresDone() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// An asynchronous atomic sum from shared into global memory, issued by one thread.
// Addresses and size are multiples of 16. It is committed and awaited as a TmaStore is.
__device__ inline void BulkAdd(float* global, uint32_t shared, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared), "r"(bytes)
      : "memory");
}

}  // namespace kernelserve::sm90
