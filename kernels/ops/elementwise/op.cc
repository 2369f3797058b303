#include "kernels/ops/elementwise/op.h"

#include <algorithm>
#include <limits>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"
#include "kernels/ops/elementwise/exact.h"

namespace kernelserve::elementwise {
namespace {

using enum Function;

struct Named {
  std::string_view name;
  Function function;
  const char* formula = "";
  std::vector<DType> (*dtypes)() = FloatDTypes;
};

std::vector<DType> NumberDTypes() {
  return {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64};
}

constexpr auto kBinary = std::to_array<Named>({
    {"add", kAdd, "a + b", NumberDTypes},
    {"sub", kSub, "a - b", NumberDTypes},
    {"mul", kMul, "a * b", NumberDTypes},
    {"div", kDiv, "a / b"},
    {"pow", kPow, "a to the power b"},
    {"minimum", kMinimum, "the lesser of a and b", NumberDTypes},
    {"maximum", kMaximum, "the greater of a and b", NumberDTypes},
    {"floor_div", kFloorDiv, "a / b, rounded down", IndexDTypes},
    {"remainder", kRemainder, "a - b * floor_div(a, b)", IndexDTypes},
    {"equal", kEqual, "whether a == b", MaskDTypes},
    {"less", kLess, "whether a < b", MaskDTypes},
});

// Each of these has a schema of its own.
constexpr auto kOthers =
    std::to_array<Named>({{"isin", kIsIn}, {"where", kWhere}, {"clamp", kClamp}});

constexpr auto kUnary = std::to_array<Named>({
    {"exp", kExp, "e to the power x"},
    {"log", kLog, "the natural logarithm of x"},
    {"sqrt", kSqrt, "the square root of x"},
    {"relu", kRelu, "max(x, 0)"},
    {"sigmoid", kSigmoid, "1 / (1 + exp(-x))"},
    {"tanh", kTanh, "tanh(x)"},
    {"gelu", kGelu, "x * (1 + erf(x / sqrt(2))) / 2"},
    {"silu", kSilu, "x * sigmoid(x)"},
});

constexpr auto kBackward = std::to_array<Named>({{"relu", kReluBackward},
                                                 {"gelu", kGeluBackward},
                                                 {"gelu_tanh", kGeluTanhBackward},
                                                 {"silu", kSiluBackward},
                                                 {"sigmoid", kSigmoidBackward},
                                                 {"tanh", kTanhBackward}});

Function Find(std::span<const Named> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named::name);
  return found == table.end() ? kIdentity : found->function;
}

Function FunctionOf(const Problem& problem) {
  if (problem.has_attr("activation")) return Find(kBackward, problem.GetString("activation"));
  for (const auto table : std::initializer_list<std::span<const Named>>{kBinary, kUnary, kOthers}) {
    if (const Function found = Find(table, problem.op->name); found != kIdentity) return found;
  }
  return kIdentity;
}

bool Compares(Function function) {
  return function == kEqual || function == kLess || function == kIsIn;
}

Status Require(const Problem& problem, const char* attr, std::string_view expected) {
  if (problem.has_attr(attr)) return {};
  return InvalidArgument("attribute '", attr, "' is missing; expected ", expected);
}

// From 0 to `most`. It passes when the attribute is absent.
Status ExpectUpTo(const Problem& problem, const char* attr, double most, const char* expected) {
  if (!problem.has_attr(attr)) return {};
  const double value = problem.GetFloat(attr);
  if (value >= 0 && value <= most) return {};
  return InvalidArgument("attribute '", attr, "' is ", value, "; expected ", expected);
}

Status CheckDropout(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectUpTo(problem, "p", 1, "a probability, from 0 to 1"));
  if (problem.has_input(kSeedInput)) {
    if (problem.has_attr("seed")) {
      return InvalidArgument("'seed' is given as an input and as an attribute; expected only one");
    }
    if (problem.input(kSeedInput).elements() == 1) return {};
    return BadInput(problem, kSeedInput, "one element");
  }
  const double p = problem.GetFloat("p");
  if (problem.has_attr("seed") || !problem.GetBool("training") || p == 0 || p == 1) return {};
  return InvalidArgument(
      "'seed' is missing; pass it as an attribute or as an input. The same seed always drops the "
      "same elements, so give each step and layer its own");
}

