// The models, and every method that runs nothing.
#include "server/rpc/kserve/models.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <cmath>

#include "kernels/core/names.h"
#include "server/rpc/kserve/methods.h"

namespace kernelserve::rpc::kserve {
namespace {

using inference::ModelRequest;

constexpr const char* kPlatform = "kernelserve";

constexpr std::array<Datatype, 7> kDatatypes = {{{DType::kU8, "UINT8", inference::TYPE_UINT8},
                                                 {DType::kBool, "BOOL", inference::TYPE_BOOL},
                                                 {DType::kI32, "INT32", inference::TYPE_INT32},
                                                 {DType::kI64, "INT64", inference::TYPE_INT64},
                                                 {DType::kF16, "FP16", inference::TYPE_FP16},
                                                 {DType::kBF16, "BF16", inference::TYPE_BF16},
                                                 {DType::kF32, "FP32", inference::TYPE_FP32}}};

bool Takes(const InputDef& input, DType dtype) {
  return std::ranges::count(input.dtypes, dtype) > 0;
}

// There is a typed model for each floating dtype that a required input takes.
std::vector<Model> ModelsOf(const OpDef& op) {
  std::vector<Model> models = {{&op}};
  for (const DType dtype : FloatDTypes()) {
    const auto takes = [&](const InputDef& input) {
      return !input.optional && Takes(input, dtype);
    };
    if (std::ranges::any_of(op.inputs, takes)) models.push_back({&op, dtype});
  }
  return models;
}

Model StoredAsModel(const models::ModelSignature& signature) {
  return {.op = &signature.schema, .stored = &signature};
}

std::vector<Model> AllModels(const Service& service) {
  const models::ModelSignatures& stored = service.options.models;
  std::vector<Model> models;
  for (const auto& [name, signature] : stored) models.push_back(StoredAsModel(signature));
  for (const OpDef* op : service.engine.registry().Ops()) {
    std::ranges::copy_if(ModelsOf(*op), std::back_inserter(models),
                         [&](const Model& model) { return !stored.contains(model.name()); });
  }
  return models;
}

// A description has room for one dtype, and an operator's schema has no shapes and no dtypes of
// outputs. So its tensors are given as [-1], and its outputs as having the model's dtype.
struct TensorMetadata {
  const std::string& name;
  const Datatype& datatype;
  bool optional = false;
  Shape shape = {-1};
};

// An input that a stored model changes in place is marked optional, as it must be a resident
// tensor.
std::vector<TensorMetadata> StoredTensors(const auto& defs, const std::vector<TensorSpec>& specs) {
  std::vector<TensorMetadata> tensors;
  for (size_t i = 0; i < defs.size(); ++i) {
    tensors.push_back({defs[i].name, DatatypeOf(specs[i].dtype), false, specs[i].shape});
    if constexpr (requires { defs[i].in_place; }) tensors.back().optional = defs[i].in_place;
  }
  return tensors;
}

// A typed model lists only the required inputs, as a load generator sends all that are listed. It
// marks them optional, since a resident tensor can stand in for any.
std::vector<TensorMetadata> InputsOf(const Model& model) {
  if (model.stored != nullptr) return StoredTensors(model.op->inputs, model.stored->inputs);
  std::vector<TensorMetadata> tensors;
  for (const InputDef& input : model.op->inputs) {
    const bool optional = input.optional && !input.usual;
    if (model.dtype && optional) continue;
    const DType dtype =
        model.dtype && Takes(input, *model.dtype) ? *model.dtype : input.dtypes.at(0);
    tensors.push_back({input.name, DatatypeOf(dtype), optional || model.dtype.has_value()});
  }
  return tensors;
}

std::vector<TensorMetadata> OutputsOf(const Model& model) {
  if (model.stored != nullptr) return StoredTensors(model.op->outputs, model.stored->outputs);
  std::vector<TensorMetadata> tensors;
  for (const OutputDef& output : model.op->outputs) {
    if (model.dtype && output.on_request) continue;
    tensors.push_back({output.name, DatatypeOf(model.dtype.value_or(DType::kF32))});
  }
  return tensors;
}

Result<Model> Find(Call& call, const ModelRequest& request) {
  const Service& service = call.service();
  return FindModel(service.engine.registry(), service.options.models, request.name(),
                   request.version());
}

Status Readiness(Call& call, const Model& model) {
  KS_RETURN_IF_ERROR(call.service().health());
  if (model.stored != nullptr) return {};
  const engine::Engine& engine = call.service().engine;
  if (!engine.registry().Kernels(model.op->name, engine.device()).empty()) return {};
  return Unimplemented("it has no kernel for ", engine.device().id);
}

// Only a restart mends a failed device.
Result<inference::ServerLiveResponse> ServerLive(Call& call,
                                                 const inference::ServerLiveRequest& /*empty*/) {
  inference::ServerLiveResponse response;
  response.set_live(call.service().engine.health().ok());
  return response;
}

Result<inference::ServerReadyResponse> ServerReady(Call& call,
                                                   const inference::ServerReadyRequest& /*empty*/) {
  inference::ServerReadyResponse response;
  response.set_ready(call.service().health().ok());
  return response;
}

Result<inference::ModelReadyResponse> ModelReady(Call& call, const ModelRequest& request) {
  const Result<Model> model = Find(call, request);
  inference::ModelReadyResponse response;
  response.set_ready(model.ok() && Readiness(call, *model).ok());
  return response;
}

Result<inference::ServerMetadataResponse> ServerMetadata(
    Call& /*call*/, const inference::ServerMetadataRequest& /*empty*/) {
  inference::ServerMetadataResponse response;
  response.set_name(kPlatform);
  response.set_version(KERNELSERVE_VERSION);
  for (const char* extension : {"model_configuration", "parameters", "statistics",
                                "system_shared_memory", "cuda_shared_memory"}) {
    response.add_extensions(extension);
  }
  return response;
}

Result<inference::ModelMetadataResponse> ModelMetadata(Call& call, const ModelRequest& request) {
  KS_ASSIGN_OR_RETURN(const Model model, Find(call, request));
  inference::ModelMetadataResponse response;
  response.set_name(model.name());
  response.add_versions(kModelVersion);
  response.set_platform(kPlatform);
  const auto describe = [](const TensorMetadata& metadata, auto& tensor) {
    tensor.set_name(metadata.name);
    tensor.set_datatype(std::string(metadata.datatype.name));
    tensor.mutable_shape()->Add(metadata.shape.begin(), metadata.shape.end());
  };
  for (const TensorMetadata& metadata : InputsOf(model)) describe(metadata, *response.add_inputs());
  for (const TensorMetadata& metadata : OutputsOf(model))
    describe(metadata, *response.add_outputs());
  return response;
}

Result<inference::ModelConfigResponse> ModelConfig(Call& call, const ModelRequest& request) {
  KS_ASSIGN_OR_RETURN(const Model model, Find(call, request));
  inference::ModelConfigResponse response;
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(model.name());
  config.set_platform(kPlatform);
  config.set_backend(kPlatform);
  const auto describe = [](const TensorMetadata& metadata, auto* tensor) {
    tensor->set_name(metadata.name);
    tensor->set_data_type(metadata.datatype.number);
    tensor->mutable_dims()->Add(metadata.shape.begin(), metadata.shape.end());
    return tensor;
  };
  for (const TensorMetadata& metadata : InputsOf(model)) {
    describe(metadata, config.add_input())->set_optional(metadata.optional);
  }
  for (const TensorMetadata& metadata : OutputsOf(model)) describe(metadata, config.add_output());
  return response;
}

Result<inference::RepositoryIndexResponse> RepositoryIndex(
    Call& call, const inference::RepositoryIndexRequest& request) {
  inference::RepositoryIndexResponse response;
  for (const Model& model : AllModels(call.service())) {
    const Status readiness = Readiness(call, model);
    if (request.ready() && !readiness.ok()) continue;
    auto& entry = *response.add_models();
    entry.set_name(model.name());
    entry.set_version(kModelVersion);
    entry.set_state(readiness.ok() ? "READY" : "UNAVAILABLE");
    entry.set_reason(readiness.message());
  }
  return response;
}

class StatisticsHandler final : public Handler {
 public:
  StatisticsHandler(Call& call, std::shared_ptr<Statistics> statistics)
      : Handler(call), statistics_(std::move(statistics)) {}

