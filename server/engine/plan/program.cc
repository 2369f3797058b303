#include "server/engine/plan/program.h"

#include <map>
#include <set>
#include <utility>

#include "server/engine/plan/batch_axis.h"
#include "server/engine/plan/bindings.h"
#include "server/engine/plan/plan_cache.h"
#include "server/engine/plan/step_rules.h"

namespace kernelserve::engine {
namespace {

// What a program holds in host memory beyond the size of its message.
constexpr int64_t kStoredBytesPerStep = 1024;
// A slow disk behind a mapped file, so that the estimate errs long.
constexpr double kConstantBytesPerSecond = 1e9;

struct Constant {
  std::shared_ptr<Tensor> tensor;
  HostBytes bytes;
};

class ProgramBuilder {
 public:
  ProgramBuilder(const Context& context, const Caller& caller, ProgramRequest& request,
                 Program& program)
      : context_(context), caller_(caller), request_(request), program_(program) {}

  Result<std::vector<Constant>> Build() && {
    std::vector<Step>& steps = request_.steps;
    for (size_t i = 0; i < steps.size(); ++i) {
      KS_RETURN_IF_ERROR(InStep(i, steps.size(), AddStep(steps[i]), steps[i].label));
    }
    if (request_.outputs.empty()) AddDefaultOutputs();
    for (const ProgramOutput& output : request_.outputs) {
      KS_RETURN_IF_ERROR(AddOutput(output).WithContext("output " + Quote(output.name)));
    }
    for (const auto& [name, spec] : request_.declared) {
      const auto input = program_.input_indices.find(name);
      if (input == program_.input_indices.end()) {
        return InvalidArgument("input ", Quote(name), " is declared, but no step uses it");
      }
      program_.info.inputs[input->second].declared = spec;
    }
    KS_RETURN_IF_ERROR(LinkBatchAxis(request_, ops_, program_));
    program_.info.steps = std::ssize(steps);
    program_.steps = std::move(steps);
    return std::move(constants_);
  }

 private:
  Status AddStep(Step& step) {
    KS_RETURN_IF_ERROR(CheckNameLength("its label", step.label));
    KS_ASSIGN_OR_RETURN(const OpDef* const op, context_.registry.FindOp(step.op));
    if (!step.outputs.empty()) {
      return InvalidArgument(op->name, ": a program's step lists no outputs; the program does");
    }
    for (auto& [name, input] : step.inputs) {
      const int index = op->InputIndex(name);
      if (index < 0) {
        return InvalidArgument(op->name, ": unknown input ", Quote(name),
                               "; the inputs are: ", JoinNames(op->inputs, &InputDef::name));
      }
      const bool in_place = op->inputs[index].in_place;
      Result<const Tensor*> named = AddInput(input, in_place);
      KS_RETURN_IF_ERROR(InInput(*op, name, named.status()));
      if (in_place && !std::holds_alternative<ProgramInput>(input)) {
        KS_RETURN_IF_ERROR(CheckMayChange(name, *named).WithContext(op->name));
      }
    }
    ops_.push_back(op);
    return {};
  }

  // Returns the session's or the server's tensor that it names, or null.
  Result<const Tensor*> AddInput(Input& input, bool in_place) {
    if (const auto* resident = std::get_if<ResidentInput>(&input)) {
      return AddNamedTensor(resident->handle, in_place);
    }
    if (const auto* source = std::get_if<StepOutputInput>(&input)) {
      KS_RETURN_IF_ERROR(FindSource(*source).status());
    } else if (const auto* bound = std::get_if<ProgramInput>(&input)) {
      KS_RETURN_IF_ERROR(AddProgramInput(bound->name, in_place));
    } else if (const auto* given = std::get_if<InlineInput>(&input)) {
      KS_ASSIGN_OR_RETURN(input, AddConstant(*given));
    } else {
      return InvalidArgument(
          "a program cannot keep shared memory; make it a program_input, and bind it at each call");
    }
    return nullptr;
  }

  Result<const Tensor*> AddNamedTensor(const std::string& handle, bool in_place) {
    std::shared_ptr<Tensor>& tensor = program_.tensors[handle];
    if (!tensor) {
      KS_ASSIGN_OR_RETURN(tensor, context_.store.FindSealed(*caller_.session, handle));
      program_.named.push_back(tensor);
    }
    program_.accesses->Add({tensor->id(), in_place});
    return tensor.get();
  }

  Status AddProgramInput(const std::string& name, bool in_place) {
    KS_RETURN_IF_ERROR(CheckName("its program_input", name));
    std::vector<ProgramInfo::Input>& inputs = program_.info.inputs;
    const auto [known, is_new] = program_.input_indices.try_emplace(name, inputs.size());
    if (is_new) inputs.push_back({name});
    inputs[known->second].in_place |= in_place;
    return {};
  }

  // Its handle is never published, so no caller can name it.
  Result<ResidentInput> AddConstant(const InlineInput& input) {
    KS_ASSIGN_OR_RETURN(const Binding given,
                        BindInput(context_, caller_, input, request_.payloads));
    std::string& handle = constant_handles_[{input.payload, StrCat(input.spec)}];
    if (handle.empty()) {
      KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor,
                          context_.store.NewTensor(*caller_.session, given.spec));
      handle = tensor->info().handle;
      program_.tensors[handle] = tensor;
      constants_.push_back({tensor, request_.payloads[input.payload]});
    }
    return ResidentInput{handle};
  }

