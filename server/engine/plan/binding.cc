// The first pass of planning: what a request means, and whether it is legal.
#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "kernels/core/names.h"
#include "server/engine/plan/plan.h"

namespace kernelserve::engine {
namespace {

class Binder {
 public:
  Binder(const Context& context, const Caller& caller, RunRequest& request)
      : context_(context),
        caller_(caller),
        request_(request),
        wanted_(request.steps.size()),
        payload_values_(request.payloads.size(), kAbsent) {
    plan_.steps.resize(request.steps.size());
    plan_.values.reserve(request.steps.size() + 2);
    plan_.profile = request.profile;
  }

  Result<RequestPlan> Bind() && {
    CollectWantedOutputs();
    for (step_ = 0; step_ < std::ssize(request_.steps); ++step_) {
      KS_RETURN_IF_ERROR(plan_.InStep(step_, BindStep(request_.steps[step_], plan_.steps[step_])));
    }
    KS_RETURN_IF_ERROR(CheckNoOverlap(plan_));
    return std::move(plan_);
  }

 private:
  struct Bound {
    int value = kAbsent;
    const TensorSpec* spec = nullptr;  // In the request, a tensor or an earlier step.
  };

  // Some outputs are computed only if the caller or a later step names them.
  void CollectWantedOutputs() {
    std::vector<Step>& steps = request_.steps;
    if (std::ranges::all_of(steps, [](const Step& step) { return step.outputs.empty(); })) {
      steps.back().outputs.emplace_back();
    }
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const OutputRequest& output : steps[i].outputs) {
        if (!output.name.empty()) wanted_[i].push_back(output.name);
      }
      for (const auto& [name, input] : steps[i].inputs) {
        const auto* source = std::get_if<StepOutputInput>(&input);
        if (source != nullptr && source->step < i && !source->output.empty()) {
          wanted_[source->step].push_back(source->output);
        }
      }
    }
  }

  Status BindStep(const Step& step, StepPlan& plan) {
    KS_ASSIGN_OR_RETURN(const OpDef* const op, context_.registry.FindOp(step.op));
    specs_.clear();
    plan.inputs.assign(op->inputs.size(), kAbsent);
    for (const auto& [name, input] : step.inputs) {
      Result<Bound> bound = std::visit([this](const auto& from) { return BindInput(from); }, input);
      if (!bound.ok()) return bound.status().WithContext(StrCat(op->name, ": input ", Quote(name)));
      specs_.push_back(bound->spec);
      plan_.values[bound->value].last_step = std::max(plan_.values[bound->value].last_step, step_);
      if (const int index = op->InputIndex(name); index >= 0) plan.inputs[index] = bound->value;
    }
    KS_ASSIGN_OR_RETURN(plan.cached, context_.steps.Check(*op, step, specs_, wanted_[step_]));
    plan.problem = &plan.cached->problem();
    plan.tune = step.tune;
    for (const std::optional<TensorSpec>& spec : plan.problem->outputs) {
      plan.outputs.push_back(spec ? AddValue(*spec) : kAbsent);
    }
    const bool discards = !step.outputs.empty() && step.outputs[0].delivery == Delivery::kDiscard;
    KS_RETURN_IF_ERROR(BindChanges(plan, discards).WithContext(op->name));
    return discards ? Status() : BindDeliveries(step, plan).WithContext(op->name);
  }

  int AddValue(const TensorSpec& spec) {
    plan_.values.push_back({.bytes = spec.bytes(), .last_step = step_});
    return static_cast<int>(plan_.values.size()) - 1;
  }

  Result<Bound> BindInput(const InlineInput& input) {
    KS_RETURN_IF_ERROR(input.spec.Validate());
    if (input.payload >= request_.payloads.size()) {
      return InvalidArgument("it names payload ", input.payload, ", but the request has ",
                             request_.payloads.size(), " payloads");
    }
    int& value = payload_values_[input.payload];
    const HostBytes& payload = request_.payloads[input.payload];
    const int64_t bytes = value == kAbsent ? payload.size() : plan_.values[value].bytes;
    if (bytes != input.spec.bytes()) {
      return InvalidArgument(input.spec, " takes ", input.spec.bytes(), " bytes, but payload ",
                             input.payload, " has ", bytes);
    }
    if (value == kAbsent) {
      value = AddValue(input.spec);
      plan_.uploads.push_back({value, payload});
    }
    return Bound{value, &input.spec};
  }

