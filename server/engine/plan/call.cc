#include "server/engine/plan/call.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "server/engine/plan/cache_key.h"
#include "server/engine/plan/plan_cache.h"
#include "server/engine/plan/step_rules.h"

namespace kernelserve::engine {
namespace {

// The names are a caller's text, and may be many.
template <typename Items, typename Name>
std::string FirstNames(const Items& items, Name name) {
  constexpr size_t kShown = 16;
  const auto quoted = [&](const auto& item) { return Quote(std::invoke(name, item)); };
  return JoinNames(std::span(items).first(std::min(items.size(), kShown)), quoted) +
         (items.size() > kShown ? ", ..." : "");
}

Result<int> InputIndexOf(const Program& program, const std::string& name) {
  const auto found = program.input_indices.find(name);
  if (found != program.input_indices.end()) return found->second;
  return InvalidArgument("the program has no input ", Quote(name), "; its inputs are: ",
                         FirstNames(program.info.inputs, &ProgramInfo::Input::name));
}

Result<int> OutputIndexOf(const Program& program, const std::string& name) {
  const auto found = program.output_indices.find(name);
  if (found != program.output_indices.end()) return found->second;
  return InvalidArgument("the program has no output ", Quote(name),
                         "; its outputs are: ", FirstNames(program.info.outputs, std::identity()));
}

// `bind` makes the binding of one entry of `given`.
template <typename Given, typename Bind>
Result<std::vector<Binding>> InProgramOrder(const Program& program, const Given& given,
                                            const Bind& bind) {
  std::vector<Binding> inputs(program.info.inputs.size());
  std::vector<bool> bound(inputs.size());
  for (const auto& [name, input] : given) {
    KS_ASSIGN_OR_RETURN(const int index, InputIndexOf(program, name));
    Result<Binding> binding = bind(input);
    if (!binding.ok()) return binding.status().WithContext("input " + Quote(name));
    inputs[index] = *std::move(binding);
    bound[index] = true;
  }
  const auto missing = std::find(bound.begin(), bound.end(), false);
  if (missing == bound.end()) return inputs;
  return InvalidArgument("the program's input ",
                         Quote(program.info.inputs[missing - bound.begin()].name), " is missing");
}

// What a call asks of its program, besides the inputs.
class CallOutputs {
 public:
  explicit CallOutputs(const Program& program) : program_(program) {}

  Status Choose(const Context& context, const Caller& caller, const ProgramCall& call, bool loops) {
    static const OutputRequest kAllInline;
    for (const OutputRequest& output :
         call.outputs.empty() ? std::span(&kAllInline, 1) : std::span(call.outputs)) {
      Delivery delivery = output.delivery;
      if (loops && delivery == Delivery::kAuto) delivery = Delivery::kInline;
      if (loops && delivery != Delivery::kInline) {
        return InvalidArgument("output ", Quote(output.name), ": a loop's outputs must be inline");
      }
      Result<Binding> binding = BindOutput(context, caller, output);
      if (!binding.ok()) return binding.status().WithContext("output " + Quote(output.name));
      int index = 0;
      int end = static_cast<int>(program_.outputs.size());
      if (!output.name.empty()) {
        KS_ASSIGN_OR_RETURN(index, OutputIndexOf(program_, output.name));
        end = index + 1;
      }
      for (; index < end; ++index) {
        if (positions_.contains(index)) {
          return InvalidArgument("output ", Quote(program_.info.outputs[index]),
                                 " is asked for twice");
        }
        Add(index, delivery, *binding);
      }
    }
    return {};
  }

  // Returns its position in `chosen`, where it is added, undelivered, if need be.
  Result<int> Need(const std::string& name) {
    KS_ASSIGN_OR_RETURN(const int index, OutputIndexOf(program_, name));
    if (!positions_.contains(index)) Add(index, Delivery::kDiscard, {});
    return positions_[index];
  }