  Result<Program::Output> FindSource(const StepOutputInput& source) const {
    KS_RETURN_IF_ERROR(CheckIsEarlier(source, std::ssize(ops_)));
    const OpDef& op = *ops_[source.step];
    KS_ASSIGN_OR_RETURN(const int index, FindOutput(op, source));
    return Program::Output{static_cast<int>(source.step), index, op.outputs[index].name};
  }

  void AddDefaultOutputs() {
    const auto last = static_cast<uint32_t>(ops_.size() - 1);
    for (const OutputDef& def : ops_.back()->outputs) {
      if (!def.on_request) request_.outputs.push_back({def.name, {last, def.name}});
    }
  }

  Status AddOutput(const ProgramOutput& output) {
    KS_RETURN_IF_ERROR(CheckName("its name", output.name));
    KS_ASSIGN_OR_RETURN(Program::Output source, FindSource(output.source));
    if (!program_.output_indices.try_emplace(output.name, program_.outputs.size()).second) {
      return InvalidArgument("another output has this name");
    }
    if (!sources_.emplace(source.step, source.index).second) {
      return InvalidArgument("another output is the same output of step ", source.step);
    }
    program_.outputs.push_back(std::move(source));
    program_.info.outputs.push_back(output.name);
    return {};
  }

  static Status CheckName(std::string_view what, std::string_view name) {
    return name.empty() ? InvalidArgument(what, " is empty") : CheckNameLength(what, name);
  }

  const Context& context_;
  const Caller& caller_;
  ProgramRequest& request_;
  Program& program_;
  std::vector<const OpDef*> ops_;  // Of the steps so far.
  std::vector<Constant> constants_;
  std::map<std::pair<uint32_t, std::string>, std::string>
      constant_handles_;  // By payload and spec.
  std::set<std::pair<int, int>> sources_;
};

class CreateProgramJob final : public Job {
 public:
  CreateProgramJob(const Context& context, Caller caller, std::shared_ptr<Program> program,
                   std::vector<Constant> constants, Reservation host, Callback<ProgramInfo> done)
      : Job(JobKind::kAllocate, std::move(caller)),
        context_(context),
        program_(std::move(program)),
        constants_(std::move(constants)),
        host_(std::move(host)),
        done_(std::move(done)) {
    for (const Constant& constant : constants_) {
      tensors_.push_back(constant.tensor);
      seconds_ += static_cast<double>(constant.tensor->spec().bytes()) / kConstantBytesPerSecond;
    }
  }

  double estimated_seconds() const override { return seconds_; }
  Status Acquire() override { return AllocateTensors(context_.memory, tensors_); }

  Status Execute(StreamWorker& worker) override {
    for (const auto& [tensor, bytes] : constants_) {
      KS_RETURN_IF_ERROR(worker.Upload(tensor->data(), bytes.pieces));
    }
    KS_RETURN_IF_ERROR(worker.Synchronize());
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    KS_ASSIGN_OR_RETURN(
        info_, context_.store.PublishProgram(*caller().session, program_, caller().release_key));
    return {};
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::move(info_)); }

 private:
  const Context& context_;
  const std::shared_ptr<Program> program_;
  const std::vector<Constant> constants_;
  std::vector<std::shared_ptr<Tensor>> tensors_;
  const Reservation host_;
  double seconds_ = 0;
  Callback<ProgramInfo> done_;
  ProgramInfo info_;
};

}  // namespace

Program::Program(const Context& context) : id(context.store.NewId()), plans(context.plans) {}

Program::~Program() { plans.Forget(id); }

Result<std::shared_ptr<const Program>> FindProgram(const Context& context, Session& session,
                                                   std::string_view name) {
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<const StoredProgram> program,
                      context.store.FindProgram(session, name));
  return std::static_pointer_cast<const Program>(program);
}

Result<std::shared_ptr<const Program>> BuildProgram(const Context& context, const Caller& caller,
                                                    ProgramRequest request) {
  KS_RETURN_IF_ERROR(CheckStepCount(context.limits, std::ssize(request.steps)));
  auto program = std::make_shared<Program>(context);
  KS_RETURN_IF_ERROR(ProgramBuilder(context, caller, request, *program).Build().status());
  return program;
}

Result<std::unique_ptr<Job>> MakeCreateProgramJob(const Context& context, Caller caller,
                                                  ProgramRequest request,
                                                  Callback<ProgramInfo> done) {
  const int64_t steps = std::ssize(request.steps);
  KS_RETURN_IF_ERROR(CheckStepCount(context.limits, steps));
  auto program = std::make_shared<Program>(context);
  KS_ASSIGN_OR_RETURN(std::vector<Constant> constants,
                      ProgramBuilder(context, caller, request, *program).Build());
  const int64_t parts = steps + std::ssize(program->outputs) + std::ssize(program->info.inputs);
  KS_ASSIGN_OR_RETURN(program->host,
                      context.store.ReserveForProgram(
                          *caller.session, request.overhead_bytes + (kStoredBytesPerStep * parts)));
  const int64_t payload_bytes = request.payloads_are_mapped ? 0 : TotalBytes(request.payloads);
  KS_ASSIGN_OR_RETURN(Reservation host, context.memory.ReserveHost(payload_bytes, caller.client));
  return std::make_unique<CreateProgramJob>(context, std::move(caller), std::move(program),
                                            std::move(constants), std::move(host), std::move(done));
}

}  // namespace kernelserve::engine
