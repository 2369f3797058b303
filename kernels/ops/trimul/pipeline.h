// The operator as a sequence of steps, in as little memory as it is given.
//
// A slice is a square of output pairs (i, j) in some batches. It needs the left projections of
// its rows and the right ones of its columns, kept channel-major so that each channel's sums are
// one matrix product. Normalised inputs and gates exist for only a chunk of pairs at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/ops/trimul/op.h"
#include "kernels/ops/trimul/steps.h"

namespace kernelserve::trimul {

class Pipeline {
 public:
  // Takes the largest slices that fit. Smaller ones repeat the right projections more often.
  static Result<Pipeline> Make(const Problem& problem, int64_t workspace_limit, int64_t max_chunk);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  // The problem's cost, with what slicing repeats and the intermediates' traffic.
  Cost cost() const { return cost_; }
  // About how many steps Run takes.
  double step_count() const { return step_count_; }

  // Calls steps.Run on each GatherStep, GemmStep and NormalizeStep in order, on the host or in a
  // kernel. Steps that name a type Fuses get each ProjectStep, contraction and FinishStep.
  template <typename Steps>
  KS_HOST_DEVICE void Run(const LaunchArgs& args, Steps& steps) const {
    Runner<Steps>(*this, args, steps).RunAll();
  }

 private:
  template <typename Steps>
  class Runner;

  void ChooseSlices(int64_t budget);
  void LayOut();
  void Estimate(const Cost& least);
  int64_t gate_width() const { return p_.gate_after ? std::max(p_.d, p_.h) : p_.h; }
  int64_t BytesPerChunkPair() const;
  double SliceBytes(int64_t side) const;  // For one batch.

  Params p_;
  Array inputs_[kInputCount];  // Only their dtypes; f32 where absent.
  int64_t batches_ = 1;        // Of a slice.
  int64_t side_ = 1;
  int64_t chunk_ = 1;
  struct {
    int64_t left, right, sums, z, gate, masks, pairs;
  } offsets_ = {};
  int64_t workspace_bytes_ = 0;
  Cost cost_;
  double step_count_ = 0;
};

// One launch of a pipeline.
template <typename Steps>
class Pipeline::Runner {
 public:
  KS_HOST_DEVICE Runner(const Pipeline& plan, const LaunchArgs& args, Steps& steps)
      : plan_(plan), p_(plan.p_), args_(args), steps_(steps) {}

  KS_HOST_DEVICE void RunAll() {
    for (int64_t batch = 0; batch < p_.batch; batch += plan_.batches_) {
      for (int64_t i = 0; i < p_.n; i += plan_.side_) {
        RunRows(batch, std::min(plan_.batches_, p_.batch - batch), i,
                std::min(plan_.side_, p_.n - i));
      }
    }
  }

 private:
  static constexpr bool kFuses = requires { typename Steps::Fuses; };

  // Steps::Run is a host function in one instantiation, and a device function in another.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <typename Step>
  KS_HOST_DEVICE void Run(const Step& step) {
    steps_.Run(step);
  }

  // Rows [i, i + rows) of some batches, slice by slice.
  KS_HOST_DEVICE void RunRows(int64_t batch, int64_t batches, int64_t i, int64_t rows) {
    const int64_t n = p_.n;
    const auto lines = [&](int64_t first, int64_t count) {
      return Window{
          batch * n * n + (p_.incoming ? first : first * n), batches, count, n, n, p_.incoming};
    };
    Project(lines(i, rows), kLeftProjWeight, kLeftGateWeight, left_);
    for (int64_t j = 0; j < n; j += plan_.side_) {
      const int64_t columns = std::min(plan_.side_, n - j);
      Project(lines(j, columns), kRightProjWeight, kRightGateWeight, right_);
      Run(GemmStep{.a = {{left_}, 0, n, 1, rows * n},
                   .b = {{right_}, 0, n, 1, columns * n},
                   .m = rows,
                   .n = columns,
                   .k = n,
                   .batches = p_.h * batches,
                   .out = sums_,
                   .out_stride = columns});
      const Window slice = {(batch * n + i) * n + j, batches, rows, columns, n, false};
      if constexpr (kFuses) {
        Run(FinishStep{{slice, plan_.chunk_, z_}, sums_, gate_});
      } else {
        for (int64_t first = 0; first < slice.size(); first += plan_.chunk_) {
          Finish(slice, first, std::min(plan_.chunk_, slice.size() - first));
        }
      }
    }
  }