Status CheckBounds(const Problem& problem) {
  if (!problem.has_attr("max")) KS_RETURN_IF_ERROR(Require(problem, "min", "it, 'max' or both"));
  const DType dtype = problem.input(0).dtype;
  // A number as large as 2^53 may have been rounded on its way here.
  const double least = dtype == DType::kI32 ? -0x1p31 : 1 - 0x1p53;
  const double most = dtype == DType::kI32 ? 0x1p31 - 1 : 0x1p53 - 1;
  for (const char* attr : {"min", "max"}) {
    if (IsFloat(dtype) || !problem.has_attr(attr)) continue;
    const double bound = problem.GetFloat(attr);
    if (bound == std::trunc(bound) && bound >= least && bound <= most) continue;
    return InvalidArgument("attribute '", attr, "' is ", bound, "; expected a whole number from ",
                           static_cast<int64_t>(least), " to ", static_cast<int64_t>(most),
                           ", as 'x' is ", dtype);
  }
  return {};
}

// `operand` is the input whose dtype the result has by default.
Result<DType> OutDTypeOf(const Problem& problem, int operand) {
  const Function function = FunctionOf(problem);
  const DType dtype = problem.input(operand).dtype;
  if (problem.has_attr("out_dtype") && !IsFloat(dtype) && function != kIdentity) {
    return BadInput(problem, operand, "a floating dtype, as 'out_dtype' is given; use cast");
  }
  return Compares(function) ? DType::kBool : problem.GetDType("out_dtype", dtype);
}

Result<Inferred> InferLikeX(const Problem& problem) {
  const std::string& op = problem.op->name;
  const TensorSpec& x = problem.input(0);
  if (op == "cast") KS_RETURN_IF_ERROR(Require(problem, "out_dtype", "the dtype to cast to"));
  if (op == "activation_backward") {
    KS_RETURN_IF_ERROR(Require(problem, "activation", "the function to differentiate"));
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, 1, 0));
    KS_RETURN_IF_ERROR(ExpectShape(problem, 1, x.shape, "that of x"));
  }
  if (op == "dropout") KS_RETURN_IF_ERROR(CheckDropout(problem));
  if (op == "clamp") KS_RETURN_IF_ERROR(CheckBounds(problem));
  KS_ASSIGN_OR_RETURN(const DType dtype, OutDTypeOf(problem, 0));
  const double each = op == "isin" ? static_cast<double>(problem.input(1).elements()) + 1 : 1;
  return Inferred{.outputs = {{dtype, x.shape}}, .flops = each * static_cast<double>(x.elements())};
}

// The last two inputs are a and b.
Result<Inferred> InferBroadcast(const Problem& problem) {
  const int b = static_cast<int>(problem.inputs.size()) - 1;
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, b, b - 1));
  TensorSpec out = problem.input(0);
  KS_ASSIGN_OR_RETURN(out.dtype, OutDTypeOf(problem, b - 1));
  for (int i = 1; i <= b; ++i) {
    const std::optional<Shape> shape = BroadcastShapes(out.shape, problem.input(i).shape);
    if (!shape) {
      return BadInput(problem, i,
                      StrCat("a shape that broadcasts with that of '", problem.op->inputs[0].name,
                             i == 2 ? "' and 'a', " : "', ", ShapeToString(out.shape)));
    }
    out.shape = *shape;
  }
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  return Inferred{.outputs = {out}, .flops = static_cast<double>(out.elements())};
}

bool RegisterOnX(OpDef op) {
  if (op.inputs.empty()) op.inputs = {{"x", FloatDTypes(), "Any shape."}};
  op.outputs = {{"out", "Shaped like x."}};
  op.infer = InferLikeX;
  // What dropout drops depends on where an element stands.
  if (op.name != "dropout") op.rows = RowRule{{"x", "d_out"}};
  return RegisterOp(std::move(op));
}