  Status OnMessage(const grpc::ByteBuffer& message) override {
    ModelRequest request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    std::vector<Model> models;
    if (request.name().empty()) {
      models = AllModels(call().service());
    } else {
      KS_ASSIGN_OR_RETURN(models.emplace_back(), Find(call(), request));
    }
    inference::ModelStatisticsResponse response;
    for (const Model& model : models) *response.add_model_stats() = statistics_->Of(model);
    call().Reply({wire::Encode(response)});
    return {};
  }

 private:
  const std::shared_ptr<Statistics> statistics_;
};

void Add(double micros, inference::StatisticDuration* total) {
  total->set_count(total->count() + 1);
  total->set_ns(total->ns() + static_cast<uint64_t>(std::max(micros, 0.0) * 1e3));
}

}  // namespace

Result<Model> FindModel(const Registry& registry, const models::ModelSignatures& stored,
                        std::string_view name, std::string_view version) {
  if (!version.empty() && version != kModelVersion) {
    return NotFound("there is no version ", Quote(version), "; every model has only version 1");
  }
  if (const auto found = stored.find(name); found != stored.end()) {
    return StoredAsModel(found->second);
  }
  const Result<const OpDef*> exact = registry.FindOp(name);
  if (exact.ok()) return Model{*exact};
  if (const Result<const OpDef*> op = registry.FindOp(name.substr(0, name.rfind('_'))); op.ok()) {
    for (const Model& model : ModelsOf(**op)) {
      if (model.name() == name) return model;
    }
  }
  if (stored.empty()) return NotFound(exact.status().message());
  return NotFound("there is no model or operator ", Quote(name), "; the stored models are: ",
                  JoinNames(stored, [](const auto& model) { return Quote(model.first); }));
}

const Datatype& DatatypeOf(DType dtype) {
  const auto* found = std::ranges::find(kDatatypes, dtype, &Datatype::dtype);
  return found == kDatatypes.end() ? DatatypeOf(DType::kU8) : *found;
}

Result<DType> ParseDatatype(std::string_view name) {
  const auto* found = std::ranges::find(kDatatypes, name, &Datatype::name);
  if (found != kDatatypes.end()) return found->dtype;
  return InvalidArgument("its datatype is ", Quote(name), "; expected one of ",
                         JoinNames(kDatatypes, &Datatype::name));
}

void Statistics::Record(const Model& model, const Result<engine::RunResult>& result,
                        Clock::duration time) {
  const std::string name = model.name();
  const absl::MutexLock lock(&mutex_);
  inference::ModelStatistics& totals = by_model_[name];
  inference::InferStatistics& phases = *totals.mutable_inference_stats();
  totals.set_last_inference(absl::ToUnixMillis(absl::Now()));
  Add(engine::ToMicros(time), result.ok() ? phases.mutable_success() : phases.mutable_fail());
  if (!result.ok()) return;
  totals.set_inference_count(phases.success().count());
  double& executions = executions_[name];
  executions += result->timing.batch_share();
  totals.set_execution_count(std::llround(executions));
  Add(result->timing.queue_us, phases.mutable_queue());
  Add(result->timing.upload_us, phases.mutable_compute_input());
  Add(result->timing.kernel_us, phases.mutable_compute_infer());
  Add(result->timing.download_us, phases.mutable_compute_output());
}

inference::ModelStatistics Statistics::Of(const Model& model) {
  const absl::MutexLock lock(&mutex_);
  inference::ModelStatistics totals = by_model_[model.name()];
  totals.set_name(model.name());
  totals.set_version(kModelVersion);
  return totals;
}

std::vector<Method> Methods() {
  const auto statistics = std::make_shared<Statistics>();
  std::vector<Method> methods = {
      {.path = "/inference.GRPCInferenceService/ServerLive",
       .make_handler = Make<Immediate<inference::ServerLiveRequest, ServerLive>>,
       .while_draining = WhileDraining::kAlways,
       .is_probe = true},
      {.path = "/inference.GRPCInferenceService/ServerReady",
       .make_handler = Make<Immediate<inference::ServerReadyRequest, ServerReady>>,
       .while_draining = WhileDraining::kAlways,
       .is_probe = true},
      {.path = "/inference.GRPCInferenceService/ModelReady",
       .make_handler = Make<Immediate<ModelRequest, ModelReady>>,
       .while_draining = WhileDraining::kAlways},
      {"/inference.GRPCInferenceService/ServerMetadata",
       Make<Immediate<inference::ServerMetadataRequest, ServerMetadata>>},
      {"/inference.GRPCInferenceService/ModelMetadata",
       Make<Immediate<ModelRequest, ModelMetadata>>},
      {"/inference.GRPCInferenceService/ModelConfig", Make<Immediate<ModelRequest, ModelConfig>>},
      {"/inference.GRPCInferenceService/ModelStatistics", MakeWith<StatisticsHandler>(statistics)},
      {"/inference.GRPCInferenceService/RepositoryIndex",
       Make<Immediate<inference::RepositoryIndexRequest, RepositoryIndex>>}};
  std::ranges::move(SharedMemoryMethods(), std::back_inserter(methods));
  std::ranges::move(InferMethods(statistics), std::back_inserter(methods));
  return methods;
}

}  // namespace kernelserve::rpc::kserve
