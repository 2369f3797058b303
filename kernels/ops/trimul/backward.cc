// The contraction and its two gradients are batched GEMMs on planes, which are [H,B,N,N]. All else
// is local to a pair, and goes in slices of pairs, in three passes between them.
#include "kernels/ops/trimul/backward.h"

#include "kernels/lib/backward/layers.h"
#include "kernels/lib/backward/schema.h"
#include "kernels/lib/pairformer/schema.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {
namespace {

using backward::GateBackward;
using backward::Tensor;

constexpr backward::Parameters WithBias(int weight) { return {weight, weight + 1}; }

class Backward {
 public:
  explicit Backward(backward::Sequence& s)
      : s_(s),
        p_(ParamsOf(s.problem())),
        product_(pairformer::OptionsOf(s.problem()).product),
        x_(s.Input(kX)),
        d_out_(s.Input(backward::DOutOf(s.problem()))),
        d_update_(UpdateGradient(s, product_)),
        norm_(s, kNormWeight),
        out_norm_(s, kToOutNormWeight),
        projections_(s, product_, Projections()),
        out_gate_(s, product_, {WithBias(kOutGateWeight)}),
        to_out_(s, product_, {WithBias(kToOutWeight)}),
        d_out_logits_(s.Matrix(product_, x_.rows(), p_.gate_after ? p_.d : p_.h)) {}

  void Run() const {
    const Tensor a = Planes();
    const Tensor b = Planes();
    const Tensor t = Planes();
    const Tensor da = Planes();
    s_.InSlices(x_.rows(), [&](int64_t first, int64_t count) { Project(first, count, a, b); });
    s_.Gemm(t, a, b, {.trans_a = p_.incoming, .trans_b = !p_.incoming});
    s_.InSlices(x_.rows(), [&](int64_t first, int64_t count) { OutputSide(first, count, t); });

    // Two gradients take the places of their tensors.
    ContractionBackward(s_, p_.incoming, a, b, t, da);
    const Tensor& db = b;

    std::vector<backward::Parameters> layers = Projections();
    layers.push_back(WithBias(kOutGateWeight));
    const backward::Linear readers(s_, product_, layers);
    s_.InSlices(x_.rows(),
                [&](int64_t first, int64_t count) { InputSide(first, count, da, db, readers); });
  }

 private:
  // The values of a and b, and then their gates' logits.
  static std::vector<backward::Parameters> Projections() {
    return {WithBias(kLeftProjWeight), WithBias(kRightProjWeight), WithBias(kLeftGateWeight),
            WithBias(kRightGateWeight)};
  }

  Tensor Planes() const { return s_.Buffer(product_, {{1, p_.h, p_.batch, p_.n}, p_.n}); }

  // Between planes and a slice's matrix [pairs,H].
  void ToPlanes(const Tensor& planes, int64_t first, const Tensor& slice) const {
    const Tensor columns = planes.AsMatrix(p_.h, x_.rows()).Columns(first, slice.rows());
    s_.Run(slice.lines, backward::Transpose{columns, slice});
  }
  void FromPlanes(const Tensor& slice, const Tensor& planes, int64_t first) const {
    const Tensor columns = planes.AsMatrix(p_.h, x_.rows()).Columns(first, slice.rows());
    s_.Run(slice.lines, backward::Transpose{slice, columns});
  }

  backward::Strided Mask(int64_t first) const {
    return {s_.Input(kMask).tensor, {0, 0, 0, 1}, first, 0};
  }

  void Project(int64_t first, int64_t count, const Tensor& a, const Tensor& b) const {
    const Tensor projected = projections_.Forward(norm_.Forward(x_.Rows(first, count), product_));
    const Tensor gated = s_.Matrix(product_, count, 2 * p_.h);
    s_.Run(gated.lines, pairformer::Combine{gated.lines, gated, projected,
                                            projected.Columns(2 * p_.h, 2 * p_.h), Mask(first)});
    ToPlanes(a, first, gated.Columns(0, p_.h));
    ToPlanes(b, first, gated.Columns(p_.h, p_.h));
  }

