// The wgmma instruction for each tile width. Inline PTX needs every accumulator spelled out, so
// this is a table; use it through Mma in wgmma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/backends/gpu/elements.cuh"

namespace kernelserve::sm90 {

template <int kN>
struct WgmmaShape;

// clang-format off
#define KS_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define KS_OPERANDS_8 KS_FOUR(0)
#define KS_NAMES_8 "%0,%1,%2,%3"
#define KS_OPERANDS_16 KS_OPERANDS_8, KS_FOUR(4)
#define KS_NAMES_16 KS_NAMES_8 ",%4,%5,%6,%7"
#define KS_OPERANDS_32 KS_OPERANDS_16, KS_FOUR(8), KS_FOUR(12)
#define KS_NAMES_32 KS_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define KS_OPERANDS_40 KS_OPERANDS_32, KS_FOUR(16)
#define KS_NAMES_40 KS_NAMES_32 ",%16,%17,%18,%19"
#define KS_OPERANDS_48 KS_OPERANDS_40, KS_FOUR(20)
#define KS_NAMES_48 KS_NAMES_40 ",%20,%21,%22,%23"
#define KS_OPERANDS_64 KS_OPERANDS_48, KS_FOUR(24), KS_FOUR(28)
#define KS_NAMES_64 KS_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define KS_OPERANDS_80 KS_OPERANDS_64, KS_FOUR(32), KS_FOUR(36)
#define KS_NAMES_80 KS_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define KS_OPERANDS_96 KS_OPERANDS_80, KS_FOUR(40), KS_FOUR(44)
#define KS_NAMES_96 KS_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define KS_OPERANDS_112 KS_OPERANDS_96, KS_FOUR(48), KS_FOUR(52)
#define KS_NAMES_112 KS_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define KS_OPERANDS_128 KS_OPERANDS_112, KS_FOUR(56), KS_FOUR(60)
#define KS_NAMES_128 KS_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define KS_OPERANDS_144 KS_OPERANDS_128, KS_FOUR(64), KS_FOUR(68)
#define KS_NAMES_144 KS_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define KS_OPERANDS_160 KS_OPERANDS_144, KS_FOUR(72), KS_FOUR(76)
#define KS_NAMES_160 KS_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define KS_OPERANDS_176 KS_OPERANDS_160, KS_FOUR(80), KS_FOUR(84)
#define KS_NAMES_176 KS_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define KS_OPERANDS_192 KS_OPERANDS_176, KS_FOUR(88), KS_FOUR(92)
#define KS_NAMES_192 KS_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define KS_OPERANDS_208 KS_OPERANDS_192, KS_FOUR(96), KS_FOUR(100)
#define KS_NAMES_208 KS_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define KS_OPERANDS_224 KS_OPERANDS_208, KS_FOUR(104), KS_FOUR(108)
#define KS_NAMES_224 KS_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define KS_OPERANDS_240 KS_OPERANDS_224, KS_FOUR(112), KS_FOUR(116)
#define KS_NAMES_240 KS_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define KS_OPERANDS_256 KS_OPERANDS_240, KS_FOUR(120), KS_FOUR(124)
#define KS_NAMES_256 KS_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

// I0 to I6 are the numbers of the operands that follow the accumulators. TF32 has no transposes.
#define KS_FROM_SHARED(N, KIND, I0, I1, I2, TRANSPOSES)                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I2 ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND                                    \
               " {" KS_NAMES_##N "}, %" #I0 ", %" #I1 ", p, 1, 1" TRANSPOSES "; }"            \
               : KS_OPERANDS_##N                                                              \
               : "l"(a), "l"(b), "r"(accumulate), "n"(kTransposeA), "n"(kTransposeB))

#define KS_FROM_REGISTERS(N, KIND, I0, I1, I2, I3, I4, I5, TRANSPOSES)                        \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND                                    \
               " {" KS_NAMES_##N "}, {%" #I0 ",%" #I1 ",%" #I2 ",%" #I3 "}, %" #I4            \
               ", p, 1, 1" TRANSPOSES "; }"                                                   \
               : KS_OPERANDS_##N                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate),         \
                 "n"(kTransposeB))

#define KS_SHAPE(N, I0, I1, I2, I3, I4, I5, I6)                                               \
  template <>                                                                                 \
  struct WgmmaShape<N> {                                                                      \
    template <typename T, int kTransposeA, int kTransposeB>                                   \
    __device__ static void FromShared(float (&d)[(N) / 2], uint64_t a, uint64_t b,            \
                                      int accumulate) {                                       \
      if constexpr (std::is_same_v<T, float>) {                                               \
        KS_FROM_SHARED(N, "k8.f32.tf32.tf32", I0, I1, I2, "");                                \
      } else if constexpr (std::is_same_v<T, gpu::Half>) {                                    \
        KS_FROM_SHARED(N, "k16.f32.f16.f16", I0, I1, I2, ", %" #I3 ", %" #I4);                \
      } else {                                                                                \
        KS_FROM_SHARED(N, "k16.f32.bf16.bf16", I0, I1, I2, ", %" #I3 ", %" #I4);              \
      }                                                                                       \
    }                                                                                         \
    template <typename T, int kTransposeB>                                                    \
    __device__ static void FromRegisters(float (&d)[(N) / 2], const uint32_t (&a)[4],         \
                                         uint64_t b, int accumulate) {                        \
      if constexpr (std::is_same_v<T, float>) {                                               \
        KS_FROM_REGISTERS(N, "k8.f32.tf32.tf32", I0, I1, I2, I3, I4, I5, "");                 \
      } else if constexpr (std::is_same_v<T, gpu::Half>) {                                    \
        KS_FROM_REGISTERS(N, "k16.f32.f16.f16", I0, I1, I2, I3, I4, I5, ", %" #I6);           \
      } else {                                                                                \
        KS_FROM_REGISTERS(N, "k16.f32.bf16.bf16", I0, I1, I2, I3, I4, I5, ", %" #I6);         \
      }                                                                                       \
    }                                                                                         \
  };

KS_SHAPE(8, 4, 5, 6, 7, 8, 9, 10)
KS_SHAPE(16, 8, 9, 10, 11, 12, 13, 14)
KS_SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
KS_SHAPE(40, 20, 21, 22, 23, 24, 25, 26)
KS_SHAPE(48, 24, 25, 26, 27, 28, 29, 30)
KS_SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
KS_SHAPE(80, 40, 41, 42, 43, 44, 45, 46)
KS_SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
KS_SHAPE(112, 56, 57, 58, 59, 60, 61, 62)
KS_SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
KS_SHAPE(144, 72, 73, 74, 75, 76, 77, 78)
KS_SHAPE(160, 80, 81, 82, 83, 84, 85, 86)
KS_SHAPE(176, 88, 89, 90, 91, 92, 93, 94)
KS_SHAPE(192, 96, 97, 98, 99, 100, 101, 102)
KS_SHAPE(208, 104, 105, 106, 107, 108, 109, 110)
KS_SHAPE(224, 112, 113, 114, 115, 116, 117, 118)
KS_SHAPE(240, 120, 121, 122, 123, 124, 125, 126)
KS_SHAPE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace kernelserve::sm90
