// The Hopper kernels' index arithmetic, on the host.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "kernels/lib/attention/visibility.h"
#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/attention/hstu_mask.h"
#include "kernels/ops/attention/sm90/decode_unaligned.h"
#include "kernels/ops/gemm/sm90/tf32_layout.h"

namespace kernelserve {
namespace {

using enum DType;

constexpr uint32_t kTileAddress = 5 << 10;

// Where TMA puts a byte: address bits from 7 on flip those from 4 on, within a row.
uint32_t Swizzled(uint32_t address, uint32_t row_bytes = 128) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

// The PTX manual's figures of wgmma's A fragments: register i of a thread.
int FragmentRow(int thread, int i) { return 16 * (thread / 32) + thread % 32 / 4 + 8 * (i % 2); }

// Calls address(thread) for one load of each warp. No bank may be asked for two words.
void ExpectNoBankConflicts(const std::function<uint32_t(int)>& address) {
  for (int warp = 0; warp < 4; ++warp) {
    std::set<uint32_t> words;
    std::set<uint32_t> banks;
    for (int thread = 32 * warp; thread < 32 * warp + 32; ++thread) {
      words.insert(address(thread) / 4);
      banks.insert(address(thread) / 4 % 32);
    }
    EXPECT_EQ(banks.size(), words.size());
  }
}

TEST(HopperLayouts, Tf32FragmentsComeFromTransposedBoxes) {
  for (int load = 0; load < 16; ++load) {
    const int step = load / 4;
    const int j = load % 4;
    const auto address = [&](int thread) {
      return sm90::gemm::Tf32LoadAddress(kTileAddress, thread, step, j);
    };
    for (int thread = 0; thread < 128; ++thread) {
      const int i = sm90::gemm::LoadsCrosswise(thread) ? j ^ 2 : j;
      const int row = FragmentRow(thread, i);
      const int k = 8 * step + thread % 4 + 4 * (i / 2);
      ASSERT_EQ(address(thread),
                Swizzled(kTileAddress + 4 * ((row / 32 * 32 + k) * 32 + row % 32)));
    }
    ExpectNoBankConflicts(address);
  }
}

TEST(HopperLayouts, Mxfp8FragmentsMeetTheirOwnScales) {
  // The four steps of a stage of one panel, then the eight of a deep one.
  for (int load = 0; load < 48; ++load) {
    const int depth = load < 16 ? 64 : 128;
    const int step = load < 16 ? load / 4 : load / 4 - 4;
    const int i = load % 4;
    const auto address = [&](int thread) {
      return sm90::gemm::ElementPairAddress(kTileAddress, depth, thread, step, i);
    };
    for (int thread = 0; thread < 256; ++thread) {
      const int row = FragmentRow(thread, i);
      const int k = 16 * step + 2 * (thread % 4) + 8 * (i / 2);
      ASSERT_EQ(address(thread), Swizzled(kTileAddress + depth * row + k, depth));
      ASSERT_EQ(sm90::gemm::ThreadScalesOffset(thread) + sm90::gemm::ThreadScaleByte(step, i),
                sm90::gemm::PackedScaleOffset(row, k % 64 / 32));
    }
    ExpectNoBankConflicts(address);
  }
}

TEST(HopperLayouts, AThreadHoldsAGateAndItsUpRow) {
  constexpr int kInner = 72;
  std::set<int> gates;
  for (int thread = 0; FragmentRow(thread, 0) < 2 * kInner; thread += 4) {
    const int gate = sm90::gemm::StoredRow(FragmentRow(thread, 0), kInner);
    EXPECT_EQ(sm90::gemm::StoredRow(FragmentRow(thread, 1), kInner), kInner + gate);
    gates.insert(gate);
  }
  EXPECT_EQ(gates.size(), kInner);
  EXPECT_EQ(*gates.rbegin(), kInner - 1);
}

// mul.rn.bf16x2 on one half.
uint16_t Bf16Times(uint16_t a, uint16_t b) {
  const double product = LoadElement(&a, kBF16, 0) * LoadElement(&b, kBF16, 0);
  return std::bit_cast<uint32_t>(static_cast<float>(RoundTo(kBF16, product))) >> 16;
}

TEST(HopperLayouts, EveryMxfp8ValueIsExactInBf16OrElseNotFinite) {
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 256; ++code) {
      const auto byte = static_cast<uint8_t>(code);
      const double want =
          LoadElement(&byte, DType::kE4M3, 0) * (scale == 255 ? NAN : std::ldexp(1.0, scale - 127));
      uint32_t block[8] = {};
      block[scale % 8] = static_cast<uint32_t>(code) << 8 * (scale / 8 % 4);
      const uint32_t factors = sm90::gemm::ScaleAsBf16(sm90::gemm::PackedScale(scale, block));
      const uint32_t extended = code < 128 ? code : code | 0xff00;
      for (const int shift : {0, 16}) {  // The other half has every bit set, and must not leak.
        const uint32_t tiny = sm90::gemm::AsTinyBf16(extended << shift | 0xffffU << (16 - shift));
        const uint16_t bits = Bf16Times(Bf16Times(tiny >> shift, sm90::gemm::kTinyToWhole >> shift),
                                        factors >> shift);
        const double got = LoadElement(&bits, kBF16, 0);
        if (sm90::gemm::PackedScale(scale, block) <= sm90::gemm::kGreatestUsualScale) {
          const uint32_t both = sm90::gemm::ScaleAsBf16(scale + sm90::gemm::kTinyShift);
          ASSERT_EQ(Bf16Times(tiny >> shift, both >> shift), bits);
        }
        const bool usual = (scale >= 3 && scale <= 246) || want == 0;
        if (std::isfinite(got) || (usual && !std::isnan(want))) {
          ASSERT_EQ(got, want) << "code " << code << ", scale " << scale;
        }
      }
    }
  }
}