std::string DescribeZeroDivisor(const Problem& /*problem*/, const ErrorWord& word) {
  return StrCat("input 'b' holds 0 at position ", word.position,
                "; an integer cannot be divided by zero");
}

OpDef BroadcastOp(std::string_view name, const char* formula, const std::vector<DType>& dtypes) {
  return {.name = std::string(name),
          .doc = StrCat("out = ", formula, ", with NumPy's broadcasting."),
          .inputs = {{"a", dtypes, "Any shape."},
                     {"b", dtypes, "The dtype of a, and a shape that broadcasts with it."}},
          .outputs = {{"out", "The broadcast shape."}},
          .infer = InferBroadcast,
          .rows = RowRule{.inputs = {"condition", "a", "b"}, .use = BroadcastUse}};
}

void RegisterBroadcasting() {
  for (const Named& binary : kBinary) {
    OpDef op = BroadcastOp(binary.name, binary.formula, binary.dtypes());
    if (binary.function == kFloorDiv || binary.function == kRemainder) {
      op.describe_error = DescribeZeroDivisor;
    } else if (!Compares(binary.function)) {
      op.attrs = {OutDTypeAttr()};
    }
    RegisterOp(std::move(op));
  }
  OpDef where = BroadcastOp("where", "a where the condition holds and b elsewhere",
                            {kAllDTypes.begin(), kAllDTypes.end()});
  where.inputs.insert(where.inputs.begin(), {"condition", {DType::kBool}, "Any shape."});
  RegisterOp(std::move(where));
}

bool RegisterPointwise() {
  for (const Named& unary : kUnary) {
    OpDef op = {.name = std::string(unary.name),
                .doc = StrCat("out = ", unary.formula, "."),
                .attrs = {OutDTypeAttr()}};
    if (unary.function == kGelu) {
      op.attrs.push_back({"approximate",
                          AttrType::kString,
                          "none",
                          "tanh gives the tanh form.",
                          {"none", "tanh"}});
    }
    RegisterOnX(std::move(op));
  }
  AttrDef to = {"out_dtype", AttrType::kDType, std::nullopt, "Required: the dtype of out."};
  for (const DType dtype : MaskDTypes()) to.choices.emplace_back(DTypeName(dtype));
  AttrDef activation = {"activation", AttrType::kString, std::nullopt, "Required: the function f."};
  for (const Named& backward : kBackward) activation.choices.emplace_back(backward.name);
  RegisterOnX({.name = "cast",
               .doc = "x in another dtype.",
               .inputs = {{"x", MaskDTypes(), "Any shape."}},
               .attrs = {to}});
  RegisterOnX({.name = "clamp",
               .doc = "out = minimum(maximum(x, min), max).",
               .inputs = {{"x", NumberDTypes(), "Any shape."}},
               .attrs = {{"min", AttrType::kFloat, std::nullopt, "By default, no lower bound."},
                         {"max", AttrType::kFloat, std::nullopt, "By default, no upper bound."},
                         OutDTypeAttr()}});
  RegisterOnX(
      {.name = "isin",
       .doc = "Whether each element of x is one of the values.",
       .inputs = {{"x", IndexDTypes(), "Any shape."},
                  {"values", IndexDTypes(), "Any shape. Each is compared with all of x."}}});
  RegisterOnX({.name = "activation_backward",
               .doc = "The gradient of an activation's input: out = d_out * f'(x).",
               .inputs = {{"x", FloatDTypes(), "The activation's input."},
                          {"d_out", FloatDTypes(), "The gradient of its output, like x."}},
               .attrs = {activation}});
  return RegisterOnX(
      {.name = "dropout",
       .doc = "Zeroes each element with probability p, and divides the others by 1 - p.",
       .inputs = {{"x", FloatDTypes(), "Any shape."},
                  {"seed", IndexDTypes(), "One element, in place of the attribute.", true}},
       .attrs = {{"p", AttrType::kFloat, 0.5, "From 0 to 1."},
                 {"seed", AttrType::kInt, std::nullopt,
                  "Needed in training, unless it is an input. Change it at each step."},
                 {"training", AttrType::kBool, true, "False copies x."}}});
}

