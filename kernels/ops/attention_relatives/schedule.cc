// From a problem's shapes and attributes to the kernels' Params and sweeps.
#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/mxfp8.h"
#include "kernels/ops/attention_relatives/sweep.h"

namespace kernelserve::relatives {
namespace {

const OpDef& Attention() { return **Registry::Global().FindOp("attention"); }

int SourceOf(const OpDef& op, const std::string& input) {
  const int own = op.InputIndex(input);
  return own < 0 && input == "cu_seqlens_k" ? op.InputIndex("cu_seqlens_q") : own;
}

void SetWeighting(const Problem& problem, Params& p) {
  const std::string& op = problem.op->name;
  attention::Params& base = p.base;
  p.backward = op.ends_with("_backward");
  if (op.starts_with("attention")) {
    p.softmax_heads = base.q_heads;
    p.mxfp8 = attention::WantsMxfp8(problem);
    return;
  }
  if (op == "gdpa") {
    p.activation = Activation::kGeluTanh;
    return;
  }
  p.gain = static_cast<float>(problem.GetFloat("attn_scale"));
  if (const int targets = problem.op->InputIndex("num_targets"); problem.has_input(targets)) {
    p.num_targets = {.present = true, .wide = problem.input(targets).dtype == DType::kI64};
  }
  if (op.starts_with("hstu_cross")) {
    p.softmax_heads = problem.GetInt("num_softmax_heads");
  } else {
    p.hstu_rule = true;
    base.scale = 1.0F / static_cast<float>(std::max(base.head_dim, 1));
    p.contextual_len = std::min(problem.GetInt("contextual_len"), attention::kUnbounded);
    if (const int64_t reach = problem.GetInt("max_attn_len"); reach > 0) {
      p.max_attn_len = std::min(reach, attention::kUnbounded);
    }
  }
  if (problem.has_attr("alpha")) base.scale = static_cast<float>(problem.GetFloat("alpha"));
}

}  // namespace

Result<Problem> AsAttention(const Problem& problem) {
  const OpDef& op = Attention();
  Problem call = {.op = &op};
  for (const InputDef& input : op.inputs) {
    const int source = SourceOf(*problem.op, input.name);
    call.inputs.push_back(source < 0 ? std::nullopt : problem.inputs[source]);
  }
  for (const AttrDef& attr : op.attrs) {
    if (const auto own = problem.attrs.find(attr.name); own != problem.attrs.end()) {
      call.attrs[attr.name] = own->second;
    } else if (attr.default_value) {
      call.attrs[attr.name] = *attr.default_value;
    }
  }
  if (problem.op->InputIndex("cu_seqlens_k") < 0 && call.has_attr("max_seqlen_q")) {
    call.attrs["max_seqlen_k"] = call.attrs["max_seqlen_q"];
  }
  if (problem.op->name.starts_with("hstu_cross") && !problem.has_attr("causal")) {
    call.attrs["causal"] = problem.has_input(problem.op->InputIndex("num_targets"));
  }
  KS_ASSIGN_OR_RETURN(const Inferred inferred, op.infer(call));
  for (const TensorSpec& output : inferred.outputs) {
    KS_RETURN_IF_ERROR(output.Validate().WithContext("the forward pass's output"));
    call.outputs.emplace_back(output);
  }
  call.cost = {inferred.flops, inferred.bytes.value_or(0)};
  return call;
}

std::string DescribeSequenceError(const Problem& problem, const ErrorWord& word) {
  return Attention().describe_error(*AsAttention(problem), word);
}

SharedInputs::SharedInputs(const OpDef& op) {
  for (const InputDef& input : Attention().inputs) sources_.push_back(SourceOf(op, input.name));
}

LaunchArgs SharedInputs::Reorder(const LaunchArgs& args) const {
  LaunchArgs shared = {.stream = args.stream, .workspace = args.workspace, .error = args.error};
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (sources_[i] >= 0) shared.inputs[i] = args.inputs[sources_[i]];
  }
  return shared;
}

Schedule::Schedule(const Problem& problem)
    : shared_(*problem.op),
      out_(problem.op->InputIndex("out")),
      lse_(problem.op->InputIndex("lse")),
      d_out_(problem.op->InputIndex("d_out")),
      num_targets_(problem.op->InputIndex("num_targets")),
      lse_is_output_(problem.op == &Attention() && problem.has_output(attention::kLse)) {
  const Problem forward = *AsAttention(problem);
  forward_cost_ = attention::WorstCaseCost(forward);
  params_.base = attention::ParamsOf(forward);
  SetWeighting(problem, params_);

  if (params_.softmax_heads > 0) {
    layout_.Add(queries() * int64_t{sizeof(RowStatistics)});
    sweeps_.push_back(Sweep::kStatistics);
  }
  if (params_.backward) {
    sweeps_.insert(sweeps_.end(),
                   {Sweep::kQueryGradient, Sweep::kKeyGradient, Sweep::kValueGradient});
  } else {
    sweeps_.push_back(Sweep::kOut);
  }
}

Cost Schedule::WorstCaseCost(int channels) const {
  // A tile of keys costs something even when no query reads it, and with kv_index it looks
  // through the whole batch for those that do.
  constexpr double kKeyFlops = 4096;
  constexpr double kSearchFlops = 1 << 14;
  const attention::Params& base = params_.base;
  Cost cost = {.bytes = forward_cost_.bytes * static_cast<double>(sweeps_.size())};
  for (const Sweep sweep : sweeps_) {
    const Tasks tasks(params_, sweep, 64, channels);
    double flops = forward_cost_.flops * (NeedsPairedProduct(params_, sweep) ? 1.5 : 1);
    if (OwnsKeys(sweep)) {
      const double search = base.kv_index.present ? static_cast<double>(base.batch) : 0;
      flops += static_cast<double>(tasks.tiles) * static_cast<double>(base.kv_heads) *
               (64 * kKeyFlops + search * kSearchFlops);
    }
    cost.flops += flops * tasks.parts;
  }
  return cost;
}

Params Schedule::Bind(const LaunchArgs& args) const {
  Params p = params_;
  p.base = shared_.Bind(p.base, args);
  p.num_targets.data = Input(args, num_targets_);
  p.d_out = Input(args, d_out_);
  p.given_out = Input(args, out_);
  p.given_lse = static_cast<const float*>(Input(args, lse_));
  p.statistics = args.workspace_at<RowStatistics>(0);
  p.base.lse = ResultsOf(args).lse;
  return p;
}

attention::Results Schedule::ResultsOf(const LaunchArgs& args) const {
  if (params_.backward)
    return {.dq = args.outputs[0], .dk = args.outputs[1], .dv = args.outputs[2]};
  return {.out = args.outputs[attention::kOut],
          .lse = lse_is_output_ ? static_cast<float*>(args.outputs[attention::kLse]) : nullptr};
}

void* Schedule::ResultOf(Sweep sweep, const LaunchArgs& args) const {
  if (!params_.backward || !OwnsKeys(sweep)) return args.outputs[0];
  return args.outputs[sweep == Sweep::kKeyGradient ? 1 : 2];
}

}  // namespace kernelserve::relatives