  // Replaces the slice's part of t by its gradient.
  void OutputSide(int64_t first, int64_t count, const Tensor& t) const {
    const Tensor logits = out_gate_.Forward(norm_.Forward(x_.Rows(first, count), product_));
    const Tensor sums = s_.Matrix(product_, count, p_.h);
    FromPlanes(sums, t, first);
    const Tensor normal = out_norm_.Forward(sums, product_);
    const Tensor d_value = s_.Buffer(product_, logits.lines);
    GateBackward gate = {.lines = logits.lines,
                         .d_gated = d_update_.Rows(first, count),
                         .value = normal,
                         .logits = logits,
                         .d_value = d_value,
                         .d_logits = d_out_logits_.Rows(first, count)};
    Tensor d_normal = d_value;
    if (p_.gate_after) {
      gate.value = to_out_.Forward(normal);
      s_.Run(gate.lines, gate);
      to_out_.AddWeightGradients(normal, d_value);
      d_normal = to_out_.InputGradient(d_value, DType::kF32);
    } else {
      const Tensor d_update = s_.Staged(d_update_.Rows(first, count), product_);
      const Tensor gated = s_.Buffer(product_, logits.lines);
      gate.d_gated = to_out_.InputGradient(d_update, DType::kF32);
      gate.gated = gated;
      s_.Run(gate.lines, gate);
      to_out_.AddWeightGradients(gated, d_update);
    }
    const Tensor d_sums = s_.Buffer(product_, sums.lines);
    out_norm_.Backward(sums, d_normal, d_sums);
    ToPlanes(t, first, d_sums);
  }

  // `readers` are all five layers that read the normalised x.
  void InputSide(int64_t first, int64_t count, const Tensor& da, const Tensor& db,
                 const backward::Linear& readers) const {
    const int64_t h = p_.h;
    const Tensor x = x_.Rows(first, count);
    const Tensor normal = norm_.Forward(x, product_);
    const Tensor d_projected = s_.Matrix(product_, count, 4 * h + d_out_logits_.width());
    {
      const backward::Sequence::Scope scope(s_);
      const Tensor projected = projections_.Forward(normal);
      const Tensor d_gated = s_.Matrix(product_, count, 2 * h);
      FromPlanes(d_gated.Columns(0, h), da, first);
      FromPlanes(d_gated.Columns(h, h), db, first);
      s_.Run(d_gated.lines, GateBackward{.lines = d_gated.lines,
                                         .d_gated = d_gated,
                                         .value = projected,
                                         .logits = projected.Columns(2 * h, 2 * h),
                                         .factor = Mask(first),
                                         .d_value = d_projected,
                                         .d_logits = d_projected.Columns(2 * h, 2 * h)});
    }
    s_.Copy(d_projected.Columns(4 * h, d_out_logits_.width()), d_out_logits_.Rows(first, count));
    readers.AddWeightGradients(normal, d_projected);
    norm_.Backward(x, readers.InputGradient(d_projected, DType::kF32),
                   s_.Output(backward::kDx).Rows(first, count),
                   p_.residual ? d_out_.Rows(first, count) : Tensor());
  }

  backward::Sequence& s_;
  Params p_;
  DType product_;
  Tensor x_;
  Tensor d_out_;
  Tensor d_update_;
  backward::LayerNorm norm_;
  backward::LayerNorm out_norm_;
  backward::Linear projections_;
  backward::Linear out_gate_;
  backward::Linear to_out_;
  Tensor d_out_logits_;
};

const bool kRegistered = backward::RegisterSequence(
    {"trimul_backward", "Three batched GEMMs, between three passes over slices of the pairs.",
     [](backward::Sequence& s) {
       if (StartSublayer(s)) Backward(s).Run();
     }});

}  // namespace
}  // namespace kernelserve::trimul
