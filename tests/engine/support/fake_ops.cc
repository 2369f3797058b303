#include "tests/engine/support/fake_ops.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/backends/cpu/cpu_device.h"

namespace kernelserve::testing {
namespace {

// Unsigned, so that any input may wrap around.
uint32_t* Words(void* data) { return static_cast<uint32_t*>(data); }

InputDef Vector(const char* name) { return {name, {DType::kI32}, "A vector."}; }

// Every input and output has the first input's shape.
Result<Inferred> SameShapes(const Problem& problem) {
  for (const std::optional<TensorSpec>& spec : problem.inputs) {
    if (spec && *spec != problem.input(0)) return InvalidArgument("the shapes differ");
  }
  return Inferred{std::vector(problem.op->outputs.size(), problem.input(0)), 1};
}

Result<Inferred> IotaShape(const Problem& problem) {
  return Inferred{{{DType::kI32, {problem.GetInt("n")}}}};
}

void Iota(const LaunchArgs& args, const Problem& problem) {
  for (int64_t i = 0, n = problem.GetInt("n"); i < n; ++i) Words(args.outputs[0])[i] = i;
}

void Copy(const LaunchArgs& args, const Problem& problem) {
  std::memcpy(args.outputs[0], args.inputs[0], problem.input(0).bytes());
  for (int64_t i = 0; args.outputs[1] != nullptr && i < problem.input(0).elements(); ++i) {
    Words(args.outputs[1])[i] = -Words(args.inputs[0])[i];
  }
}

void Check(const LaunchArgs& args, const Problem& problem) {
  const std::span x(static_cast<const int32_t*>(args.inputs[0]), problem.input(0).elements());
  const auto bad = std::ranges::find_if(x, [](int32_t value) { return value < 0; });
  if (bad == x.end()) {
    Copy(args, problem);
  } else {
    ReportError(args.error, 1, bad - x.begin(), *bad);
  }
}

void Append(const LaunchArgs& args, const Problem& problem) {
  if (problem.input(0).elements() == 0 || args.earlier.Skip(args.error)) return;
  const auto digit = static_cast<uint32_t>(problem.GetInt("digit"));
  for (int64_t i = 0; i < problem.input(0).elements(); ++i) {
    uint32_t& state = Words(args.inputs[0])[i];
    state = (10 * state) + digit + (problem.has_input(1) ? Words(args.inputs[1])[i] : 0);
  }
}

void Multiply(const LaunchArgs& args, const Problem& problem) {
  for (int64_t i = 0; i < problem.input(0).elements(); ++i) {
    Words(args.outputs[0])[i] = Words(args.inputs[0])[i] * Words(args.packed)[i];
  }
}

std::optional<int64_t> TailOffset(const Problem& problem) { return 4 * problem.GetInt("start"); }

Result<Inferred> TailShape(const Problem& problem) {
  const int64_t start = problem.GetInt("start");
  if (start < 0 || start > problem.input(0).elements()) return InvalidArgument("a bad start");
  return Inferred{{{DType::kI32, {problem.input(0).elements() - start}}}};
}

void Tail(const LaunchArgs& args, const Problem& problem) {
  std::copy_n(Words(args.inputs[0]) + problem.GetInt("start"), problem.output(0).elements(),
              Words(args.outputs[0]));
}

Result<Inferred> FlagsShape(const Problem& problem) {
  return Inferred{{{DType::kBool, problem.input(0).shape}}};
}

void Reached(const LaunchArgs& args, const Problem& problem) {
  for (int64_t i = 0; i < problem.input(0).elements(); ++i) {
    static_cast<bool*>(args.outputs[0])[i] = Words(args.inputs[0])[i] >= problem.GetInt("limit");
  }
}

}  // namespace

FakeOps::FakeOps(FakeDevice& device) : device_(device) {
  const OutputDef out = {"out", "The result."};
  Add({"iota", "Counts.", {}, {out}, {{"n", AttrType::kInt, int64_t{1}, "The size."}}, IotaShape},
      Iota);
  Add({"copy", "Copies.", {Vector("x")}, {out, {"negated", "Minus x.", true}}, {}, SameShapes},
      Copy);
  Add({.name = "check",
       .doc = "Checks.",
       .inputs = {Vector("x")},
       .outputs = {out},
       .infer = SameShapes,
       .describe_error =
           [](const Problem&, const ErrorWord& word) {
             return StrCat("x[", word.position, "] is ", word.value);
           },
       .rows = RowRule{{"x"}}},
      Check);
  InputDef state = Vector("state");
  state.in_place = true;
  InputDef digits = Vector("digits");
  digits.optional = true;
  Add({"append",
       "Appends.",
       {state, digits},
       {},
       {{"digit", AttrType::kInt, int64_t{0}, "A digit."}},
       SameShapes},
      Append);
  Add({"mul", "Multiplies.", {Vector("x"), Vector("w")}, {out}, {}, SameShapes}, Multiply);
  const AttrDef start = {"start", AttrType::kInt, int64_t{0}, "A position."};
  Add({"tail", "Cuts.", {Vector("x")}, {out}, {start}, TailShape, nullptr, false, TailOffset},
      Tail);
  const AttrDef limit = {"limit", AttrType::kInt, int64_t{0}, "A value."};
  Add({"reached", "Compares.", {Vector("x")}, {out}, {limit}, FlagsShape}, Reached);
}

void FakeOps::Add(OpDef op, const Body& body) {
  op.attrs.push_back({"hold", AttrType::kBool, false, "Waits."});
  op.attrs.push_back({"workspace", AttrType::kInt, int64_t{0}, "Bytes."});
  op.attrs.push_back({"plain", AttrType::kBool, false, "Does not skip."});
  op.attrs.push_back({"seconds", AttrType::kFloat, 0.0, "The estimate."});
  op.attrs.push_back({"fail", AttrType::kString, std::string(), "How to fail."});
  const auto plan = [this, body](const Problem& problem, const DeviceInfo&,
                                 const PlanOptions& options) -> Result<Plan> {
    if (problem.GetString("fail") == "plan_throws") throw std::runtime_error("from the plan");
    const int64_t asked = problem.GetInt("workspace");
    const int64_t workspace = asked < 0 ? options.workspace_limit : asked;
    Plan made = {.workspace_bytes = workspace,
                 .estimated_seconds = problem.GetFloat("seconds"),
                 .launch = Launch(problem, workspace, body),
                 .skips_after_error = !problem.GetBool("plain")};
    if (problem.op->name == "mul") made.packing = PackWeights(problem);
    return made;
  };
  if (!registry_.AddKernel({.op = op.name, .name = op.name + ".fake", .plan = plan}).ok() ||
      !registry_.AddOp(std::move(op)).ok()) {
    throw std::logic_error("a fake operator was added twice");
  }
}

LaunchFn FakeOps::Launch(const Problem& problem, int64_t workspace_bytes, const Body& body) {
  const std::string& fail = problem.GetString("fail");
  const LaunchFn enqueue = OnCpuStream([=, this](const LaunchArgs& args) {
    constant_inputs = args.constant_inputs;
    ++started;
    if (problem.GetBool("hold")) open_.wait(false);
    if (fail == "device_fault") device_.faulted = true;
    std::memset(args.workspace, kStaleByte, workspace_bytes);
    body(args, problem);
  });
  return [=](const LaunchArgs& args) -> Status {
    KS_RETURN_IF_ERROR(enqueue(args));
    if (fail == "launch_throws") throw std::runtime_error("from the launch");
    return fail == "launch_fails" ? Internal("too many blocks") : Status();
  };
}

Packing FakeOps::PackWeights(const Problem& problem) {
  const int64_t elements = problem.input(1).elements();
  return {.inputs = {1},
          .bytes = problem.input(1).bytes(),
          .pack = OnCpuStream([this, elements](const LaunchArgs& args) {
            ++packed;
            for (int64_t i = 0; i < elements; ++i) {
              Words(args.packed)[i] = 2 * Words(args.inputs[1])[i];
            }
          })};
}

}  // namespace kernelserve::testing