  Result<Bound> BindInput(const ResidentInput& input) {
    int& value = handle_values_.try_emplace(input.handle, kAbsent).first->second;
    if (value == kAbsent) {
      KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                          context_.store.FindSealed(*caller_.session, input.handle));
      value = AddValue(tensor->spec());
      plan_.values[value].tensor = std::move(tensor);
      plan_.values[value].from_handle = true;
    }
    return Bound{value, &plan_.values[value].tensor->spec()};
  }

  Result<Bound> BindInput(const StepOutputInput& input) {
    if (std::cmp_greater_equal(input.step, step_)) {
      return InvalidArgument("it names step ", input.step, ", which is not an earlier step");
    }
    const StepPlan& source = plan_.steps[input.step];
    const OpDef& op = *source.problem->op;
    const int index = input.output.empty() ? 0 : op.OutputIndex(input.output);
    if (index < 0 || index >= std::ssize(source.outputs) || source.outputs[index] == kAbsent) {
      return InvalidArgument("step ", input.step, " has no such output; ", op.name,
                             "'s outputs are: ", JoinNames(op.outputs, &OutputDef::name));
    }
    return Bound{source.outputs[index], &source.problem->output(index)};
  }

  Result<Bound> BindInput(const SharedTensor& input) {
    KS_RETURN_IF_ERROR(input.spec.Validate());
    const int value = AddValue(input.spec);
    KS_RETURN_IF_ERROR(Share(value, input.spec, {input.region, input.offset}, false));
    return Bound{value, &input.spec};
  }

  Status Share(int value, const TensorSpec& spec, const RegionRange& range, bool is_output) {
    KS_RETURN_IF_ERROR(caller_.CheckMayShare());
    KS_ASSIGN_OR_RETURN(std::shared_ptr<const Region> region,
                        context_.store.FindRegion(*caller_.session, range.region));
    const auto size = static_cast<uint64_t>(region->info().bytes);
    const uint64_t room = range.bytes.value_or(spec.bytes());
    if (range.offset > size || room > size - range.offset) {
      return InvalidArgument(room, " bytes for ", spec, " at offset ", range.offset,
                             " pass the end of region ", Quote(range.region), ", which has ", size);
    }
    if (std::cmp_greater(spec.bytes(), room)) {
      return InvalidArgument(spec, " takes ", spec.bytes(), " bytes, but its range has ", room);
    }
    plan_.shared.push_back({value, spec.dtype, std::move(region),
                            static_cast<int64_t>(range.offset), is_output, step_});
    return {};
  }

  Result<Bound> BindInput(const RandomInput& input) {
    KS_RETURN_IF_ERROR(input.spec.Validate());
    const int value = AddValue(input.spec);
    plan_.fills.push_back({value, input});
    return Bound{value, &input.spec};
  }

  static Result<Bound> BindInput(const ProgramInput& /*input*/) {
    return InvalidArgument("only a stored program's step can have a program_input");
  }

  // A benchmark repeats its step, so it changes only tensors of its own.
  Status BindChanges(StepPlan& plan, bool benchmark) {
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      const InputDef& def = plan.problem->op->inputs[i];
      if (!def.in_place || plan.inputs[i] == kAbsent) continue;
      Value& value = plan_.values[plan.inputs[i]];
      if (value.from_handle == benchmark) {
        return InvalidArgument("input '", def.name, "' is changed in place, so ",
                               benchmark ? "a benchmark cannot take a resident tensor for it"
                                         : "it must be a resident tensor");
      }
      if (value.from_handle && value.tensor->preloaded()) {
        return FailedPrecondition("input '", def.name, "' is changed in place, but tensor ",
                                  Quote(value.tensor->info().handle),
                                  " is preloaded and read-only");
      }
      if (std::ranges::count(plan.inputs, plan.inputs[i]) > 1) {
        return InvalidArgument("input '", def.name,
                               "' is changed in place, so the same tensor cannot be another input");
      }
      value.changed = true;
      plan.changes_input = true;
    }
    return {};
  }

  Status BindDeliveries(const Step& step, StepPlan& plan) {
    const std::vector<OutputDef>& defs = plan.problem->op->outputs;
    for (const OutputRequest& output : step.outputs) {
      for (int i = 0; i < std::ssize(defs); ++i) {
        if (output.name.empty() ? defs[i].on_request : output.name != defs[i].name) continue;
        if (std::ranges::count(plan.delivered, i, &DeliveredOutput::index) > 0) {
          return InvalidArgument("output '", defs[i].name, "' is asked for twice");
        }
        plan.delivered.push_back({i, output.delivery});
        if (output.delivery != Delivery::kShared) continue;
        plan.delivered.back().shared = static_cast<int>(plan_.shared.size());
        KS_RETURN_IF_ERROR(Share(plan.outputs[i], plan.problem->output(i), output.range, true)
                               .WithContext(StrCat("output '", defs[i].name, "'")));
      }
    }
    return {};
  }

  const Context& context_;
  const Caller& caller_;
  RunRequest& request_;
  RequestPlan plan_;
  int step_ = 0;
  std::vector<std::vector<std::string>> wanted_;  // By step.
  std::vector<const TensorSpec*> specs_;          // Of the present step's inputs.
  std::vector<int> payload_values_;
  absl::flat_hash_map<std::string_view, int> handle_values_;
};

}  // namespace

Result<RequestPlan> BindRequest(const Context& context, const Caller& caller, RunRequest& request) {
  KS_RETURN_IF_ERROR(CheckStepCount(context.limits, std::ssize(request.steps)));
  return Binder(context, caller, request).Bind();
}

}  // namespace kernelserve::engine