  std::vector<ChosenOutput> chosen;
  std::vector<Binding> bindings;

 private:
  void Add(int index, Delivery delivery, Binding binding) {
    positions_[index] = static_cast<int>(chosen.size());
    chosen.push_back({index, delivery});
    bindings.push_back(std::move(binding));
  }

  const Program& program_;
  absl::flat_hash_map<int, int> positions_;
};

// Until LinkLoop, it names outputs by their positions in the call.
Result<LoopPlan> ResolveLoop(const Program& program, const LoopOptions& options,
                             CallOutputs& outputs) {
  LoopPlan loop;
  for (const auto& [input, output] : options.carry) {
    LoopPlan::Carry& carry = loop.carries.emplace_back();
    KS_ASSIGN_OR_RETURN(carry.input, InputIndexOf(program, input));
    KS_ASSIGN_OR_RETURN(carry.from, outputs.Need(output));
    if (program.info.inputs[carry.input].in_place) {
      return InvalidArgument("input ", Quote(input), " is changed in place, so it cannot be fed");
    }
  }
  if (!options.stop.empty()) {
    KS_ASSIGN_OR_RETURN(loop.stop, outputs.Need(options.stop));
  }
  return loop;
}

Status LinkLoop(const Program& program, std::span<const Binding> inputs, LoopPlan loop,
                ProgramPlan& plan) {
  for (auto& [input, from] : loop.carries) {
    const PlanOutput& output = plan.outputs[from];
    if (plan.spec(output) != inputs[input].spec) {
      return InvalidArgument("output ", Quote(output.name), " is ", plan.spec(output),
                             ", so it cannot feed input ", Quote(program.info.inputs[input].name),
                             ", which is ", inputs[input].spec);
    }
    from = output.value;
    plan.values[plan.inputs[input]].is_carried = true;
  }
  if (loop.stop != kAbsent) {
    const PlanOutput& output = plan.outputs[loop.stop];
    if (plan.spec(output).dtype != DType::kBool || plan.spec(output).elements() == 0) {
      return InvalidArgument("output ", Quote(output.name), " is ", plan.spec(output),
                             ", but a loop's stop needs at least one bool");
    }
    loop.stop = output.value;
  }
  plan.loop = std::move(loop);
  return {};
}

std::string KeyOfCall(const Program& program, const RunRequest& request, const Bindings& bindings,
                      std::span<const ChosenOutput> outputs, const std::optional<LoopPlan>& loop) {
  CacheKey key;
  key.Add(program.id);
  key.Add(request.max_inline_bytes);
  key.Add(request.profile);
  for (const Binding& input : bindings.inputs) {
    key.Add(input.spec);
    key.Add(input.region != nullptr);
    key.Add(input.is_addressable());
  }
  key.Add(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    key.Add(outputs[i].index);
    key.Add(outputs[i].delivery);
    key.Add(bindings.outputs[i].is_addressable());
  }
  if (loop) {
    key.Add(loop->stop);
    for (const LoopPlan::Carry& carry : loop->carries) key.Add(carry);
  }
  return std::move(key.bytes);
}

Status CheckSharedOutputs(const ProgramPlan& plan, Bindings& bindings) {
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    Binding& output = bindings.outputs[i];
    if (!output.region) continue;
    output.spec = plan.spec(plan.outputs[i]);
    KS_RETURN_IF_ERROR(plan.InOutput(plan.outputs[i], output.CheckRange()));
  }
  return bindings.CheckNoOverlap();
}

// The second pass.
Status FinishPlan(const Context& context, const RunRequest& request, ProgramPlan plan,
                  PlannedCall& call) {
  plan.profile = request.profile;
  KS_RETURN_IF_ERROR(CheckSharedOutputs(plan, call.bindings));
  KS_RETURN_IF_ERROR(PlacePlan(context, call.bindings, request.max_inline_bytes, plan));
  call.plan = std::make_shared<const ProgramPlan>(std::move(plan));
  return {};
}

// For a call that has its program and its bindings. A merged one has an empty request.
Status FindOrMakePlan(const Context& context, const RunRequest& request,
                      std::span<const ChosenOutput> outputs, std::optional<LoopPlan> loop,
                      PlannedCall& call) {
  const Program& program = *call.program;
  Bindings& bindings = call.bindings;
  std::string key = KeyOfCall(program, request, bindings, outputs, loop);
  call.plan = context.plans.Find(key);
  // With less memory than there was, kernels may have to work in smaller slices.
  if (call.plan && call.plan->device_bytes <= context.memory.unpromised_bytes()) {
    return CheckSharedOutputs(*call.plan, bindings);
  }
  KS_ASSIGN_OR_RETURN(ProgramPlan plan, CheckProgram(context, program, bindings.inputs, outputs));
  // Autotuning needs the device alone, which a batch does not wait for.
  for (StepPlan& step : plan.steps) step.tune &= request.call.has_value();
  if (loop) KS_RETURN_IF_ERROR(LinkLoop(program, bindings.inputs, *std::move(loop), plan));
  KS_RETURN_IF_ERROR(FinishPlan(context, request, std::move(plan), call));
  // A plan takes about as much as its program, and may outlast its place in the cache.
  const int64_t plan_bytes = program.host.amount();
  call.host_bytes += plan_bytes;
  // The next call will know the winners, and needs no room for the other candidates.
  if (!call.plan->autotunes)
    context.plans.Insert(program.id, std::move(key), plan_bytes, call.plan);
  return {};
}

Status PlanStored(const Context& context, const Caller& caller, const RunRequest& request,
                  const ProgramCall& asked, const LoopOptions* options, PlannedCall& call) {
  if (!request.steps.empty()) return InvalidArgument("a request has steps or a call, not both");
  KS_ASSIGN_OR_RETURN(call.program, FindProgram(context, *caller.session, asked.program));
  const Program& program = *call.program;
  Bindings& bindings = call.bindings;
  call.list_steps = asked.list_steps;
  const auto bind = [&](const Input& input) {
    return BindInput(context, caller, input, request.payloads);
  };
  KS_ASSIGN_OR_RETURN(bindings.inputs, InProgramOrder(program, asked.inputs, bind));
  KS_RETURN_IF_ERROR(CheckChanges(program, bindings.inputs));
  CallOutputs outputs(program);
  KS_RETURN_IF_ERROR(outputs.Choose(context, caller, asked, options != nullptr));
  std::optional<LoopPlan> loop;
  if (options != nullptr) {
    KS_ASSIGN_OR_RETURN(loop, ResolveLoop(program, *options, outputs));
  }
  bindings.outputs = std::move(outputs.bindings);

  return FindOrMakePlan(context, request, outputs.chosen, std::move(loop), call);
}

}  // namespace

