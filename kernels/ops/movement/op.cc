#include "kernels/ops/movement/op.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/axis.h"
#include "kernels/ops/movement/copy_planner.h"

namespace kernelserve::movement {
namespace {

Status BadList(const Problem& problem, const char* attr, std::string_view expected) {
  return InvalidArgument("attribute '", attr, "' is ", Quote(problem.GetString(attr)),
                         "; expected ", expected);
}

// "2,3", "[2, 3]" or "(2,)".
Result<Shape> ListOf(const Problem& problem, const char* attr) {
  constexpr std::string_view kSeparators = " ,[]()";
  const std::string& text = problem.GetString(attr);
  Shape values;
  for (size_t at = text.find_first_not_of(kSeparators); at != std::string::npos;) {
    const size_t end = std::min(text.find_first_of(kSeparators, at), text.size());
    const auto parsed = std::from_chars(&text[at], text.data() + end, values.emplace_back());
    if (parsed.ec != std::errc() || parsed.ptr != text.data() + end || values.size() > kMaxRank) {
      return BadList(problem, attr, StrCat("up to ", kMaxRank, " integers with commas between"));
    }
    at = text.find_first_not_of(kSeparators, end);
  }
  return values;
}

// For each axis of the output, that of x.
Result<Shape> OrderOf(const Problem& problem) {
  const int rank = problem.input(0).rank();
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (problem.has_attr("perm")) {
    KS_ASSIGN_OR_RETURN(Shape given, ListOf(problem, "perm"));
    for (int64_t& axis : given) axis += axis < 0 ? rank : 0;
    if (std::ranges::is_permutation(given, order)) return given;
    return BadList(problem, "perm", StrCat("each of the ", rank, " axes of 'x' once"));
  }
  KS_ASSIGN_OR_RETURN(const int first, AxisOf(problem, "axis0"));
  KS_ASSIGN_OR_RETURN(const int second, AxisOf(problem, "axis1"));
  std::swap(order[first], order[second]);
  return order;
}

Result<Inferred> InferTranspose(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  KS_ASSIGN_OR_RETURN(Shape shape, OrderOf(problem));
  for (int64_t& axis : shape) axis = x.shape[axis];
  return Inferred{.outputs = {{x.dtype, shape}}};
}

Result<Inferred> InferReshape(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  if (!problem.has_attr("shape")) {
    return InvalidArgument("attribute 'shape' is missing; expected sizes such as '2,-1'");
  }
  TensorSpec out = {x.dtype};
  KS_ASSIGN_OR_RETURN(out.shape, ListOf(problem, "shape"));
  if (const auto free = std::ranges::find(out.shape, -1); free != out.shape.end()) {
    *free = 1;
    *free = out.Validate().ok() && out.elements() > 0 ? x.elements() / out.elements() : -1;
  }
  if (out.Validate().ok() && out.elements() == x.elements()) return Inferred{.outputs = {out}};
  return BadList(problem, "shape",
                 StrCat("sizes, of which one may be -1, that hold the ", x.elements(),
                        " elements of 'x', which is ", x));
}

struct Slice {
  int axis = 0;
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;
};

Result<Slice> SliceOf(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const int axis, AxisOf(problem, "axis"));
  const int64_t size = problem.input(0).dim(axis);
  const int64_t step = problem.GetInt("step");
  if (step < 1) return InvalidArgument("attribute 'step' is ", step, "; expected 1 or more");
  const auto place = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const int64_t start = place(problem.GetInt("start"));
  const int64_t end = problem.has_attr("end") ? place(problem.GetInt("end")) : size;
  const int64_t count = end > start ? (end - start - 1) / step + 1 : 0;
  return Slice{axis, start, count, count > 1 ? step : 1};
}

// The slice is one run of bytes if it is all of x, or if no axis before its own has several
// entries.
std::optional<int64_t> SliceOffset(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  if (problem.output(0) == x) return 0;
  const Slice slice = *SliceOf(problem);
  const AxisView view = AxisView::Of(x.shape, slice.axis, slice.axis + 1);
  if (view.outer != 1 || slice.step != 1) return std::nullopt;
  return slice.start * view.inner * SizeOf(x.dtype);
}

Result<Inferred> InferSlice(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Slice slice, SliceOf(problem));
  TensorSpec out = problem.input(0);
  out.shape[slice.axis] = slice.count;
  return Inferred{.outputs = {out}, .bytes = 2 * static_cast<double>(out.bytes())};
}

Result<Inferred> InferConcat(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const int axis, AxisOf(problem, "axis"));
  TensorSpec out = problem.input(0);
  for (int i = 1; i < kMaxParts; ++i) {
    if (!problem.has_input(i)) continue;
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, i, 0));
    KS_RETURN_IF_ERROR(ExpectRank(problem, i, out.rank(), "that of x0"));
    Shape shape = out.shape;
    shape[axis] = problem.input(i).dim(axis);
    KS_RETURN_IF_ERROR(ExpectShape(problem, i, shape, "that of x0, but along the axis"));
    out.shape[axis] += shape[axis];
  }
  return Inferred{.outputs = {out}};
}

