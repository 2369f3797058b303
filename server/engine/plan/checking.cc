// The first pass of planning: what the steps mean, and whether they are legal.
#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "server/engine/plan/batch_axis.h"
#include "server/engine/plan/plan.h"
#include "server/engine/plan/program.h"
#include "server/engine/plan/step_rules.h"

namespace kernelserve::engine {
namespace {

struct Linked {
  int value = kAbsent;
  const TensorSpec* spec = nullptr;  // In the request, a tensor or an earlier step.
};

// What checking a request and a stored program have in common.
class StepChecker {
 public:
  StepChecker(const Context& context, std::span<const Step> steps)
      : context_(context), steps_(steps), wanted_(steps.size()) {
    plan_.steps.resize(steps.size());
    plan_.values.reserve(steps.size() + 2);
  }
  virtual ~StepChecker() = default;

 protected:
  // For every input but an earlier step's output.
  virtual Result<Linked> LinkOutside(const Input& input) = 0;
  virtual Status FinishStep(const Step& /*step*/) { return {}; }

  // Some outputs are computed only if the caller or a later step names them.
  void Want(size_t step, const std::string& output) {
    if (!output.empty()) wanted_[step].push_back(output);
  }

  Status CheckSteps() {
    for (size_t i = 0; i < steps_.size(); ++i) {
      for (const auto& [name, input] : steps_[i].inputs) {
        const auto* source = std::get_if<StepOutputInput>(&input);
        if (source != nullptr && source->step < i) Want(source->step, source->output);
      }
    }
    for (step_ = 0; step_ < std::ssize(steps_); ++step_) {
      KS_RETURN_IF_ERROR(plan_.InStep(step_, CheckStep(steps_[step_], plan_.steps[step_])));
    }
    return {};
  }

  int AddValue(const TensorSpec& spec) {
    plan_.values.push_back({.bytes = spec.bytes(), .last_step = step_});
    return static_cast<int>(plan_.values.size()) - 1;
  }

  int AddInput(const TensorSpec& spec) {
    plan_.inputs.push_back(AddValue(spec));
    plan_.values.back().is_input = true;
    return plan_.inputs.back();
  }

  // `find` is asked once for each handle.
  template <typename Find>
  Result<Linked> LinkTensor(const std::string& handle, const Find& find) {
    int& value = tensor_values_.try_emplace(handle, kAbsent).first->second;
    if (value == kAbsent) {
      Result<std::shared_ptr<Tensor>> tensor = find();
      KS_RETURN_IF_ERROR(tensor.status());
      value = AddValue((*tensor)->spec());
      plan_.values[value].place = Place::kTensor;
      plan_.values[value].tensor = *std::move(tensor);
    }
    return Linked{value, &plan_.values[value].tensor->spec()};
  }

  void AddOutput(std::string name, int step, int index, Delivery delivery) {
    const int value = plan_.steps[step].outputs[index];
    plan_.values[value].is_output = true;
    plan_.outputs.push_back({std::move(name), step, index, value, delivery});
  }

  const Context& context() const { return context_; }
  ProgramPlan& plan() { return plan_; }
  int present_step() const { return step_; }

 private:
  Status CheckStep(const Step& step, StepPlan& plan) {
    KS_RETURN_IF_ERROR(CheckNameLength("its label", step.label));
    plan.label = step.label;
    KS_ASSIGN_OR_RETURN(const OpDef* const op, context_.registry.FindOp(step.op));
    specs_.clear();
    plan.inputs.assign(op->inputs.size(), kAbsent);
    for (const auto& [name, input] : step.inputs) {
      const auto* source = std::get_if<StepOutputInput>(&input);
      const Result<Linked> linked = source != nullptr ? LinkEarlier(*source) : LinkOutside(input);
      KS_RETURN_IF_ERROR(InInput(*op, name, linked.status()));
      specs_.push_back(linked->spec);
      plan_.values[linked->value].last_step = step_;
      if (const int index = op->InputIndex(name); index >= 0) plan.inputs[index] = linked->value;
    }
    KS_ASSIGN_OR_RETURN(plan.cached, context_.steps.Check(*op, step, specs_, wanted_[step_]));
    plan.problem = &plan.cached->problem();
    plan.tune = step.tune;
    for (const std::optional<TensorSpec>& spec : plan.problem->outputs) {
      plan.outputs.push_back(spec ? AddValue(*spec) : kAbsent);
    }
    KS_RETURN_IF_ERROR(LinkChanges(plan).WithContext(op->name));
    return FinishStep(step).WithContext(op->name);
  }