// A plan takes its values to be apart, so a tensor that it changes may reach it by one name only.
Status CheckChanges(const Program& program, std::span<const Binding> inputs) {
  absl::flat_hash_map<uint64_t, bool> changed;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [name, in_place, declared, batched] = program.info.inputs[i];
    const Tensor* const tensor = inputs[i].tensor.get();
    if (in_place) KS_RETURN_IF_ERROR(CheckMayChange(name, tensor));
    if (tensor == nullptr) continue;
    const auto [known, is_new] = changed.try_emplace(tensor->id(), in_place);
    if ((!is_new && (in_place || known->second)) ||
        program.accesses->ConflictsWith({tensor->id(), in_place})) {
      return InvalidArgument("input ", Quote(name), ": the program changes this tensor in place, ",
                             "so it cannot also have it as another input or by its handle");
    }
  }
  return {};
}

Accesses PlannedCall::accesses() const {
  Accesses accesses;
  if (program) {
    accesses.stored = program->accesses;
  } else {
    for (const Value& value : plan->values) {
      if (value.tensor) accesses.own.push_back({value.tensor->id(), value.changed()});
    }
  }
  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    if (const Tensor* const tensor = bindings.inputs[i].tensor.get()) {
      accesses.own.push_back({tensor->id(), plan->values[plan->inputs[i]].changed()});
    }
  }
  // As reads: they are ordered only against the region's unregistering.
  for (const auto* side : {&bindings.inputs, &bindings.outputs}) {
    for (const Binding& binding : *side) {
      if (binding.region) accesses.own.push_back({binding.region->id(), false});
    }
  }
  return accesses;
}

