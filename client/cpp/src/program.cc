// Storing, finding and releasing programs, and their loops.
#include <absl/container/flat_hash_map.h>

#include <tuple>
#include <utility>

#include "client/cpp/src/program_state.h"
#include "client/cpp/src/replica_set.h"
#include "client/cpp/src/request.h"
#include "kernelserve/client.h"
#include "kernelserve/v1/program.pb.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {
namespace internal {
namespace {

ProgramInfo DescribeProgram(const v1::ProgramInfo& program) {
  ProgramInfo info = {.handle = program.handle(),
                      .outputs = {program.outputs().begin(), program.outputs().end()},
                      .steps = program.steps()};
  if (program.has_batch_axis()) info.batch_axis = program.batch_axis();
  for (const v1::ProgramInput& input : program.inputs()) {
    info.inputs.push_back(
        {.name = input.name(), .in_place = input.in_place(), .batched = input.batched()});
    // The sizes may be -1, so the spec cannot be converted whole.
    const v1::TensorSpec& spec = input.spec();
    if (const Result<DType> dtype = wire::FromProto(spec.dtype()); dtype.ok()) {
      info.inputs.back().spec = {*dtype, {spec.shape().begin(), spec.shape().end()}};
    }
  }
  return info;
}

Result<std::vector<ProgramInfo>> QueryPrograms(ReplicaSet& replicas,
                                               const v1::ListProgramsRequest& request,
                                               const CallOptions& options) {
  v1::ListProgramsResponse reply;
  KS_RETURN_IF_ERROR(replicas.Route(
      {.at_home = true}, options, [&](Connection& connection, const CallContext& context) {
        return connection.Call(wire::kListProgramsPath, request, reply, context);
      }));
  std::vector<ProgramInfo> programs;
  for (const v1::ProgramInfo& program : reply.programs()) {
    programs.push_back(DescribeProgram(program));
  }
  return programs;
}

// Turns the host tensors among the steps' inputs into Weights, which can be uploaded again.
class ConstantKeeper {
 public:
  Status Keep(Input& input) {
    const auto* owned = std::get_if<Tensor>(&input);
    const auto* lent = std::get_if<TensorView>(&input);
    if (owned == nullptr && lent == nullptr) return {};
    const TensorView view = owned != nullptr ? owned->view() : *lent;
    KS_RETURN_IF_ERROR(HostTensor{view}.Validate());
    const Key key = {view.data, view.spec.dtype, view.spec.shape};
    if (!kept_.contains(key)) {
      const std::span bytes(static_cast<const std::byte*>(view.data), view.spec.bytes());
      KS_ASSIGN_OR_RETURN(Tensor tensor,
                          owned != nullptr ? *owned : Tensor::FromBytes(view.spec, bytes));
      kept_.emplace(key, Weights(std::move(tensor)));
    }
    input = kept_.at(key);
    return {};
  }

 private:
  using Key = std::tuple<const void*, DType, Shape>;

  absl::flat_hash_map<Key, Weights> kept_;
};

// `rounds` counts those that the server has answered, even after an error.
Status StreamRounds(Connection& connection, PendingRun& run, const CallContext& context,
                    const Client::OnRound& on_round, uint64_t& rounds) {
  StreamCall stream(connection.Target(wire::kRunLoopPath, context));
  stream.Write(wire::Encode(run.request(), run.payloads()));
  bool wanted = true;
  for (grpc::ByteBuffer message; stream.Read(message);) {
    if (message.Length() == 0) {  // The loop is over, and the status follows a half-close.
      stream.WritesDone();
      continue;
    }
    ++rounds;
    if (!wanted) continue;
    v1::RunResponse reply;
    KS_ASSIGN_OR_RETURN(const std::vector<wire::Payload> payloads,
                        wire::Decode(message, reply, wire::kMaxStepFieldBytes));
    KS_ASSIGN_OR_RETURN(RunResult result, run.Read(reply, payloads));
    wanted = on_round(std::move(result));
    if (!wanted) stream.Write(wire::Encode(v1::RunRequest()));
  }
  const Status status = stream.Finish();
  return status.ok() ? status : run.Fail(connection.HandleError(status));
}

}  // namespace

Result<Program> ProgramState::Create(ReplicaSet& replicas, ProgramDefinition given,
                                     const CallOptions& options) {
  std::vector<Step>& steps = given.steps;
  ConstantKeeper constants;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (!steps[i].outputs.empty() || steps[i].keep || !steps[i].into.empty()) {
      return InvalidArgument("step ", i, " has outputs, keep or into; a program names its ",
                             "outputs apart from its steps, and each call says where they go");
    }
    for (auto& [name, input] : steps[i].inputs) {
      KS_RETURN_IF_ERROR(
          constants.Keep(input).WithContext(StrCat("step ", i, ": input ", Quote(name))));
    }
  }
  const auto definition = std::make_shared<const ProgramDefinition>(std::move(given));
  const Placement of_steps = Placement::Of(definition->steps);
  auto state = std::make_shared<ProgramState>();
  state->owned_ = true;
  state->replica_ = of_steps.replica;
  {
    const absl::MutexLock lock(&state->mutex_);
    state->definition_ = definition;
  }
  Placement placement = of_steps;
  placement.at_home = true;
  placement.steps = {};  // Storing them runs none of them, so it is safe to repeat.
  const auto attempt = [&](Connection& connection, const CallContext& context) {
    state->changes_a_tensor_ = of_steps.MayChangeATensor(connection, context);
    const auto store = [&]() -> Result<std::string> {
      KS_ASSIGN_OR_RETURN(state->info_, Store(*definition, connection, context));
      return state->info_.handle;
    };
    return state->copies_.FindOrMake(connection, context, store).status();
  };
  KS_RETURN_IF_ERROR(replicas.Route(placement, options, attempt));
  return Program(std::move(state));
}

