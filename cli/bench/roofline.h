// How fast a device can compute and move bytes, and a time judged against that.
#pragma once

#include "kernelserve/client.h"

namespace kernelserve::cli {

struct Peak {
  double per_second = 0;
  bool stated = false;  // By the user, as the hardware's limit. Otherwise it was measured.
};

struct RooflineShare {
  std::string_view bound() const { return compute_bound ? "compute" : "memory"; }

  double roof_us = 0;   // The time at the peaks.
  double floor_us = 0;  // No right result can take less.
  bool compute_bound = false;
};

struct Roofline {
  // Times the server's own kernels, for whichever of the two is 0 here.
  static Result<Roofline> Measure(const client::Client& client, double tflops, double gbps);

  // `dtype` is the one that the operator multiplies.
  RooflineShare Judge(const client::BenchmarkResult& result, DType dtype, bool warm_cache) const;

  Peak f32_flops;
  Peak bf16_flops;
  Peak bytes;
};

}  // namespace kernelserve::cli
