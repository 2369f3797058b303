// libkernelserve_onednn.so: oneDNN's matmul, held to the calling thread.
#include <array>
#include <exception>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "kernels/lib/cpu/bf16_product.h"

// Declared here, since clang's omp.h comes in a package of its own.
extern "C" int omp_get_max_threads();      // NOLINT(readability-identifier-naming)
extern "C" void omp_set_num_threads(int);  // NOLINT(readability-identifier-naming)

namespace kernelserve {
namespace {

using dnnl::memory;

// Our pool shares out the work. OpenMP keeps its setting for each thread, and this one may be
// PyTorch's, so the setting is put back.
class OneOpenMpThread {
 public:
  OneOpenMpThread() { omp_set_num_threads(1); }
  OneOpenMpThread(const OneOpenMpThread&) = delete;
  OneOpenMpThread& operator=(const OneOpenMpThread&) = delete;
  ~OneOpenMpThread() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

struct Layouts {
  explicit Layouts(const Bf16Product& p)
      : a({p.m, p.k}, memory::data_type::bf16, StridesOf(p.a)),
        b({p.k, p.n}, memory::data_type::bf16, StridesOf(p.b)),
        out({p.m, p.n}, memory::data_type::f32, memory::dims{p.out_stride, 1}) {}

  static memory::dims StridesOf(Bf16View view) {
    return view.transposed ? memory::dims{1, view.stride} : memory::dims{view.stride, 1};
  }

  memory::desc a;
  memory::desc b;
  memory::desc out;
};

// The primitives take their sizes at run time, so that no new shape makes oneDNN generate code.
class Matmuls {
 public:
  Matmuls() {
    constexpr int64_t kAny = DNNL_RUNTIME_DIM_VAL;
    for (int i = 0; i < std::ssize(primitives_); ++i) {
      const Bf16Product form = {.m = kAny,
                                .n = kAny,
                                .k = kAny,
                                .a = {nullptr, kAny, (i & 1) != 0},
                                .b = {nullptr, kAny, (i & 2) != 0},
                                .out_stride = kAny,
                                .accumulate = (i & 4) != 0};
      PrimitiveFor(form) = Create(form);
    }
  }

  void Run(const Bf16Product& p) {
    const Layouts layouts(p);
    // oneDNN takes no const pointers. NOLINTBEGIN(*-const-cast)
    const memory a(layouts.a, engine_, const_cast<uint16_t*>(p.a.data));
    const memory b(layouts.b, engine_, const_cast<uint16_t*>(p.b.data));
    // NOLINTEND(*-const-cast)
    const memory out(layouts.out, engine_, p.out);
    PrimitiveFor(p).execute(dnnl::stream(engine_),
                            {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}});
  }

 private:
  dnnl::matmul& PrimitiveFor(const Bf16Product& p) {
    return primitives_.at((p.a.transposed ? 1 : 0) + (p.b.transposed ? 2 : 0) +
                          (p.accumulate ? 4 : 0));
  }

  dnnl::matmul Create(const Bf16Product& form) const {
    dnnl::post_ops after;
    if (form.accumulate) after.append_sum();
    dnnl::primitive_attr attr;
    attr.set_post_ops(after);
    // Threads may share a primitive that owns no scratch memory.
    attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const Layouts layouts(form);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc chosen(engine_, layouts.a, layouts.b, layouts.out, attr);
#else
    const dnnl::matmul::primitive_desc chosen({layouts.a, layouts.b, layouts.out}, attr, engine_);
#endif
    // The reference implementation is many times slower than f32.
    if (chosen.scratchpad_desc().get_size() != 0 ||
        std::string_view(chosen.impl_info_str()).starts_with("ref")) {
      throw dnnl::error(dnnl_unimplemented, "no fast matmul without scratch memory");
    }
    return {chosen};
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  std::array<dnnl::matmul, 8> primitives_;
};

Matmuls& SharedMatmuls() {
  static auto* const matmuls = new Matmuls;  // Never destroyed: pool threads outlive main.
  return *matmuls;
}

template <typename Body>
bool Try(const Body& body) {
  try {
    const OneOpenMpThread alone;
    body();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

[[gnu::visibility("default")]] OneDnnMultiplyFn* KernelserveOpenOneDnn() {
  // Without the instructions, as under ONEDNN_MAX_CPU_ISA, oneDNN would emulate them slowly.
  constexpr auto kBf16 = static_cast<unsigned>(dnnl_cpu_isa_avx512_core_bf16);
  const bool native = (static_cast<unsigned>(dnnl_get_effective_cpu_isa()) & kBf16) == kBf16;
  // Other runtimes have threads that we cannot hold back.
  constexpr bool kHeld =
      DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP || DNNL_CPU_RUNTIME == DNNL_RUNTIME_SEQ;
  if (!kHeld || !native || !Try(SharedMatmuls)) return nullptr;
  return [](const Bf16Product& product) { return Try([&] { SharedMatmuls().Run(product); }); };
}

}  // namespace kernelserve
