#include "kernels/ops/fused_linear/composition.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "kernels/lib/inner_call.h"
#include "kernels/ops/fused_linear/op.h"

namespace kernelserve::fused_linear {
namespace {

// One of the operator's inputs, or an intermediate result in the workspace.
struct Value {
  TensorSpec spec;
  int input = -1;
  int64_t offset = 0;

  void* Data(const LaunchArgs& args) const {
    return input >= 0 ? args.inputs[input] : args.workspace_at<void>(offset);
  }
};

// Calls that run one after another. The last one writes the operator's output.
class Chain {
 public:
  // The first few inputs of an operator, in its order.
  using Inputs = std::vector<std::pair<std::string, Value>>;

  Value Add(std::string op, Inputs inputs, Attrs attrs, TensorSpec out) {
    // Only now is it known that the call before needs room for its result.
    if (!links_.empty()) workspace_.Add(links_.back().out.spec.bytes());
    const Value result = {.spec = std::move(out), .offset = workspace_.bytes()};
    links_.push_back({std::move(op), std::move(inputs), std::move(attrs), result});
    return result;
  }

  Result<Plan> MakePlan(const DeviceInfo& device, int64_t workspace_limit) const {
    const int64_t inner_at = workspace_.bytes();
    Plan plan;
    std::vector<InnerCall> calls;
    for (const Link& link : links_) {
      NamedSpecs specs;
      for (const auto& [name, value] : link.inputs) specs[name] = value.spec;
      KS_ASSIGN_OR_RETURN(InnerCall call, InnerCall::Make(link.op, specs, link.attrs, device,
                                                          workspace_limit - inner_at));
      if (link.op == "gemm") plan.config = call.kernel().name;
      plan.workspace_bytes = std::max(plan.workspace_bytes, inner_at + call.workspace_bytes());
      plan.estimated_seconds += call.estimated_seconds();
      calls.push_back(std::move(call));
    }
    plan.launch = [links = links_, calls, inner_at](const LaunchArgs& args) -> Status {
      for (size_t i = 0; i < links.size(); ++i) {
        std::array<void*, kMaxInputs> inputs = {};
        std::ranges::transform(links[i].inputs, inputs.begin(),
                               [&](const auto& input) { return input.second.Data(args); });
        void* const out = i + 1 == links.size() ? args.outputs[0] : links[i].out.Data(args);
        KS_RETURN_IF_ERROR(calls[i].Launch(args, inputs, out, inner_at));
      }
      return {};
    };
    return plan;
  }

 private:
  struct Link {
    std::string op;
    Inputs inputs;
    Attrs attrs;
    Value out;
  };

  std::vector<Link> links_;
  BufferLayout workspace_;
};

Attrs To(DType dtype) { return {{"out_dtype", std::string(DTypeName(dtype))}}; }

}  // namespace

Result<Plan> PlanComposition(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const auto input = [&](Input index, Shape shape) {
    return Value{{p.dtype, std::move(shape)}, index};
  };
  const Shape out = {p.rows, p.n};
  Chain chain;
  Value x = input(kX, {p.rows, p.k});
  if (p.has_norm) {
    x = chain.Add("rms_norm", {{"x", x}, {"weight", input(kNormWeight, {p.k})}},
                  {{"eps", problem.GetFloat("eps")}}, x.spec);
  }

  // gemm adds one tensor, which is the residual if nothing has to come before that.
  Value residual = input(kResidual, out);
  const bool adds_last = p.has_residual && (p.has_bias || p.gated());
  // Between two dtypes, intermediate results are kept in one that holds both.
  const DType between = p.dtype == p.out_dtype ? p.dtype : DType::kF32;
  const TensorSpec product = {p.gated() || adds_last ? between : p.out_dtype,
                              {p.rows, p.weight_rows()}};
  KS_RETURN_IF_ERROR(product.Validate().WithContext("the product"));
  Chain::Inputs factors = {{"a", x}, {"b", input(kWeight, {p.weight_rows(), p.k})}};
  if (p.has_bias) factors.emplace_back("c", input(kBias, {p.weight_rows()}));
  if (p.has_residual && !adds_last) factors.emplace_back("c", residual);
  Attrs attrs = To(product.dtype);
  attrs["trans_b"] = true;
  x = chain.Add("gemm", factors, attrs, product);

  if (p.gated()) {
    x = chain.Add("gated_product", {{"x", x}}, {{"activation", problem.GetString("gate")}},
                  {between, out});
  }
  if (adds_last) {
    if (between != p.dtype) {
      residual = chain.Add("cast", {{"x", residual}}, To(between), {between, out});
    }
    chain.Add("add", {{"a", x}, {"b", residual}}, To(p.out_dtype), {p.out_dtype, out});
  } else if (x.spec.dtype != p.out_dtype) {
    chain.Add("cast", {{"x", x}}, To(p.out_dtype), {p.out_dtype, out});
  }
  return chain.MakePlan(device, options.workspace_limit);
}

}  // namespace kernelserve::fused_linear
