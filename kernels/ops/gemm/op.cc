#include "kernels/ops/gemm/op.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::gemm {
namespace {

// In the order of Activation.
std::vector<std::string> ActivationNames() { return {"none", "relu", "gelu", "gelu_tanh", "silu"}; }

std::span<const int64_t> BatchOf(const TensorSpec& spec) {
  return std::span(spec.shape).first(spec.shape.size() - 2);
}

// The shape of one entry of an indexed c.
std::span<const int64_t> EntryOf(const TensorSpec& c) { return std::span(c.shape).subspan(1); }

int64_t InnerSize(const Problem& problem) {
  return problem.input(kA).dim(problem.GetBool("trans_a") ? -2 : -1);
}

Result<Shape> OutputShape(const Problem& problem) {
  const TensorSpec& a = problem.input(kA);
  const TensorSpec& b = problem.input(kB);
  const bool trans_a = problem.GetBool("trans_a");
  const bool trans_b = problem.GetBool("trans_b");
  const char* b_meaning = trans_b ? "[...,N,K]" : "[...,K,N]";
  if (a.rank() < 2) {
    return BadInput(problem, kA, StrCat("rank 2 or more, ", trans_a ? "[...,K,M]" : "[...,M,K]"));
  }
  if (b.rank() < 2) return BadInput(problem, kB, StrCat("rank 2 or more, ", b_meaning));
  if (const int64_t k = InnerSize(problem); b.dim(trans_b ? -1 : -2) != k) {
    const bool fits_transposed = b.dim(trans_b ? -2 : -1) == k;
    return BadInput(problem, kB,
                    StrCat(b_meaning, " with K = ", k, ", as 'a' is ", a,
                           fits_transposed ? " (is trans_b set as intended?)" : ""));
  }
  std::optional<Shape> shape = BroadcastShapes(BatchOf(a), BatchOf(b));
  if (!shape) {
    return BadInput(
        problem, kB,
        StrCat("batch sizes that broadcast with those of 'a', ", ShapeToString(BatchOf(a))));
  }
  shape->push_back(a.dim(trans_a ? -1 : -2));
  shape->push_back(b.dim(trans_b ? -2 : -1));
  return *std::move(shape);
}

Status CheckAddend(const Problem& problem, const TensorSpec& out) {
  if (!problem.has_input(kCIndex)) return ExpectBroadcastsTo(problem, kC, out.shape, "[...,M,N]");
  if (!problem.has_input(kC)) return InvalidArgument("input 'c_index' needs input 'c'");
  const Shape batch(out.shape.begin(), out.shape.end() - 2);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kCIndex, batch, "[B]"));
  const TensorSpec& c = problem.input(kC);
  const Shape matrix = {out.dim(-2), out.dim(-1)};
  if (c.rank() >= 1 && BroadcastShapes(EntryOf(c), matrix) == matrix) return {};
  return BadInput(problem, kC,
                  StrCat("with 'c_index', a stack [U,...] of entries that broadcast to [M,N] = ",
                         ShapeToString(matrix)));
}

Result<Inferred> InferFloating(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kB, kA));
  TensorSpec out = {.dtype = problem.GetDType("out_dtype", problem.input(kA).dtype)};
  KS_ASSIGN_OR_RETURN(out.shape, OutputShape(problem));
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  KS_RETURN_IF_ERROR(CheckAddend(problem, out));
  KS_RETURN_IF_ERROR(ExpectBroadcastsTo(problem, kY, out.shape, "[...,M,N]"));
  const double flops =
      2 * static_cast<double>(out.elements()) * static_cast<double>(InnerSize(problem));
  return Inferred{.outputs = {out}, .flops = flops};
}

// A quantised b is a linear layer's weight, with a bias or a residual at most.
Status CheckLinear(const Problem& problem) {
  if (problem.GetBool("trans_b") && !problem.GetBool("trans_a") && problem.GetFloat("alpha") == 1 &&
      problem.GetFloat("beta") == 1 && problem.GetString("activation") == "none" &&
      !problem.has_input(kCIndex) && !problem.has_input(kY)) {
    return {};
  }
  return InvalidArgument(
      "a quantised 'b' needs trans_b, and takes no trans_a, alpha, beta, activation, 'c_index' or "
      "'y'");
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(quantized::CheckPrecision(problem, kBScale));
  if (!problem.has_input(kBScale) && IsFloat(problem.input(kB).dtype))
    return InferFloating(problem);
  KS_ASSIGN_OR_RETURN(const Problem floating, quantized::Dequantized(problem, kB, kBScale, 2));
  KS_RETURN_IF_ERROR(CheckLinear(problem));
  KS_ASSIGN_OR_RETURN(Inferred inferred, InferFloating(floating));
  const Shape& out = inferred.outputs[0].shape;
  if (problem.has_input(kC) && problem.input(kC).shape != Shape{out.back()}) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, kC, out, "with a quantised 'b', [N] or [...,M,N]"));
  }
  return inferred;
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  return StrCat("input 'c_index' holds ", word.value, " at position ", word.position,
                "; expected an index into the ", problem.input(kC).dim(0), " entries of 'c'");
}

