#include "kernels/ops/sample/op.h"

#include <bit>
#include <limits>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/select/rank_key.h"

namespace kernelserve::sample {
namespace {

const char* RangeOf(int input) {
  if (input == kTemperature) return "a finite number, 0 or more";
  return input == kTopK ? "1 or more, or 0 for no limit" : "a probability, from 0 to 1";
}

Status CheckAttr(const Problem& problem, int input, double most) {
  const std::string& name = problem.op->inputs[input].name;
  if (!problem.has_attr(name)) return {};
  if (problem.has_input(input)) {
    return InvalidArgument("'", name,
                           "' is given as an input and as an attribute; expected only one");
  }
  const double value =
      input == kTopK ? static_cast<double>(problem.GetInt(name)) : problem.GetFloat(name);
  if (value >= 0 && value <= most) return {};
  return InvalidArgument("attribute '", name, "' is ", value, "; expected ", RangeOf(input));
}

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  if (logits.rank() == 0 || logits.dim(-1) == 0 || logits.dim(-1) > selection::kMaxLength) {
    return BadInput(problem, kLogits, "[...,V] with V from 1 to 2^31-1");
  }
  const TensorSpec out = {problem.GetDType("out_dtype", DType::kI64),
                          {logits.shape.begin(), logits.shape.end() - 1}};
  for (int input = kSeed; input < kInputs; ++input) {
    if (!problem.has_input(input) || problem.input(input).elements() == 1) continue;
    const Shape shape = WithoutOnes(problem.input(input).shape);
    if (shape == WithoutOnes(out.shape) || shape == Shape{out.elements()}) continue;
    return BadInput(problem, input,
                    "one element, or one for each row: " + ShapeToString(out.shape));
  }
  KS_RETURN_IF_ERROR(CheckAttr(problem, kTemperature, std::numeric_limits<float>::max()));
  KS_RETURN_IF_ERROR(CheckAttr(problem, kTopK, std::numeric_limits<double>::max()));
  KS_RETURN_IF_ERROR(CheckAttr(problem, kTopP, 1));
  return Inferred{.outputs = {out}, .flops = 8 * static_cast<double>(logits.elements())};
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  const int input = static_cast<int>(word.code) - 1;
  if (input == kLogits && word.value == kNoToken) {
    return StrCat("input 'logits' has only -inf in row ", word.position,
                  "; expected at least one finite logit");
  }
  if (input == kLogits) {
    return StrCat("input 'logits' holds NaN or +inf for token ", word.value, " in row ",
                  word.position, "; expected finite logits, or -inf");
  }
  const std::string value = input == kTopK
                                ? StrCat(word.value)
                                : StrCat(std::bit_cast<float>(static_cast<uint32_t>(word.value)));
  return StrCat("input '", problem.op->inputs.at(input).name, "' holds ", value, " for row ",
                word.position, "; expected ", RangeOf(input));
}

InputDef PerRow(const char* name, std::vector<DType> dtypes,
                const char* doc = "In place of the attribute.") {
  return {name, std::move(dtypes), StrCat(doc, " One element, or one for each row."), true};
}

bool HasOneForEachRow(const Problem& problem, int input) {
  const TensorSpec& logits = problem.input(kLogits);
  return problem.input(input).elements() * logits.dim(-1) == logits.elements();
}

// With one seed for all, a row's draw depends on where it stands.
bool DrawsRowsApart(const Problem& problem) {
  return problem.input(kLogits).rank() > 1 &&
         (!problem.has_input(kSeed) ||
          (problem.input(kSeed).rank() > 0 && HasOneForEachRow(problem, kSeed)));
}

RowUse UseOfRows(const Problem& problem, int input) {
  if (input <= kSeed || problem.input(input).elements() > 1) return RowUse::kRows;
  return HasOneForEachRow(problem, input) ? RowUse::kRowsOrOne : RowUse::kWhole;
}

const bool kRegistered = RegisterOp({
    .name = "sample",
    .doc = "Draws a token from each row's softmax, after temperature, top-k and top-p.",
    .inputs = {{"logits", FloatDTypes(), "[...,V]. A token at -inf is never drawn."},
               {"seed", IndexDTypes(), "One element, or one for each row."},
               PerRow("offset", IndexDTypes(), "Gives other draws with the same seed."),
               PerRow("temperature", {DType::kF32}),
               PerRow("top_k", IndexDTypes()),
               PerRow("top_p", {DType::kF32})},
    .outputs = {{"out", "[...]"}},
    .attrs = {{"temperature", AttrType::kFloat, std::nullopt,
               "Divides the logits; 0 takes the largest. By default 1."},
              {"top_k", AttrType::kInt, std::nullopt,
               "Keeps the k largest logits, and their equals. By default 0, which keeps all."},
              {"top_p", AttrType::kFloat, std::nullopt,
               "Then keeps the fewest tokens whose probability reaches this. By default 1."},
              selection::IndexDTypeAttr()},
    .infer = Infer,
    .describe_error = DescribeError,
    .rows = RowRule{{"logits", "seed", "offset", "temperature", "top_k", "top_p"},
                    DrawsRowsApart,
                    "logits of rank 2 or more, and a seed for each row",
                    UseOfRows},
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  Params p = {.rows = problem.output(0).elements(),
              .length = logits.dim(-1),
              .dtype = logits.dtype,
              .out_dtype = problem.output(0).dtype};
  const auto real = [&](const char* attr) {
    return problem.has_attr(attr) ? static_cast<float>(problem.GetFloat(attr)) : 1;
  };
  p.settings[kTemperature].absent = std::bit_cast<int32_t>(real("temperature"));
  p.settings[kTopP].absent = std::bit_cast<int32_t>(real("top_p"));
  if (problem.has_attr("top_k")) p.settings[kTopK].absent = problem.GetInt("top_k");
  p.may_draw = real("temperature") > 0;
  p.may_filter = p.may_draw && (problem.has_input(kTopK) || problem.has_input(kTopP) ||
                                p.settings[kTopK].absent > 0 || real("top_p") < 1);
  for (int input = kSeed; input < kInputs; ++input) {
    if (!problem.has_input(input)) continue;
    const int words = SizeOf(problem.input(input).dtype) / 4;
    p.settings[input] = {true, words, problem.input(input).elements() == 1 ? 0 : words};
  }
  return p;
}

}  // namespace kernelserve::sample