  Result<Linked> LinkEarlier(const StepOutputInput& input) const {
    KS_RETURN_IF_ERROR(CheckIsEarlier(input, step_));
    const StepPlan& source = plan_.steps[input.step];
    KS_ASSIGN_OR_RETURN(const int index, FindOutput(*source.problem->op, input));
    if (source.outputs[index] == kAbsent) return NoSuchOutput(*source.problem->op, input);
    return Linked{source.outputs[index], &source.problem->output(index)};
  }

  Status LinkChanges(StepPlan& plan) {
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      const InputDef& def = plan.problem->op->inputs[i];
      if (!def.in_place || plan.inputs[i] == kAbsent) continue;
      if (std::ranges::count(plan.inputs, plan.inputs[i]) > 1) {
        return InvalidArgument("input '", def.name,
                               "' is changed in place, so the same tensor cannot be another input");
      }
      plan_.values[plan.inputs[i]].last_change = step_;
      plan_.changes.push_back({step_, plan.inputs[i]});
      plan.changes_input = true;
    }
    return {};
  }

  const Context& context_;
  const std::span<const Step> steps_;
  ProgramPlan plan_;
  int step_ = 0;
  std::vector<std::vector<std::string>> wanted_;  // By step.
  std::vector<const TensorSpec*> specs_;          // Of the present step's inputs.
  absl::flat_hash_map<std::string_view, int> tensor_values_;
};

class RequestChecker final : public StepChecker {
 public:
  RequestChecker(const Context& context, const Caller& caller, const RunRequest& request,
                 Bindings& bindings)
      : StepChecker(context, request.steps),
        caller_(caller),
        request_(request),
        bindings_(bindings),
        payload_values_(request.payloads.size(), kAbsent) {}

  Result<ProgramPlan> Check() && {
    for (size_t i = 0; i < request_.steps.size(); ++i) {
      for (const OutputRequest& output : request_.steps[i].outputs) Want(i, output.name);
    }
    KS_RETURN_IF_ERROR(CheckSteps());
    return std::move(plan());
  }

 private:
  Result<Linked> LinkOutside(const Input& input) override {
    if (const auto* resident = std::get_if<ResidentInput>(&input)) {
      return LinkTensor(resident->handle, [&] {
        return context().store.FindSealed(*caller_.session, resident->handle);
      });
    }
    KS_ASSIGN_OR_RETURN(Binding binding, BindInput(context(), caller_, input, request_.payloads));
    const auto* given = std::get_if<InlineInput>(&input);
    int unshared = kAbsent;
    int& value = given != nullptr ? payload_values_[given->payload] : unshared;
    if (value == kAbsent) {
      value = AddInput(binding.spec);
      bindings_.inputs.push_back(std::move(binding));
    }
    if (given != nullptr) return Linked{value, &given->spec};
    const auto* shared = std::get_if<SharedTensor>(&input);
    return Linked{value, shared != nullptr ? &shared->spec : &std::get<RandomInput>(input).spec};
  }