Result<Inferred> InferUpdate(const Problem& problem) {
  const TensorSpec& param = problem.input(kParam);
  double bytes = 0;
  for (int i = 0; i < std::ssize(problem.inputs); ++i) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, i, param.shape, "that of param"));
    if (problem.has_input(i)) bytes += (i == kGrad ? 1.0 : 2.0) * problem.input(i).bytes();
  }
  for (const char* attr : {"lr", "momentum", "weight_decay", "eps"}) {
    KS_RETURN_IF_ERROR(
        ExpectUpTo(problem, attr, std::numeric_limits<float>::max(), "a finite f32, 0 or more"));
  }
  for (const char* attr : {"beta1", "beta2"}) {
    KS_RETURN_IF_ERROR(ExpectUpTo(problem, attr, std::nextafter(1.0, 0.0), "0 or more, below 1"));
  }
  if (problem.op->name == "adam_step") {
    KS_RETURN_IF_ERROR(Require(problem, "step", "the number of this step, from 1"));
    if (const int64_t step = problem.GetInt("step"); step < 1) {
      return InvalidArgument("attribute 'step' is ", step, "; expected 1 or more");
    }
  } else if (!problem.has_input(kFirstMoment) &&
             (problem.GetFloat("momentum") != 0 || problem.GetBool("nesterov"))) {
    return InvalidArgument("input 'momentum_buffer' is missing; momentum and nesterov need it");
  }
  return Inferred{.flops = 4 * static_cast<double>(param.elements()), .bytes = bytes};
}

InputDef State(const char* name, const char* doc, bool optional = false) {
  return {name, FloatDTypes(), StrCat(doc, ", shaped like param. Start it at zero."), optional,
          true};
}

bool RegisterUpdate(OpDef op) {
  op.inputs.insert(op.inputs.begin(), {{"param", FloatDTypes(), "Any shape.", false, true},
                                       {"grad", FloatDTypes(), "Shaped like param."}});
  op.attrs.insert(op.attrs.begin(),
                  {{"lr", AttrType::kFloat, 1e-3, "The learning rate."},
                   {"weight_decay", AttrType::kFloat, 0.0, "Adds this times param to grad."}});
  op.infer = InferUpdate;
  return RegisterOp(std::move(op));
}

bool RegisterAll() {
  RegisterBroadcasting();
  RegisterPointwise();
  RegisterUpdate({
      .name = "sgd_step",
      .doc = "One step of torch.optim.SGD, in place.",
      .inputs = {State("momentum_buffer", "The running gradient", true)},
      .attrs = {{"momentum", AttrType::kFloat, 0.0, "Needs momentum_buffer."},
                {"nesterov", AttrType::kBool, false, "Nesterov's form of momentum."}},
  });
  return RegisterUpdate({
      .name = "adam_step",
      .doc = "One step of torch.optim.Adam or AdamW, in place.",
      .inputs = {State("exp_avg", "The running gradient"),
                 State("exp_avg_sq", "The running square of the gradient")},
      .attrs = {{"step", AttrType::kInt, std::nullopt, "Required: this step's number, from 1."},
                {"beta1", AttrType::kFloat, 0.9, "The decay of exp_avg."},
                {"beta2", AttrType::kFloat, 0.999, "The decay of exp_avg_sq."},
                {"eps", AttrType::kFloat, 1e-8, "Added to the denominator."},
                {"decoupled_weight_decay", AttrType::kBool, false,
                 "AdamW: weight_decay shrinks param, and leaves grad alone."}},
  });
}

const bool kRegistered = RegisterAll();

// For an operator on x alone.
BroadcastLayout FlatLayoutOf(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  return {.axes = {{x.elements()}},
          .elements = x.elements(),
          .dtype = x.dtype,
          .out_dtype = problem.output(0).dtype};
}

}  // namespace

