#include "kernels/backends/emulator/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/backends/emulator/block.h"
#include "kernelserve/convert.h"

namespace kernelserve::emulator {
namespace {

void ExpectWholeWave(std::span<void* const> lanes, size_t width) {
  if (lanes.size() != width || std::ranges::count(lanes, nullptr) > 0) {
    Fault(StrCat("a matrix instruction needs all ", width, " lanes"));
  }
}

struct ProductOperands {
  float* c;
  const uint32_t* a;
  const uint32_t* b;
  bool bf16;

  // Elements count from the low half of the first register.
  float Element(const uint32_t* registers, int i) const {
    const auto bits = static_cast<uint16_t>(registers[i / 2] >> (i % 2 * 16));
    return bf16 ? BF16ToFloat(bits) : F16ToFloat(bits);
  }
};

const ProductOperands& ProductOf(void* lane) { return *static_cast<ProductOperands*>(lane); }

template <int kColumns>
struct Matrices {
  float a[16][16];
  float b[16][kColumns];
  float product[16][kColumns] = {};

  void Multiply() {
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 16; ++i) {
        for (int j = 0; j < kColumns; ++j) product[i][j] += a[i][k] * b[k][j];
      }
    }
  }
};

void MmaSyncInstruction(std::span<void* const> lanes) {
  ExpectWholeWave(lanes, 32);
  Matrices<8> m;
  for (int lane = 0; lane < 32; ++lane) {
    const ProductOperands& own = ProductOf(lanes[lane]);
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      m.a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = own.Element(own.a, i);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) m.b[pair + i % 2 + i / 2 * 8][group] = own.Element(own.b, i);
  }
  m.Multiply();
  for (int lane = 0; lane < 32; ++lane) {
    float* c = ProductOf(lanes[lane]).c;
    for (int i = 0; i < 4; ++i) c[i] += m.product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

void MfmaInstruction(std::span<void* const> lanes) {
  ExpectWholeWave(lanes, 64);
  Matrices<16> m;
  for (int lane = 0; lane < 64; ++lane) {
    const ProductOperands& own = ProductOf(lanes[lane]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      m.a[lane % 16][lane / 16 * 4 + i] = own.Element(own.a, i);
      m.b[lane / 16 * 4 + i][lane % 16] = own.Element(own.b, i);
    }
  }
  m.Multiply();
  for (int lane = 0; lane < 64; ++lane) {
    float* c = ProductOf(lanes[lane]).c;
    for (int i = 0; i < 4; ++i) c[i] += m.product[lane / 16 * 4 + i][lane % 16];
  }
}

void VoteInstruction(std::span<void* const> lanes) {
  ExpectWholeWave(lanes, place.wave_width);
  const bool any = std::ranges::any_of(lanes, [](void* vote) { return *static_cast<bool*>(vote); });
  for (void* vote : lanes) *static_cast<bool*>(vote) = any;
}

struct LoadOperands {
  uint32_t* out;
  const void* row;
  bool transposed;
};

// Lanes 8m to 8m + 7 give the rows of matrix m. Each four lanes receive one of its rows.
void LoadMatricesInstruction(std::span<void* const> lanes) {
  ExpectWholeWave(lanes, 32);
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t m[8][8];
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const void* from = static_cast<LoadOperands*>(lanes[8 * matrix + row])->row;
      const auto address = reinterpret_cast<uintptr_t>(from);
      if (address % 16 != 0) Fault("ldmatrix has a misaligned row");
      banks |= 1U << (address / 16 % 8);
      std::memcpy(m[row], from, sizeof(m[row]));
    }
    if (banks != 0xff) Fault("ldmatrix has a bank conflict");
    for (int lane = 0; lane < 32; ++lane) {
      const LoadOperands& own = *static_cast<LoadOperands*>(lanes[lane]);
      const int i = lane / 4;
      const int j = lane % 4 * 2;
      own.out[matrix] = own.transposed ? m[j][i] | uint32_t{m[j + 1][i]} << 16
                                       : m[i][j] | uint32_t{m[i][j + 1]} << 16;
    }
  }
}

struct PendingCopies {
  struct Copy {
    void* to;
    const void* from;  // Null for zeros.
    int64_t group;
  };
  std::vector<Copy> copies;
  int64_t groups = 0;
};

constexpr int kCopyBytes = 16;
std::array<PendingCopies, kMaxThreads> pending;

}  // namespace

void MmaSync(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool bf16) {
  ProductOperands operands = {c, a, b, bf16};
  Execute(MmaSyncInstruction, &operands);
}

void LoadMatrices(uint32_t (&out)[4], const void* row, bool transposed) {
  LoadOperands operands = {out, row, transposed};
  Execute(LoadMatricesInstruction, &operands);
}

void Mfma(float (&c)[4], const uint32_t (&a)[2], const uint32_t (&b)[2], bool bf16) {
  ProductOperands operands = {c, a, b, bf16};
  Execute(MfmaInstruction, &operands);
}

bool AnyLane(bool vote) {
  Execute(VoteInstruction, &vote);
  return vote;
}

void CopyAsync(void* to, const void* from, bool present) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % kCopyBytes != 0) {
    Fault("cp.async has a misaligned address");
  }
  std::memset(to, 0xff, kCopyBytes);
  PendingCopies& own = pending[place.thread.x];
  own.copies.push_back({to, present ? from : nullptr, own.groups});
}

void CommitCopies() { ++pending[place.thread.x].groups; }

void WaitForCopies(int groups_left) {
  static constexpr std::array<char, kCopyBytes> kZeros = {};
  PendingCopies& own = pending[place.thread.x];
  auto copy = own.copies.begin();
  for (; copy != own.copies.end() && copy->group < own.groups - groups_left; ++copy) {
    std::memcpy(copy->to, copy->from != nullptr ? copy->from : kZeros.data(), kCopyBytes);
  }
  own.copies.erase(own.copies.begin(), copy);
}

void ForgetCopies() { pending = {}; }

}  // namespace kernelserve::emulator