Result<PlannedCall> PlanCall(const Context& context, const Caller& caller, RunRequest& request,
                             const LoopOptions* loop) {
  PlannedCall call = {.host_bytes = HostBytesOf(request)};
  if (request.call) {
    KS_RETURN_IF_ERROR(PlanStored(context, caller, request, *request.call, loop, call));
  } else {
    KS_ASSIGN_OR_RETURN(ProgramPlan plan, CheckRequest(context, caller, request, call.bindings));
    KS_RETURN_IF_ERROR(FinishPlan(context, request, std::move(plan), call));
  }
  for (size_t i = 0; i < call.plan->outputs.size(); ++i) {
    const PlanOutput& output = call.plan->outputs[i];
    if (output.delivery != Delivery::kResident) continue;
    Result<std::shared_ptr<Tensor>> tensor =
        context.store.NewTensor(*caller.session, call.plan->spec(output), output.automatic);
    KS_RETURN_IF_ERROR(call.plan->InOutput(output, tensor.status()));
    call.bindings.outputs[i].tensor = call.bindings.new_tensors.emplace_back(*std::move(tensor));
  }
  return call;
}

Result<PlannedCall> PlanMerged(const Context& context, const PlannedCall& one, int64_t rows) {
  const Program& program = *one.program;
  PlannedCall call = {.program = one.program};
  for (size_t i = 0; i < one.bindings.inputs.size(); ++i) {
    const Binding& input = one.bindings.inputs[i];
    if (program.info.inputs[i].batched) {
      call.bindings.inputs.emplace_back(Binding{input.spec}).spec.shape[0] = rows;
    } else {
      call.bindings.inputs.push_back(input);
    }
  }
  std::vector<ChosenOutput> outputs;
  outputs.reserve(one.plan->outputs.size());
  for (const PlanOutput& output : one.plan->outputs) {
    outputs.push_back({program.output_indices.at(output.name), Delivery::kDiscard});
  }
  call.bindings.outputs.resize(outputs.size());
  KS_RETURN_IF_ERROR(FindOrMakePlan(context, {}, outputs, std::nullopt, call));
  return call;
}

Result<std::vector<TensorSpec>> InferOutputs(const Context& context, const Program& program,
                                             const NamedSpecs& inputs) {
  const auto bind = [](const TensorSpec& spec) -> Result<Binding> {
    KS_RETURN_IF_ERROR(spec.Validate());
    return Binding{spec};
  };
  KS_ASSIGN_OR_RETURN(const std::vector<Binding> bound, InProgramOrder(program, inputs, bind));
  std::vector<ChosenOutput> all(program.outputs.size());
  for (int i = 0; i < std::ssize(all); ++i) all[i].index = i;
  KS_ASSIGN_OR_RETURN(const ProgramPlan plan, CheckProgram(context, program, bound, all));
  std::vector<TensorSpec> specs;
  specs.reserve(all.size());
  for (const PlanOutput& output : plan.outputs) specs.push_back(plan.spec(output));
  return specs;
}

int64_t HostBytesOf(const RunRequest& request) {
  constexpr int64_t kPlanBytesPerStep = 2048;
  const int64_t steps = std::max<int64_t>(std::ssize(request.steps), 2);
  return request.overhead_bytes + (kPlanBytesPerStep * steps) + TotalBytes(request.payloads);
}

}  // namespace kernelserve::engine
