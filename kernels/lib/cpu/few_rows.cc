#include "kernels/lib/cpu/few_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/core/wide.h"

namespace kernelserve {
namespace {

constexpr int kBlockRows = 4;
#ifdef KS_HAS_WIDE
constexpr int64_t kMostRows = 32;
#else
constexpr int64_t kMostRows = kBlockRows;  // OpenBLAS has wider vectors than this build.
#endif
// With less, adding up the lanes of each sum takes most of the time.
constexpr int64_t kLeastDepthPerRow = 32;

template <typename T, int kLanes>
using Vector [[gnu::vector_size(kLanes * sizeof(T))]] = T;

// Computes blocks of kRows by kColumns dot products, whose sums stay in vectors of kLanes floats.
template <int kLanes, int kRows, int kColumns>
class Block {
 public:
  // Past the last row or column, a block repeats that one.
  Block(const Bf16Product& p, int64_t row, int64_t column) : p_(p), row_(row), column_(column) {
    for (int i = 0; i < kRows; ++i) a_[i] = p.a.data + std::min(row + i, p.m - 1) * p.a.stride;
    for (int j = 0; j < kColumns; ++j) {
      b_[j] = p.b.data + std::min(column + j, p.n - 1) * p.b.stride;
    }
  }

  void Run() {
    // The hardware does not foresee the jump to the next columns.
    const int64_t next = std::clamp<int64_t>(p_.n - column_ - kColumns, 0, kColumns) * p_.b.stride;
    int64_t l = 0;
    for (; l + kStep <= p_.k; l += kStep) {
      for (const uint16_t* column : b_) __builtin_prefetch(column + next + l, 0, 2);
      Add(l, kStep);
    }
    if (l < p_.k) Add(l, p_.k - l);
    Store();
  }

 private:
  using Floats = Vector<float, kLanes>;
  using Words = Vector<uint32_t, kLanes>;
  static constexpr int64_t kStep = int64_t{2} * kLanes;

  // A bf16 is the upper half of an f32, so a shift and a mask widen two vectors of them.
  struct Pairs {
    Pairs() = default;
    Pairs(const uint16_t* from, int64_t count) {
      Words words = {};
      std::memcpy(&words, from, count * sizeof(uint16_t));
      low = reinterpret_cast<Floats>(words << 16U);
      high = reinterpret_cast<Floats>(words & 0xffff0000U);
    }

    Floats low = {};
    Floats high = {};
  };

  void Add(int64_t l, int64_t count) {
    std::array<Pairs, kColumns> b;
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) b[j] = Pairs(b_[j] + l, count);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Pairs a(a_[i] + l, count);
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        Floats& sum = sums_[i * kColumns + j].lanes;
        sum += a.low * b[j].low;
        sum += a.high * b[j].high;
      }
    }
  }

  void Store() const {
#pragma GCC unroll 32
    for (int at = 0; at < kRows * kColumns; ++at) {
      const int64_t i = row_ + at / kColumns;
      const int64_t j = column_ + at % kColumns;
      if (i >= p_.m || j >= p_.n) continue;
      const Floats lanes = sums_[at].lanes;
      float& out = p_.out[i * p_.out_stride + j];
      float sum = p_.accumulate ? out : 0;
#pragma omp simd reduction(+ : sum)
      for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
      out = sum;
    }
  }

  // As a template argument, Floats would lose its vector size.
  struct Sum {
    Floats lanes = {};
  };

  const Bf16Product& p_;
  int64_t row_;
  int64_t column_;
  std::array<const uint16_t*, kRows> a_ = {};
  std::array<const uint16_t*, kColumns> b_ = {};
  std::array<Sum, size_t{kRows} * kColumns> sums_ = {};
};

template <int kLanes, int kColumns>
void MultiplyInBlocks(const Bf16Product& p) {
  for (int64_t j = 0; j < p.n; j += kColumns) {
    for (int64_t i = 0; i < p.m; i += kBlockRows) {
      if (i + 1 == p.m) {
        Block<kLanes, 1, kColumns>(p, i, j).Run();
      } else {
        Block<kLanes, kBlockRows, kColumns>(p, i, j).Run();
      }
    }
  }
}

// KS_WIDE would give every CPU the same block, and a block must fit in the registers.
#ifdef KS_HAS_WIDE
[[gnu::target("arch=x86-64-v4"), gnu::flatten]] void MultiplyWithAvx512(const Bf16Product& p) {
  MultiplyInBlocks<16, 4>(p);
}
[[gnu::target("arch=x86-64-v3"), gnu::flatten]] void MultiplyWithAvx2(const Bf16Product& p) {
  MultiplyInBlocks<8, 2>(p);
}
#endif

}  // namespace

bool HasFewRows(const Bf16Product& product) {
  return product.m <= kMostRows && product.k >= kLeastDepthPerRow * product.m &&
         !product.a.transposed && product.b.transposed;
}

[[gnu::flatten]] void MultiplyFewRows(const Bf16Product& product) {
#ifdef KS_HAS_WIDE
  if (__builtin_cpu_supports("x86-64-v4")) return MultiplyWithAvx512(product);
  if (__builtin_cpu_supports("x86-64-v3")) return MultiplyWithAvx2(product);
#endif
  MultiplyInBlocks<4, 2>(product);
}

}  // namespace kernelserve