TEST(HopperLayouts, HstuRunsHoldExactlyThePairsThatAreSeen) {
  constexpr int kLength = 7;
  constexpr int kChoices = kLength + 2;
  for (int choice = 0; choice < kChoices * kChoices * kChoices; ++choice) {
    const int context = choice % kChoices;
    const int reach = choice / kChoices % kChoices + 1;
    const int32_t targets = choice / kChoices / kChoices - 1;  // Absent at -1.
    const attention::VariantParams p = {
        .base = {.batch = 1, .kv_batch = 1, .max_queries = kLength, .max_keys = kLength},
        .hstu_mask = true,
        .contextual_len = context,
        .max_attn_len = reach,
        .num_targets = {.data = &targets, .present = targets >= 0}};
    const auto rule = attention::fmha::HstuMask::Of(context, reach, kLength - std::max(targets, 0));
    for (int pair = 0; pair < kLength * kLength; ++pair) {
      const int query = pair / kLength;
      const int key = pair % kLength;
      const bool seen = attention::Visibility(p, 0).Sees(p, query, key);
      ASSERT_EQ(rule.KeysOf(query).Contains(key), seen) << choice << " " << pair;
      ASSERT_EQ(rule.QueriesOf(key, kLength).Contains(query), seen) << choice << " " << pair;
    }
  }
}

TEST(HopperLayouts, UnalignedRowsShiftIntoPlaceWithZerosAfterThem) {
  using attention::decode::RawChunk;
  std::vector<uint16_t> tensor(9 * 256);
  std::iota(tensor.begin(), tensor.end(), 1);
  for (int dim = 1; dim <= 256; ++dim) {
    for (int row = -1; row < 9; ++row) {
      uint32_t chunks[33][4] = {};
      for (int chunk = 0; chunk < 33; ++chunk) {
        const RawChunk raw = RawChunk::Of(row, dim, chunk);
        ASSERT_TRUE(raw.offset >= 0 && raw.offset % 8 == 0 &&
                    raw.offset + raw.count <= (row + 1) * dim);
        std::memcpy(chunks[chunk], &tensor[raw.offset], 2 * raw.count);
      }
      for (int chunk = 0; chunk < 32; ++chunk) {
        attention::decode::ShiftDown(chunks[chunk], chunks[chunk + 1],
                                     attention::decode::RowShift(row, dim));
      }
      std::array<uint16_t, 256> want = {};
      if (row >= 0) std::copy_n(&tensor[row * dim], dim, want.begin());
      ASSERT_EQ(std::memcmp(chunks, want.data(), sizeof(want)), 0)
          << "row " << row << " of " << dim;
    }
  }
}

}  // namespace
}  // namespace kernelserve