  template <typename T>
  KS_HOST_DEVICE T* At(int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(args_.workspace) + offset);
  }
  KS_HOST_DEVICE Array Input(int index) const {
    return {args_.inputs[index], plan_.inputs_[index].dtype};
  }
  KS_HOST_DEVICE Norm NormOf(int weight, int64_t width) const {
    return {Input(weight), Input(weight + 1), width, p_.eps};
  }

  KS_HOST_DEVICE void Gather(const Window& window, int64_t first, int64_t count) {
    Run(GatherStep{Input(kX), Input(kMask), NormOf(kNormWeight, p_.d), window, first, count, z_,
                   masks_, pairs_});
  }

  // A linear layer on the gathered pairs, as [H,count].
  KS_HOST_DEVICE GemmStep ChannelMajor(int weight, int64_t count) const {
    return {.a = {Input(weight), 0, p_.d},
            .b = {{z_}, 0, p_.d},
            .m = p_.h,
            .n = count,
            .k = p_.d,
            .row_bias = Input(weight + 1)};
  }

  // A linear layer as [count,D].
  KS_HOST_DEVICE GemmStep PairMajor(const Operand& in, int64_t width, int weight,
                                    int64_t count) const {
    return {.a = in,
            .b = {Input(weight), 0, width},
            .m = count,
            .n = p_.d,
            .k = width,
            .column_bias = Input(weight + 1)};
  }

  KS_HOST_DEVICE void StoreGate(GemmStep logits) {
    logits.sigmoid = true;
    logits.out = gate_;
    logits.out_stride = logits.n;
    Run(logits);
  }

  // Fills `out`, [H,window.size()], with one side's gated and masked projections.
  KS_HOST_DEVICE void Project(const Window& window, int weight, int gate_weight, void* out) {
    if constexpr (kFuses) {
      Run(ProjectStep{{window, plan_.chunk_, z_}, weight, gate_weight, out});
    } else {
      ProjectInChunks(window, weight, gate_weight, out);
    }
  }

  KS_HOST_DEVICE void ProjectInChunks(const Window& window, int weight, int gate_weight,
                                      void* out) {
    for (int64_t first = 0; first < window.size(); first += plan_.chunk_) {
      const int64_t count = std::min(plan_.chunk_, window.size() - first);
      Gather(window, first, count);
      StoreGate(ChannelMajor(gate_weight, count));
      GemmStep projection = ChannelMajor(weight, count);
      projection.gate = gate_;
      projection.column_scale = masks_;
      projection.out = out;
      projection.out_first = first;
      projection.out_stride = window.size();
      Run(projection);
    }
  }

  // From a chunk of a slice's sums to the output.
  KS_HOST_DEVICE void Finish(const Window& slice, int64_t first, int64_t count) {
    Gather(slice, first, count);
    StoreGate(p_.gate_after ? PairMajor({{z_}, 0, p_.d}, p_.d, kOutGateWeight, count)
                            : ChannelMajor(kOutGateWeight, count));
    Run(NormalizeStep{sums_ + first, slice.size(), count, NormOf(kToOutNormWeight, p_.h),
                      p_.gate_after ? nullptr : gate_});
    GemmStep out = PairMajor({{sums_}, first, 1, slice.size()}, p_.h, kToOutWeight, count);
    if (p_.gate_after) out.gate = gate_;
    if (p_.residual) out.residual = Input(kX);
    out.out = args_.outputs[kOut];
    out.out_dtype = p_.out_dtype;
    out.out_stride = p_.d;
    out.out_rows = pairs_;
    Run(out);
  }

  const Pipeline& plan_;
  const Params& p_;
  const LaunchArgs& args_;
  Steps& steps_;
  float* left_ = At<float>(plan_.offsets_.left);
  float* right_ = At<float>(plan_.offsets_.right);
  float* sums_ = At<float>(plan_.offsets_.sums);
  float* z_ = At<float>(plan_.offsets_.z);
  float* gate_ = At<float>(plan_.offsets_.gate);
  float* masks_ = At<float>(plan_.offsets_.masks);
  int64_t* pairs_ = At<int64_t>(plan_.offsets_.pairs);
};

}  // namespace kernelserve::trimul