Result<Inferred> InferEmbedding(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, kTable, 2, "[V,D]"));
  TensorSpec out = {problem.input(kTable).dtype, problem.input(kIds).shape};
  out.shape.push_back(problem.input(kTable).dim(1));
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  return Inferred{.outputs = {out},
                  .bytes = static_cast<double>(2 * out.bytes() + problem.input(kIds).bytes())};
}

Result<Inferred> InferGather(const Problem& problem) {
  const TensorSpec& x = problem.input(kTable);
  const TensorSpec& index = problem.input(kIds);
  KS_ASSIGN_OR_RETURN(const int axis, AxisOf(problem, "axis"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kIds, x.rank(), "that of x"));
  for (int i = 0; i < x.rank(); ++i) {
    if (i == axis || index.dim(i) <= x.dim(i)) continue;
    return BadInput(problem, kIds,
                    StrCat("sizes no greater than those of 'x', ", ShapeToString(x.shape),
                           ", but along the axis"));
  }
  const TensorSpec out = {x.dtype, index.shape};
  return Inferred{.outputs = {out}, .bytes = static_cast<double>(2 * out.bytes() + index.bytes())};
}

std::string DescribeBadId(const Problem& problem, const ErrorWord& word) {
  return StrCat("input '", problem.op->inputs[kIds].name, "' holds ", word.value, " at position ",
                word.position, "; expected one of the ", LookupOf(problem).ids.limit,
                problem.has_attr("axis") ? " places along the axis of 'x'" : " rows of 'weight'",
                ", from 0");
}

InputDef AnyTensor(std::string name, const char* doc = "Any shape.", bool optional = false) {
  return {std::move(name), {kAllDTypes.begin(), kAllDTypes.end()}, doc, optional};
}

std::vector<InputDef> Parts() {
  std::vector<InputDef> parts = {AnyTensor("x0")};
  for (int i = 1; i < kMaxParts; ++i) {
    parts.push_back(AnyTensor(StrCat("x", i), "Like x0, but for its size along the axis.", true));
  }
  return parts;
}

AttrDef Axis(const char* name, int64_t usual) {
  return {name, AttrType::kInt, usual, "A negative axis counts from the end."};
}

RowRule RowsAlongLaterAxis(std::vector<std::string> inputs) {
  const auto holds = [](const Problem& problem) {
    const Result<int> axis = AxisOf(problem, "axis");
    return axis.ok() && *axis > 0;
  };
  return {std::move(inputs), holds, "an 'axis' other than the first"};
}

bool StartsWith(const Result<Shape>& list, int64_t first) {
  return list.ok() && !list->empty() && list->front() == first;
}

bool LeavesFirstAxis(const Problem& problem) { return StartsWith(OrderOf(problem), 0); }

bool HasFreeFirstSize(const Problem& problem) {
  return problem.has_attr("shape") && StartsWith(ListOf(problem, "shape"), -1);
}

bool RegisterAll() {
  std::vector<std::string> parts;
  for (const InputDef& part : Parts()) parts.push_back(part.name);
  RegisterOp({
      .name = "transpose",
      .doc = "x with two axes swapped, or with all its axes in another order.",
      .inputs = {AnyTensor("x")},
      .outputs = {{"out", "Dense, in the new order."}},
      .attrs = {Axis("axis0", -2),
                Axis("axis1", -1),
                {"perm", AttrType::kString, std::nullopt,
                 "Instead of the two: x's axis for each axis of out, as in '0,2,1'."}},
      .infer = InferTranspose,
      .rows = RowRule{{"x"}, LeavesFirstAxis, "an order that leaves the first axis first"},
  });
  RegisterOp({
      .name = "reshape",
      .doc = "The elements of x, in the same order, under another shape.",
      .inputs = {AnyTensor("x")},
      .outputs = {{"out", "The new shape."}},
      .attrs = {{"shape", AttrType::kString, std::nullopt,
                 "Required: the sizes, as in '2,-1'. A size of -1 takes what is left."}},
      .infer = InferReshape,
      .view_offset = [](const Problem& /*problem*/) { return std::optional<int64_t>(0); },
      .rows = RowRule{{"x"}, HasFreeFirstSize, "a 'shape' that starts with -1"},
  });
  RegisterOp({
      .name = "slice",
      .doc = "x[start:end:step] along one axis, with Python's rules.",
      .inputs = {AnyTensor("x")},
      .outputs = {{"out", "Like x, but for its size along the axis."}},
      .attrs = {Axis("axis", 0),
                {"start", AttrType::kInt, int64_t{0}, "The first position."},
                {"end", AttrType::kInt, std::nullopt, "One past the last. By default, the size."},
                {"step", AttrType::kInt, int64_t{1}, "1 or more."}},
      .infer = InferSlice,
      .view_offset = SliceOffset,
      .rows = RowsAlongLaterAxis({"x"}),
  });
  RegisterOp({
      .name = "concat",
      .doc = "Joins up to 16 tensors along one axis, in the order of their numbers.",
      .inputs = Parts(),
      .outputs = {{"out", "Like x0, with the sum of the sizes along the axis."}},
      .attrs = {Axis("axis", 0)},
      .infer = InferConcat,
      .rows = RowsAlongLaterAxis(parts),
  });
  RegisterOp({
      .name = "gather",
      .doc = "As torch.gather: for axis 1 of two, out[i,j] = x[i,index[i,j]].",
      .inputs = {AnyTensor("x"), {"index", IndexDTypes(), "As many axes as x."}},
      .outputs = {{"out", "Shaped like index."}},
      .attrs = {Axis("axis", -1)},
      .infer = InferGather,
      .describe_error = DescribeBadId,
      .rows = RowsAlongLaterAxis({"x", "index"}),
  });
  return RegisterOp({
      .name = "embedding",
      .doc = "out = weight[ids]: one row of a table for each id.",
      .inputs = {AnyTensor("weight", "[V,D]"), {"ids", IndexDTypes(), "Any shape; each below V."}},
      .outputs = {{"out", "The shape of ids, then D."}},
      .infer = InferEmbedding,
      .describe_error = DescribeBadId,
      .rows = RowRule{{"ids"}},
  });
}

