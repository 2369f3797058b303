#include <algorithm>
#include <array>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::movement {
namespace {

using enum DType;
using Cases = std::vector<Case>;

Shape Coordinates(const Shape& shape, int64_t index) {
  Shape at(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) at[axis] = index % shape[axis];
  return at;
}

double LoadAt(const ReferenceRequest& request, int input, const Shape& at) {
  int64_t index = 0;
  for (size_t axis = 0; axis < at.size(); ++axis) {
    index = index * request.problem.input(input).shape[axis] + at[axis];
  }
  return request.Load(input, index);
}

int64_t AxisAttr(const Problem& problem, const char* attr) {
  return (problem.GetInt(attr) + problem.input(0).rank()) % problem.input(0).rank();
}

double Transposed(const ReferenceRequest& request, Shape at) {
  const Problem& problem = request.problem;
  if (!problem.has_attr("perm")) {
    std::swap(at[AxisAttr(problem, "axis0")], at[AxisAttr(problem, "axis1")]);
    return LoadAt(request, 0, at);
  }
  // The cases write each axis as one digit.
  Shape source(at.size());
  auto next = at.begin();
  for (const char c : problem.GetString("perm")) {
    if (c >= '0' && c <= '9') source[c - '0'] = *next++;
  }
  return LoadAt(request, 0, source);
}

double Sliced(const ReferenceRequest& request, Shape at) {
  const Problem& problem = request.problem;
  const int64_t axis = AxisAttr(problem, "axis");
  int64_t start = problem.GetInt("start");
  if (start < 0) start = std::max<int64_t>(start + problem.input(0).shape[axis], 0);
  at[axis] = start + at[axis] * problem.GetInt("step");
  return LoadAt(request, 0, at);
}

double Joined(const ReferenceRequest& request, Shape at) {
  const int64_t axis = AxisAttr(request.problem, "axis");
  for (int input = 0;; ++input) {
    if (!request.problem.has_input(input)) continue;
    const int64_t size = request.problem.input(input).shape[axis];
    if (at[axis] < size) return LoadAt(request, input, at);
    at[axis] -= size;
  }
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const std::string& op = request.problem.op->name;
  const Shape& shape = request.problem.output(0).shape;
  return ComputeElements(request, [&](int64_t i) {
    if (op == "reshape") return request.Load(0, i);
    if (op == "embedding") {
      const auto id = static_cast<int64_t>(request.Load(1, i / shape.back()));
      return LoadAt(request, 0, {id, i % shape.back()});
    }
    if (op == "gather") {
      Shape at = Coordinates(shape, i);
      at[AxisAttr(request.problem, "axis")] = static_cast<int64_t>(request.Load(1, i));
      return LoadAt(request, 0, at);
    }
    if (op == "transpose") return Transposed(request, Coordinates(shape, i));
    return (op == "slice" ? Sliced : Joined)(request, Coordinates(shape, i));
  });
}

CaseInput Tensor(std::string name, DType dtype, const Shape& shape) {
  const Fill values = Integers(name.back(), 0, 250);
  return {std::move(name), {dtype, shape}, IsFloat(dtype) ? Except(values, {{3, kNaN}}) : values};
}

Case& OnX(Cases& cases, const char* name, DType dtype, const Shape& shape, Attrs attrs = {}) {
  return AddCase(cases, name, {Tensor("x", dtype, shape)}, std::move(attrs));
}

constexpr std::array kEachWidth = {kU8, kBF16, kF32, kI64};

Cases TransposeCases() {
  Cases cases;
  for (const DType dtype : kEachWidth) {
    OnX(cases, "tiles", dtype, {2, 70, 67});
    OnX(cases, "narrow", dtype, {41, 3});
    OnX(cases, "heads", dtype, {2, 9, 10, 4}, {{"axis0", 1}, {"axis1", 2}});
  }
  OnX(cases, "pairs", kBF16, {3, 70, 134});
  OnX(cases, "pairs_reversed", kF16, {10, 3, 66}, {{"perm", "2,1,0"}});
  OnX(cases, "channels_last", kF16, {2, 9, 3, 5}, {{"perm", "(0, 2, 3, 1)"}});
  OnX(cases, "reversed", kF32, {9, 2, 3, 11}, {{"perm", "3,2,1,0"}});
  OnX(cases, "every_axis", kU8, {2, 3, 2, 3, 2, 3, 2, 3}, {{"perm", "7,5,3,1,6,4,2,0"}});
  OnX(cases, "same_axis", kF32, {5, 7}, {{"axis0", 1}});
  OnX(cases, "one_row", kF32, {1, 7});
  OnX(cases, "no_axes", kF32, {}, {{"perm", ""}});
  OnX(cases, "empty", kF32, {3, 0, 5});
  OnX(cases, "vector", kF32, {5}).error = "'axis0' is -2; expected one of the 1 axes of 'x'";
  OnX(cases, "repeated_axis", kF32, {5, 7}, {{"perm", "1,1"}}).error = "each of the 2 axes";
  OnX(cases, "waves", kBF16, {2051, 4099}).tier = Tier::kMedium;
  OnX(cases, "waves_of_pairs", kBF16, {2050, 4098}).tier = Tier::kMedium;
  OnX(cases, "long_pairs", kBF16, {65'538, 32'770}).tier = Tier::kLarge;
  OnX(cases, "long_batch", kF32, {70'001, 9, 8}).tier = Tier::kMedium;
  OnX(cases, "long_offsets", kU8, {65'539, 32'771}).tier = Tier::kLarge;
  return cases;
}

Cases ReshapeCases() {
  Cases cases;
  for (const DType dtype : kEachWidth)
    OnX(cases, "free_size", dtype, {3, 35}, {{"shape", "[-1, 7]"}});
  OnX(cases, "to_scalar", kF32, {1, 1}, {{"shape", "()"}});
  OnX(cases, "empty", kF32, {3, 0}, {{"shape", "0,5"}});
  OnX(cases, "wrong_count", kF32, {3, 4}, {{"shape", "5,-1"}}).error = "hold the 12 elements";
  OnX(cases, "two_free_sizes", kF32, {3, 4}, {{"shape", "-1,-1"}}).error = "one may be -1";
  OnX(cases, "not_numbers", kF32, {3, 4}, {{"shape", "3x4"}}).error = "integers with commas";
  OnX(cases, "no_shape", kF32, {3, 4}).error = "attribute 'shape' is missing";
  OnX(cases, "long_offsets", kU8, {65'539, 32'771}, {{"shape", "-1,65539"}}).tier = Tier::kLarge;
  return cases;
}

Cases SliceCases() {
  Cases cases;
  for (const DType dtype : kEachWidth) {
    OnX(cases, "rows", dtype, {9, 7}, {{"start", 2}, {"end", -1}});
    OnX(cases, "columns", dtype, {3, 9, 48}, {{"axis", -1}, {"start", 16}, {"end", 999}});
    OnX(cases, "steps", dtype, {5, 31}, {{"axis", 1}, {"start", -30}, {"step", 3}});
  }
  OnX(cases, "middle", kF16, {4, 9, 8}, {{"axis", 1}, {"start", -99}, {"step", 2}});
  OnX(cases, "huge_step", kF32, {4, 9}, {{"step", int64_t{1} << 62}});
  OnX(cases, "backwards", kF32, {4, 9}, {{"start", 3}, {"end", 1}});
  OnX(cases, "bad_step", kF32, {4, 9}, {{"step", 0}}).error = "attribute 'step' is 0";
  OnX(cases, "bad_axis", kF32, {4, 9}, {{"axis", 2}}).error = "attribute 'axis' is 2";
  OnX(cases, "waves", kBF16, {2051, 4096}, {{"axis", 1}, {"start", 8}}).tier = Tier::kMedium;
  OnX(cases, "long_offsets", kU8, {65'539, 32'771}, {{"axis", 1}, {"start", 1}}).tier =
      Tier::kLarge;
  return cases;
}

Cases ConcatCases() {
  Cases cases;
  const auto add = [&](const char* name, DType dtype, const std::vector<Shape>& shapes,
                       int axis) -> Case& {
    std::vector<CaseInput> inputs;
    for (const Shape& shape : shapes)
      inputs.push_back(Tensor(StrCat("x", inputs.size()), dtype, shape));
    return AddCase(cases, name, inputs, {{"axis", axis}});
  };
  for (const DType dtype : kEachWidth) {
    add("rows", dtype, {{3, 7}, {0, 7}, {5, 7}}, 0);
    add("columns", dtype, {{9, 16}, {9, 1}, {9, 15}}, -1);
  }
  add("middle", kF16, {{3, 2, 8}, {3, 5, 8}}, 1).inputs[1].name = "x7";
  add("sixteen", kF32, std::vector<Shape>(16, {2, 3}), 1);
  add("single_columns", kI32, {{300, 1}, {300, 1}, {300, 2}}, 1);
  add("alone", kF32, {{2, 3}}, 1);
  add("empty", kF32, {{0, 3}, {0, 2}}, 1);
  add("mismatch", kF32, {{2, 3}, {3, 3}}, 1).error = "input 'x1' is f32[3,3]; expected shape";
  add("waves", kBF16, {{70'001, 64}, {70'001, 24}}, 1).tier = Tier::kMedium;
  add("long_offsets", kU8, {{65'539, 32'768}, {65'539, 16}}, 1).tier = Tier::kLarge;
  return cases;
}

Cases EmbeddingCases() {
  Cases cases;
  const auto add = [&](const char* name, DType dtype, const Shape& table,
                       const Shape& ids) -> Case& {
    return AddCase(
        cases, name,
        {Tensor("weight", dtype, table), {"ids", {kI64, ids}, Integers(1, 0, table[0] - 1)}});
  };
  for (const DType dtype : kEachWidth) add("odd", dtype, {11, 37}, {3, 5});
  add("aligned", kF16, {11, 64}, {70}).inputs[1].spec.dtype = kI32;
  add("one_id", kF32, {11, 5}, {});
  add("no_ids", kF32, {11, 5}, {0});
  add("no_channels", kF32, {11, 0}, {4});
  const auto add_bad = [&](const char* name, const Shape& table, double id, const char* error) {
    Case& bad = add(name, kF32, table, {600});
    bad.inputs[1].fill = Except(Constant(0), {{333, id}});
    bad.error = error;
  };
  add_bad("negative_id", {11, 5}, -1, "holds -1 at position 333");
  add_bad("id_past_table", {11, 5}, 11, "holds 11 at position 333; expected one of the 11 rows");
  add_bad("wrapping_id", {11, 0}, 0x1p32, "holds 4294967296");
  add_bad("no_rows", {0, 5}, 0, "expected one of the 0 rows");
  add("waves", kBF16, {5000, 136}, {70'001}).tier = Tier::kMedium;
  add("long_offsets", kU8, {65'539, 32'784}, {65'539}).tier = Tier::kLarge;
  return cases;
}

Cases GatherCases() {
  Cases cases;
  const auto add = [&](const char* name, DType dtype, const Shape& x, const Shape& index,
                       int axis) -> Case& {
    const int64_t size = x[(axis + x.size()) % x.size()];
    const Fill places = Integers(1, 0, std::max<int64_t>(size - 1, 0));
    return AddCase(cases, name, {Tensor("x", dtype, x), {"index", {kI64, index}, places}},
                   {{"axis", axis}});
  };
  for (const DType dtype : kEachWidth) add("last", dtype, {9, 37}, {9, 50}, -1);
  add("first", kF32, {9, 37}, {20, 37}, 0).inputs[1].spec.dtype = kI32;
  add("corner", kF16, {4, 5, 6, 7}, {3, 9, 1, 6}, 1);
  add("one_each", kI32, {33, 100}, {33, 1}, 1);
  add("vector", kF32, {5}, {300}, 0);
  add("empty", kF32, {3, 0}, {3, 0}, 1);
  add("too_wide", kF32, {3, 4}, {4, 4}, 1).error = "expected sizes no greater than those of 'x'";
  add("wrong_rank", kF32, {3, 4}, {3}, 0).error = "input 'index' is i64[3]";
  add("no_places", kF32, {3, 0}, {3, 1}, 1).error = "expected one of the 0 places";
  for (const int id : {-1, 4}) {
    Case& bad = add(id < 0 ? "negative" : "past_the_end", kF32, {300, 4}, {300, 2}, 1);
    bad.inputs[1].fill = Except(Constant(0), {{333, id}});
    bad.error = StrCat("input 'index' holds ", id, " at position 333");
  }
  add("waves", kBF16, {70'001, 100}, {70'001, 70}, 1).tier = Tier::kMedium;
  add("long_offsets", kU8, {65'539, 32'771}, {65'539, 3}, 1).tier = Tier::kLarge;
  return cases;
}

bool Register(const char* op, Cases (*cases)()) {
  return RegisterSuite({op, cases, Reference, [](const Problem&) { return Tolerance(); }});
}

const bool kRegistered = Register("transpose", TransposeCases) &&
                         Register("reshape", ReshapeCases) && Register("slice", SliceCases) &&
                         Register("concat", ConcatCases) && Register("embedding", EmbeddingCases) &&
                         Register("gather", GatherCases);

}  // namespace
}  // namespace kernelserve::movement