// Element strides of a, b, c and y along each of the output's axes.
using AxisStrides = std::array<Shape, 4>;

AxisStrides StridesAlongOutput(const Problem& problem) {
  const Shape& out = problem.output(0).shape;
  const auto strides_of = [&](int input) {
    if (!problem.has_input(input)) return Shape(out.size(), 0);
    const TensorSpec& spec = problem.input(input);
    const bool indexed = input == kC && problem.has_input(kCIndex);
    return BroadcastStrides(indexed ? EntryOf(spec) : spec.shape, out);
  };
  return {strides_of(kA), strides_of(kB), strides_of(kC), strides_of(kY)};
}

void MergeBatchAxes(std::span<const int64_t> sizes, const AxisStrides& along, Params& params) {
  const std::array targets = {&params.a, &params.b, &params.c, &params.y};
  int rank = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    bool merges = rank > 0;
    for (size_t i = 0; merges && i < targets.size(); ++i) {
      merges = targets[i]->batch[rank - 1] == along[i][axis] * sizes[axis];
    }
    if (!merges) params.batch_shape[rank++] = 1;
    params.batch_shape[rank - 1] *= sizes[axis];
    for (size_t i = 0; i < targets.size(); ++i) targets[i]->batch[rank - 1] = along[i][axis];
  }
  params.batch_rank = std::max(rank, 1);
}

void SetStrides(const Problem& problem, Params& params) {
  const AxisStrides along = StridesAlongOutput(problem);
  MergeBatchAxes(BatchOf(problem.output(0)), along, params);
  params.a.row = params.trans_a ? 1 : params.k;
  params.a.column = params.trans_a ? params.m : 1;
  params.b.row = params.trans_b ? 1 : params.n;
  params.b.column = params.trans_b ? params.k : 1;
  const size_t last = problem.output(0).shape.size() - 1;
  params.c.row = along[2][last - 1];
  params.c.column = along[2][last];
  params.y.row = along[3][last - 1];
  params.y.column = along[3][last];
}

Activation ActivationOf(const Problem& problem) {
  const std::vector<std::string> names = ActivationNames();
  return static_cast<Activation>(std::ranges::find(names, problem.GetString("activation")) -
                                 names.begin());
}

// The rows are those of the first batch axis, or without one those of a.
RowUse UseOfRows(const Problem& problem, int input) {
  const bool has_batch = problem.output(0).rank() > 2;
  if (input == kCIndex || (input == kA && !has_batch)) return RowUse::kRows;
  // A quantised b is one matrix, though in MXFP4 it has three axes.
  if (input == kB && (!has_batch || problem.has_input(kBScale))) return RowUse::kWhole;
  if (input == kC && problem.has_input(kCIndex)) return RowUse::kWhole;
  return BroadcastUse(problem, input);
}

// Without batch axes, the entry that c_index picks may hold a row for each place in a.
bool HasRows(const Problem& problem) {
  return problem.input(kA).rank() > 2 ||
         !(problem.GetBool("trans_a") || problem.has_input(kCIndex));
}

