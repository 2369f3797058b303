// A backward pass is written once, as a function that calls a Sequence from top to bottom. It runs
// once while the kernel is planned, when the Sequence only measures the workspace and plans the
// inner calls, and again for each launch, when it enqueues. So it may depend on nothing but the
// problem.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/lib/backward/primitives.h"
#include "kernels/lib/inner_call.h"

namespace kernelserve::backward {

struct GemmOptions {
  bool trans_a = false;
  bool trans_b = false;
  float alpha = 1;
  Tensor bias = {};  // One row.
};

class Sequence;

// The gradient of a bias that was projected from the LayerNorm of the input z.
struct PairBiasGradient {
  Tensor d_bias;  // Dense and f32: [1,batch,heads,queries] by keys.
  int z, norm, weight;
};

struct Runner {
  Status (*run)(const LaunchArgs& args, const Primitive& primitive);
  // Optional: attention without storing the scores.
  void (*flash)(Sequence& s, const Attention& attention) = nullptr;
  // These are optional too, and give false if they decline. The first stands for RunNormBackward.
  // The second writes dz, and the gradients of the norm and the weight.
  bool (*norm)(Sequence& s, const NormBackward& norm, bool accumulate) = nullptr;
  bool (*pair_bias)(Sequence& s, const PairBiasGradient& bias) = nullptr;
};

// After an error every call does nothing, and the plan or the launch fails with that error.
class Sequence {
 public:
  using Body = void (*)(Sequence&);

  static Result<Plan> MakePlan(Body body, Runner run, const Problem& problem,
                               const DeviceInfo& device, const PlanOptions& options);

  bool ok() const { return status_.ok(); }
  const Problem& problem() const { return recording_.problem; }
  int64_t processors() const { return recording_.device.processors; }

  // As a matrix whose rows run along the last axis. Absent if the call does not have it.
  Tensor Input(int index) const;
  Tensor Output(int index) const;

  // Dense and unwritten. It lasts until the innermost Scope or slice ends.
  Tensor Buffer(DType dtype, const Lines& lines);
  Tensor Matrix(DType dtype, int64_t rows, int64_t width) {
    return Buffer(dtype, {{1, 1, 1, rows}, width});
  }

  class Scope {
   public:
    explicit Scope(Sequence& sequence) : sequence_(sequence), top_(sequence.top_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { sequence_.top_ = top_; }

   private:
    Sequence& sequence_;
    int64_t top_;
  };

  // Calls slice(first, count) over the rows, in slices as large as the workspace allows. These
  // loops do not nest.
  void InSlices(int64_t rows, const std::function<void(int64_t first, int64_t count)>& slice);

  // `size` is what it works on, for the estimate of its time. Nothing runs if that is empty.
  void Run(const Lines& size, const Primitive& primitive);
  // For a back end's own kernels. Its flops run on the matrix units.
  void Launch(const Cost& cost, const std::function<Status(Stream*)>& launch);
  void Fail(const Status& error);
  const Runner& runner() const { return run_; }
  void Copy(const Tensor& out, const Strided& in);
  // A dense copy.
  Tensor Staged(const Tensor& in, DType dtype);
  // Of a dense tensor.
  void Zero(const Tensor& out);

  // The operands of inner calls must be dense, and as aligned as a Buffer is. A gemm's first three
  // axes are its batch.
  void Gemm(const Tensor& out, const Tensor& a, const Tensor& b, const GemmOptions& options = {});
  // `inputs` are in the operator's order, and `describe` gives their specs and the attributes.
  void Call(std::string_view op, const Tensor& out, const std::vector<Tensor>& inputs,
            const std::function<void(NamedSpecs&, Attrs&)>& describe);

 private:
  struct Loop {
    int64_t size = 0;  // Of every slice but the last.
    size_t last_slice_call = 0;
  };

  // What planning leaves for the launches.
  struct Recording {
    Problem problem;
    DeviceInfo device;
    std::vector<InnerCall> calls = {};
    std::vector<Loop> loops = {};
  };

  struct Planning {
    Recording& recording;
    int64_t limit = 0;
    int64_t peak = 0;
    double seconds = 0;
  };

  Sequence(const Recording& recording, Runner run, const LaunchArgs& args, Planning* planning)
      : recording_(recording), run_(run), args_(args), planning_(planning) {}

  void PlanSlices(int64_t rows, const std::function<void(int64_t, int64_t)>& slice);

  const Recording& recording_;
  Runner run_;
  const LaunchArgs& args_;
  Planning* planning_;  // Null in a launch.
  Status status_;
  int64_t top_ = 0;  // The bytes of the workspace that are in use.
  size_t next_call_ = 0;
  size_t next_loop_ = 0;
};

struct SequenceOp {
  std::string name;
  const char* doc;
  Sequence::Body body;
  bool attends = false;
};

// Registers OP.cpu. As it loads, a GPU back end adds OP.portable for each of SequenceOps(), and
// OP.sm80 or OP.mfma for those that attend.
bool RegisterSequence(const SequenceOp& op);
std::vector<SequenceOp>& SequenceOps();
Sequence::Body BodyOf(const Problem& problem);

}  // namespace kernelserve::backward
