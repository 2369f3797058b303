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

// The GEMM of each pair's row with its expert's matrix in input `weights`.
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

struct Steps {
  Step scatter;   // Fills experts, sizes and rows, the same way on every run; then hidden.
  Step activate;  // From gate_up to activations.
  Step combine;   // From hidden to out.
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