Pointwise PointwiseOf(const Problem& problem) {
  const std::string& op = problem.op->name;
  if (problem.inputs.size() == 2 && op != "dropout") {
    return {.function = FunctionOf(problem),
            .b_source = Pointwise::SourceOfB::kInput,
            .layout = BroadcastLayoutOf(problem)};
  }
  Pointwise p = {.function = FunctionOf(problem), .layout = FlatLayoutOf(problem)};
  if (problem.has_attr("min")) p.bounds.low = static_cast<float>(problem.GetFloat("min"));
  if (problem.has_attr("max")) p.bounds.high = static_cast<float>(problem.GetFloat("max"));
  if (op == "gelu" && problem.GetString("approximate") == "tanh") p.function = kGeluTanh;
  if (op == "dropout" && problem.GetBool("training")) {
    const double chance = problem.GetFloat("p");
    p.function = kMul;
    p.b_source = Pointwise::SourceOfB::kDropout;
    p.dropout = {.threshold = static_cast<uint64_t>(std::ceil(chance * 0x1p32)),
                 .scale = chance == 1 ? 0 : static_cast<float>(1 / (1 - chance))};
    if (problem.has_attr("seed")) p.dropout.seed = static_cast<uint64_t>(problem.GetInt("seed"));
    if (problem.has_input(kSeedInput)) p.dropout.seed_dtype = problem.input(kSeedInput).dtype;
  }
  return p;
}

bool IsExact(const Problem& problem) {
  return problem.op->name != "cast" &&
         !(IsFloat(problem.input(0).dtype) && IsFloat(problem.output(0).dtype));
}

Exact ExactOf(const Problem& problem) {
  Exact e = {.function = FunctionOf(problem), .out_size = SizeOf(problem.output(0).dtype)};
  const int inputs = static_cast<int>(problem.inputs.size());
  for (int i = 0; i < inputs; ++i) e.sizes[i] = SizeOf(problem.input(i).dtype);
  e.operands = e.function == kIsIn ? 1 : inputs;
  e.layout = e.operands == 1 ? FlatLayoutOf(problem) : BroadcastLayoutOf(problem);
  if (e.function == kIsIn) e.candidates = problem.input(1).elements();
  if (problem.has_attr("min")) e.low = static_cast<int64_t>(problem.GetFloat("min"));
  if (problem.has_attr("max")) e.high = static_cast<int64_t>(problem.GetFloat("max"));
  if (e.layout.dtype == DType::kF32) e.infinity = 0x7f800000;
  if (e.layout.dtype == DType::kBF16) e.infinity = 0x7f80;
  if (e.layout.dtype == DType::kF16) e.infinity = 0x7c00;
  return e;
}

Update UpdateOf(const Problem& problem) {
  Update u = {.elements = problem.input(kParam).elements()};
  for (const auto& input : problem.inputs) {
    if (input) u.dtypes[u.inputs++] = input->dtype;
  }
  const double rate = problem.GetFloat("lr");
  const double decay = problem.GetFloat("weight_decay");
  u.lr = static_cast<float>(rate);
  u.weight_decay = static_cast<float>(decay);
  if (problem.op->name == "sgd_step") {
    u.momentum = static_cast<float>(problem.GetFloat("momentum"));
    u.nesterov = problem.GetBool("nesterov");
    return u;
  }
  if (problem.GetBool("decoupled_weight_decay")) {
    u.shrink = static_cast<float>(1 - rate * decay);
    u.weight_decay = 0;
  }
  const double beta1 = problem.GetFloat("beta1");
  const double beta2 = problem.GetFloat("beta2");
  const auto step = static_cast<double>(problem.GetInt("step"));
  u.lr = static_cast<float>(rate / (1 - std::pow(beta1, step)));
  u.one_minus_beta1 = static_cast<float>(1 - beta1);
  u.one_minus_beta2 = static_cast<float>(1 - beta2);
  u.beta2 = static_cast<float>(beta2);
  u.root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step)));
  u.eps = static_cast<float>(problem.GetFloat("eps"));
  return u;
}

}  // namespace kernelserve::elementwise