  Status FinishStep(const Step& step) override {
    const StepPlan& checked = plan().steps[present_step()];
    const bool benchmark = !step.outputs.empty() && step.outputs[0].delivery == Delivery::kDiscard;
    for (size_t i = 0; checked.changes_input && i < checked.inputs.size(); ++i) {
      const InputDef& def = checked.problem->op->inputs[i];
      if (!def.in_place || checked.inputs[i] == kAbsent) continue;
      const Tensor* const tensor = plan().values[checked.inputs[i]].tensor.get();
      if (!benchmark) {
        KS_RETURN_IF_ERROR(CheckMayChange(def.name, tensor));
      } else if (tensor != nullptr) {
        // It repeats its step, so it changes only tensors of its own.
        return InvalidArgument("input '", def.name, "' is changed in place, so a benchmark cannot ",
                               "take a resident tensor for it");
      }
    }
    return benchmark ? Status() : BindOutputs(step, *checked.problem);
  }

  Status BindOutputs(const Step& step, const Problem& problem) {
    const std::vector<OutputDef>& defs = problem.op->outputs;
    uint32_t asked = 0;
    for (const OutputRequest& output : step.outputs) {
      for (int i = 0; i < std::ssize(defs); ++i) {
        if (output.name.empty() ? defs[i].on_request : output.name != defs[i].name) continue;
        if ((std::exchange(asked, asked | 1U << i) >> i & 1U) != 0) {
          return InvalidArgument("output '", defs[i].name, "' is asked for twice");
        }
        Result<Binding> binding = BindOutput(context(), caller_, output);
        if (!binding.ok()) return binding.status().WithContext("output " + Quote(defs[i].name));
        bindings_.outputs.push_back(*std::move(binding));
        AddOutput(defs[i].name, present_step(), i, output.delivery);
      }
    }
    return {};
  }

  const Caller& caller_;
  const RunRequest& request_;
  Bindings& bindings_;
  std::vector<int> payload_values_;
};

// Program::Create has checked the names, and what may be changed.
class ProgramChecker final : public StepChecker {
 public:
  ProgramChecker(const Context& context, const Program& program, std::span<const Binding> inputs)
      : StepChecker(context, program.steps), program_(program), inputs_(inputs) {}

  Result<ProgramPlan> Check(std::span<const ChosenOutput> outputs) && {
    plan().is_stored = true;
    for (const Binding& input : inputs_) AddInput(input.spec);
    for (const ChosenOutput& output : outputs) {
      const Program::Output& source = program_.outputs[output.index];
      Want(source.step, source.name);
    }
    KS_RETURN_IF_ERROR(CheckSteps());
    KS_RETURN_IF_ERROR(CheckBatchAxis(program_, inputs_, plan()));
    for (const auto& [index, delivery] : outputs) {
      const Program::Output& source = program_.outputs[index];
      AddOutput(program_.info.outputs[index], source.step, source.index, delivery);
    }
    return std::move(plan());
  }

 private:
  Result<Linked> LinkOutside(const Input& input) override {
    if (const auto* resident = std::get_if<ResidentInput>(&input)) {
      return LinkTensor(resident->handle, [&] { return program_.tensors.at(resident->handle); });
    }
    const int index = program_.input_indices.at(std::get<ProgramInput>(input).name);
    return Linked{plan().inputs[index], &inputs_[index].spec};
  }

  const Program& program_;
  const std::span<const Binding> inputs_;
};

}  // namespace

Result<ProgramPlan> CheckRequest(const Context& context, const Caller& caller, RunRequest& request,
                                 Bindings& bindings) {
  KS_RETURN_IF_ERROR(CheckStepCount(context.limits, std::ssize(request.steps)));
  if (std::ranges::all_of(request.steps, [](const Step& step) { return step.outputs.empty(); })) {
    request.steps.back().outputs.emplace_back();
  }
  return RequestChecker(context, caller, request, bindings).Check();
}

Result<ProgramPlan> CheckProgram(const Context& context, const Program& program,
                                 std::span<const Binding> inputs,
                                 std::span<const ChosenOutput> outputs) {
  return ProgramChecker(context, program, inputs).Check(outputs);
}

}  // namespace kernelserve::engine
