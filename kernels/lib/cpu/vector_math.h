// Lets the compiler vectorise a KS_WIDE loop that calls expf, logf, tanhf, erff or erfcf, so that
// the formulas that we share with GPUs need no second version.
#pragma once

#include <cmath>

#include "kernels/core/wide.h"
#include "kernels/lib/cpu/vector_exp.h"

#if defined(KS_HAS_WIDE) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 35)
// glibc's libmvec has vector forms of these. Its f32 forms are up to four units in the last place
// off, which the accuracy rule does not allow, so we round its f64 forms. A gnu_inline definition
// is only ever inlined: other files still call libm.
#define KS_INLINE_ONLY extern "C" [[gnu::gnu_inline, gnu::always_inline]] inline
#define KS_THROUGH_F64(name)                                            \
  extern "C" [[gnu::simd("notinbranch")]] double name(double) noexcept; \
  KS_INLINE_ONLY float name##f(float x) noexcept { return static_cast<float>(name(double{x})); }

KS_INLINE_ONLY float expf(float x) noexcept { return kernelserve::vector_math::Exp(x); }
KS_THROUGH_F64(log)
KS_THROUGH_F64(tanh)
KS_THROUGH_F64(erf)
KS_THROUGH_F64(erfc)

#undef KS_THROUGH_F64
#undef KS_INLINE_ONLY
#endif