Program ProgramState::Attach(ProgramInfo info) {
  auto state = std::make_shared<ProgramState>();
  state->info_ = std::move(info);
  return Program(std::move(state));
}

Result<ProgramInfo> ProgramState::Store(const ProgramDefinition& definition, Connection& connection,
                                        const CallContext& context) {
  v1::CreateProgramRequest request;
  request.set_release_key(connection.NewReleaseKey());
  InputPacker packer(connection, context);
  for (const Step& step : definition.steps) {
    const int index = request.steps_size();
    const Status packed = packer.Pack(step, *request.add_steps());
    if (!packed.ok()) return packed.WithContext(StrCat("step ", index));
  }
  for (const auto& [name, from] : definition.outputs) {
    v1::ProgramOutput& output = *request.add_outputs();
    output.set_name(name);
    output.mutable_from_step()->set_step(from.step);
    output.mutable_from_step()->set_output(from.output);
  }
  if (definition.batch_axis) request.set_batch_axis(*definition.batch_axis);
  for (const std::string& name : definition.unbatched_inputs) request.add_unbatched_inputs(name);
  v1::CreateProgramResponse reply;
  const Status status = connection.Call(wire::kCreateProgramPath, request, reply, context);
  if (status.ok()) return DescribeProgram(reply.program());
  packer.NoteFailure(status);
  connection.ReleaseIfOrphaned(status, request.release_key());
  return status;
}

Placement ProgramState::placement() const {
  Placement placement = {.changes_a_tensor = changes_a_tensor_};
  if (!replica_.empty()) placement.Bind(replica_);
  return placement;
}

Result<std::string> ProgramState::HandleOn(Connection& connection, const CallContext& context) {
  if (!owned_) return info_.handle;
  return copies_.FindOrMake(connection, context, [&]() -> Result<std::string> {
    mutex_.Lock();
    const std::shared_ptr<const ProgramDefinition> definition = definition_;
    mutex_.Unlock();
    if (!definition) return NotFound("the program was released");
    const Result<ProgramInfo> stored = Store(*definition, connection, context);
    if (!stored.ok()) return stored.status().WithContext("cannot store the program on the server");
    return stored->handle;
  });
}

void ProgramState::NoteFailure(Connection& connection, const std::string& handle,
                               const Status& status) {
  if (owned_ && IsProgramLost(status)) copies_.Forget(connection, handle);
}

Status ProgramState::Release() {
  if (!owned_) return FailedPrecondition(Quote(info_.handle), " is not this client's to release");
  mutex_.Lock();
  const std::shared_ptr<const ProgramDefinition> weights_go_last =
      std::exchange(definition_, nullptr);
  mutex_.Unlock();
  return copies_.Release();
}

}  // namespace internal

Program::Program(std::shared_ptr<internal::ProgramState> state) : state_(std::move(state)) {}

const ProgramInfo& Program::info() const { return state_->info(); }
Status Program::Release() const { return state_->Release(); }

Result<Program> Client::CreateProgram(std::vector<Step> steps, std::vector<ProgramOutput> outputs,
                                      const CallOptions& options) const {
  return DefineProgram({std::move(steps), std::move(outputs)}, options);
}

Result<Program> Client::DefineProgram(ProgramDefinition definition,
                                      const CallOptions& options) const {
  return internal::ProgramState::Create(*replicas_, std::move(definition), options);
}

Result<Program> Client::GetModel(const std::string& name, const CallOptions& options) const {
  v1::ListProgramsRequest request;
  request.add_handles(name);
  KS_ASSIGN_OR_RETURN(std::vector<ProgramInfo> found,
                      internal::QueryPrograms(*replicas_, request, options));
  if (found.empty()) return NotFound("the server has no model ", Quote(name));
  return internal::ProgramState::Attach(std::move(found.front()));
}

Result<std::vector<ProgramInfo>> Client::ListModels(const CallOptions& options) const {
  v1::ListProgramsRequest request;
  request.set_models(true);
  return internal::QueryPrograms(*replicas_, request, options);
}

Result<std::vector<ProgramInfo>> Client::ListPrograms(const CallOptions& options) const {
  return internal::QueryPrograms(*replicas_, {}, options);
}

Result<uint64_t> Client::RunLoop(const ProgramCall& call, const Loop& loop, const OnRound& on_round,
                                 const CallOptions& options) const {
  const absl::Time deadline = internal::DeadlineAfter(options.timeout);
  uint64_t rounds = 0;
  Status end;
  const auto attempt = [&](internal::Connection& connection,
                           internal::CallContext context) -> Status {
    context.deadline = deadline;
    KS_ASSIGN_OR_RETURN(internal::PendingRun run,
                        internal::PendingRun::Prepare(connection, call, options, context));
    run.SetLoop(loop);
    end = internal::StreamRounds(connection, run, context, on_round, rounds);
    // Another attempt would give the caller the first rounds twice.
    return rounds == 0 ? end : Status();
  };
  KS_RETURN_IF_ERROR(replicas_->Route(internal::Placement::Of(call), options, attempt));
  if (end.ok()) return rounds;
  return end.WithReason(ErrorReason::kNone).WithContext(StrCat("after ", rounds, " rounds"));
}

}  // namespace kernelserve::client