const bool kRegistered = RegisterAll();

std::vector<Copy> ConcatCopies(const Problem& problem) {
  const int axis = *AxisOf(problem, "axis");
  const TensorSpec& out = problem.output(0);
  const AxisView whole = AxisView::Of(out.shape, axis, axis + 1);
  std::vector<Copy> copies;
  int64_t start = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    if (!problem.has_input(i) || problem.input(i).elements() == 0) continue;
    const int64_t run = problem.input(i).dim(axis) * whole.inner;
    copies.push_back(PlanCopy(
        i, out.dtype, {{whole.outer, {run, whole.length * whole.inner}}, {run}}, {0, start}));
    start += run;
  }
  return copies;
}

}  // namespace

std::vector<Copy> CopiesOf(const Problem& problem) {
  const std::string& op = problem.op->name;
  const TensorSpec& x = problem.input(0);
  if (op == "concat") return ConcatCopies(problem);
  if (op == "reshape") return {PlanCopy(0, x.dtype, {{x.elements()}}, {})};
  const Shape& shape = problem.output(0).shape;
  const auto stride = [](const Shape& of, int64_t axis) {
    return Product(std::span(of).subspan(axis + 1));
  };
  const Shape order = op == "transpose" ? *OrderOf(problem) : Shape();
  std::vector<Copy::Axis> axes;
  for (int i = 0; i < x.rank(); ++i) {
    axes.push_back({shape[i], {stride(x.shape, order.empty() ? i : order[i]), stride(shape, i)}});
  }
  Copy::Offsets start;
  if (op == "slice") {
    const Slice slice = *SliceOf(problem);
    start.from = slice.start * axes[slice.axis].stride.from;
    axes[slice.axis].stride.from *= slice.step;
  }
  return {PlanCopy(0, x.dtype, axes, start)};
}

Lookup LookupOf(const Problem& problem) {
  const TensorSpec& table = problem.input(kTable);
  const TensorSpec& ids = problem.input(kIds);
  if (!problem.has_attr("axis")) {
    const int64_t row_bytes = table.dim(1) * SizeOf(table.dtype);
    const int64_t row_units = std::max<int64_t>(row_bytes / UnitOf(row_bytes), 1);
    return {{ids.elements(), ids.dtype, table.dim(0)},
            {.unit = row_bytes == 0 ? 0 : UnitOf(row_bytes),
             .units = ids.elements() * row_units,
             .axes = {{row_units, {1, 0}}, {ids.elements(), {0, 1}}},
             .rank = 2},
            row_units};
  }
  const int axis = *AxisOf(problem, "axis");
  Lookup lookup = {{ids.elements(), ids.dtype, table.dim(axis)},
                   {.unit = SizeOf(table.dtype), .units = ids.elements(), .rank = 0}};
  Copy::Offsets stride = {1, 1};
  for (int i = table.rank() - 1; i >= 0; --i) {
    if (i == axis) lookup.id_stride = stride.from;
    lookup.walk.axes[lookup.walk.rank++] = {ids.dim(i), {i == axis ? 0 : stride.from, stride.to}};
    stride = {stride.from * table.dim(i), stride.to * ids.dim(i)};
  }
  return lookup;
}

}  // namespace kernelserve::movement
