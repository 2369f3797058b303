// The layer as a chain of launches, on any back end. The two GEMMs are the device's best
// grouped kernels; a back end gives the steps around them. Nothing returns to the host.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/core/kernel.h"
#include "kernels/lib/inner_call.h"
#include "kernels/ops/moe/op.h"

namespace kernelserve::moe {

inline constexpr int64_t kNoRow = -1;

// The data of one launch. Matrices have the dtype of x.
struct Buffers {
  const void* x;
  const void* ids;
  const void* weights;
  void* out;
  ErrorWord* error;

  int32_t* experts;   // [pairs]: ids, read once and checked. Params::experts stands for none.
  int64_t* sizes;     // [experts]: how many pairs each has.
  int64_t* rows;      // [pairs]: each pair's row below, sorted by expert; or kNoRow.
  void* hidden;       // [pairs,hidden]: first the tokens, later the experts' results.
  void* gate_up;      // [pairs,2*inner]
  void* activations;  // [pairs,inner]

  const void* down_bias = nullptr;  // [experts,hidden]
  const void* shared = nullptr;     // [tokens,hidden]: the shared expert's results.
};

// One pass from gate and up projections to activations.
struct Gating {
  Activation activation;
  DType dtype;
  int64_t count;  // Of rows.
  int64_t inner;
  void* gate_up;
  void* out;
  // With a bias [experts,2*inner], the pass goes by pairs, and these two are those of Buffers.
  const void* bias = nullptr;
  const int32_t* experts = nullptr;
  const int64_t* rows = nullptr;

  KS_HOST_DEVICE int64_t RowOf(int64_t item) const { return bias == nullptr ? item : rows[item]; }
};

// Where the parts of Buffers lie in the workspace. The GEMMs' own workspace follows them.
class Workspace {
 public:
  // A GEMM that applies the activation itself needs no gate_up.
  enum Parts : uint8_t { kAll, kWithoutGateUp };

  explicit Workspace(const Params& params, Parts parts = kAll);

  int64_t bytes() const { return layout_.bytes(); }
  Buffers Bind(const LaunchArgs& args) const;

 private:
  BufferLayout layout_;
  int64_t experts_;
  int64_t sizes_;
  int64_t rows_;
  int64_t hidden_;
  int64_t gate_up_;
  int64_t activations_;
};

// The GEMM of each pair's row with its expert's matrix in input `weights`, or of each token with
// the shared expert's.
struct Projection {
  InnerCall call;
  int weights;
  int scale;

  Status Launch(const LaunchArgs& args, void* rows, int64_t* sizes, void* out,
                int64_t workspace_at) const;
};

Result<Projection> PlanProjection(const Problem& problem, int weights, int scale,
                                  const DeviceInfo& device, int64_t workspace_limit);

using Step = std::function<Status(const Params&, const Buffers&, const LaunchArgs&)>;

using GatingStep = std::function<Status(const Gating&, const LaunchArgs&)>;

struct Steps {
  Step scatter;  // Fills experts, sizes and rows, the same way on every run; then hidden.
  GatingStep activate;
  Step combine;              // From hidden, down_bias and shared to out.
  double extra_seconds = 0;  // Beyond the time to move those bytes.
};

Result<Plan> PlanLayer(const Problem& problem, const Steps& steps, const DeviceInfo& device,
                       const PlanOptions& options);

// The steps around the GEMMs that every GPU kernel shares.
//
// Checks the ids, and fills experts, sizes and rows.
Status SortOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args);

// From hidden to out.
Status CombineOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args);

// What those two take, beyond the time to move their bytes.
double GpuStepSeconds(const Params& params, const DeviceInfo& device);

}  // namespace kernelserve::moe