const bool kRegistered = RegisterOp({
    .name = "gemm",
    .doc = "Batched matrix product with a fused epilogue: x = activation(alpha*a*b + beta*c), "
           "and out = x, or x*(1+y) when y is given.",
    .inputs =
        {
            {"a", FloatDTypes(), "[...,M,K], or [...,K,M] with trans_a. Batch axes broadcast."},
            {"b", quantized::WeightDTypes(),
             "[...,K,N], or [...,N,K] with trans_b. In the dtype of a, or quantised."},
            {"c", FloatDTypes(), "Broadcasts to [...,M,N], so [N] is a bias.", true},
            {"c_index", IndexDTypes(), "[B]: batch i adds c[c_index[i]].", true},
            {"y", FloatDTypes(), "Broadcasts to [...,M,N].", true},
            {"b_scale", quantized::ScaleDTypes(), "The scales of a b in block-scaled FP8 or MXFP4.",
             true},
        },
    .outputs = {{"out", "[...,M,N]"}},
    .attrs =
        {
            {"trans_a", AttrType::kBool, false, "a is stored as [...,K,M]."},
            {"trans_b", AttrType::kBool, false, "b is stored as [...,N,K], like a linear layer."},
            {"alpha", AttrType::kFloat, 1.0, "Scales the product."},
            {"beta", AttrType::kFloat, 1.0, "Scales c. With 0, c is not read."},
            {"activation", AttrType::kString, "none", "gelu is the erf form.", ActivationNames()},
            {"precision",
             AttrType::kString,
             "exact",
             "tf32 lets a kernel shorten f32 operands to 11 significant bits. With a b in "
             "block-scaled FP8, fp8 also quantises each 128 values of a row of a.",
             {"exact", "tf32", "fp8"}},
            OutDTypeAttr("By default, the dtype of a."),
        },
    .infer = Infer,
    .describe_error = DescribeError,
    .checks_only_indices = true,
    .rows = RowRule{{"a", "b", "c", "c_index", "y"},
                    HasRows,
                    "batch axes in 'a', or neither 'trans_a' nor 'c_index'",
                    UseOfRows},
});

}  // namespace

quantized::Gemm QuantizedOf(const Problem& problem) {
  const Params p = ParamsOf(problem);
  return {.shape = {.groups = 1,
                    .rows = p.batch * p.m,
                    .n = p.n,
                    .k = p.k,
                    .dtype = p.dtype,
                    .out_dtype = p.out_dtype},
          .format = quantized::FormatOf(problem, kBScale),
          .rounds_x = quantized::RoundsActivations(problem),
          .scales = kBScale,
          .addend = p.has_c ? int{kC} : quantized::Gemm::kAbsent,
          .addend_dtype = p.c_dtype,
          .addend_pitch = p.has_c && problem.input(kC).rank() > 1 ? p.n : 0};
}

Params ParamsOf(const Problem& problem) {
  if (problem.has_input(kBScale)) return ParamsOf(*quantized::Dequantized(problem, kB, kBScale, 2));
  const TensorSpec& out = problem.output(0);
  const DType dtype = problem.input(kA).dtype;
  Params params = {
      .batch = Product(BatchOf(out)),
      .m = out.dim(-2),
      .n = out.dim(-1),
      .k = InnerSize(problem),
      .dtype = dtype,
      .out_dtype = out.dtype,
      .c_dtype = problem.has_input(kC) ? problem.input(kC).dtype : dtype,
      .y_dtype = problem.has_input(kY) ? problem.input(kY).dtype : dtype,
      .alpha = static_cast<float>(problem.GetFloat("alpha")),
      .beta = static_cast<float>(problem.GetFloat("beta")),
      .activation = ActivationOf(problem),
      .trans_a = problem.GetBool("trans_a"),
      .trans_b = problem.GetBool("trans_b"),
      .allow_tf32 = dtype == DType::kF32 && problem.GetString("precision") == "tf32",
      .has_c = problem.has_input(kC) && problem.GetFloat("beta") != 0,
      .has_c_index = problem.has_input(kCIndex),
      .has_y = problem.has_input(kY),
  };
  if (params.has_c_index) {
    params.c_entries = problem.input(kC).dim(0);
    params.c_entry_stride = Product(EntryOf(problem.input(kC)));
    params.index_dtype = problem.input(kCIndex).dtype;
  }
  SetStrides(problem, params);
  return params;
}

Params FoldBatchIntoRows(Params params) {
  const auto rows_are_even = [&](const Strides& strides) {
    return params.m == 1 || strides.batch[0] == params.m * strides.row;
  };
  if (params.batch <= 1 || params.batch_rank != 1 || params.trans_a || params.has_c_index ||
      params.b.batch[0] != 0 || params.a.batch[0] != params.m * params.k ||
      !rows_are_even(params.c) || !rows_are_even(params.y)) {
    return params;
  }
  for (Strides* strides : {&params.a, &params.c, &params.y}) {
    if (params.m == 1) strides->row = strides->batch[0];
    strides->batch[0] = 0;
  }
  params.m *= std::exchange(params.batch, 1);
  params.batch_shape[0] = 1;
  return params;
}

}  // namespace kernelserve::gemm
