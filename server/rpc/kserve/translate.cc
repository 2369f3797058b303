#include "server/rpc/kserve/translate.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "kernels/core/attr_coercion.h"
#include "kernels/core/names.h"
#include "server/rpc/messages.h"

namespace kernelserve::rpc::kserve {
namespace {

using inference::InferParameter;
using inference::InferTensor;
using Parameters = google::protobuf::Map<std::string, InferParameter>;

constexpr std::string_view kKeep = "keep.";
constexpr std::string_view kRelease = "release.";

Result<AttrValue> ValueOf(const InferParameter& parameter) {
  if (parameter.has_bool_param()) return AttrValue(parameter.bool_param());
  if (parameter.has_int64_param()) return AttrValue(parameter.int64_param());
  if (parameter.has_double_param()) return AttrValue(parameter.double_param());
  if (parameter.has_string_param()) return AttrValue(parameter.string_param());
  if (!parameter.has_uint64_param()) return InvalidArgument("it has no value");
  const uint64_t value = parameter.uint64_param();
  if (std::in_range<int64_t>(value)) return AttrValue(static_cast<int64_t>(value));
  return AttrValue(static_cast<double>(value));
}

// The server's own parameters are converted as an operator's attributes are.
template <typename T>
Result<T> As(AttrType type, const std::string& name, const AttrValue& value) {
  KS_ASSIGN_OR_RETURN(const AttrValue typed, CoerceAttr({name, type, std::nullopt, ""}, value));
  return std::get<T>(typed);
}

// Ignoring one, such as `classification`, would give an answer that was not asked for.
Status CheckNoParameters(const Parameters& parameters) {
  if (parameters.contains("shared_memory_region")) return NoSharedMemory();
  if (parameters.empty()) return {};
  return InvalidArgument("the parameter ", Quote(parameters.begin()->first), " is not supported");
}

template <typename Element, typename Values>
Result<engine::HostBytes> Pack(const Values& values, const TensorSpec& spec) {
  if (values.size() != spec.elements()) {
    return InvalidArgument(spec, " has ", spec.elements(), " elements, but its contents have ",
                           values.size(), " of that type");
  }
  const auto owner = std::make_shared<std::vector<Element>>(values.begin(), values.end());
  return engine::HostBytes{{std::as_bytes(std::span(*owner))}, owner};
}

Result<engine::HostBytes> FromContents(const inference::InferTensorContents& contents,
                                       const TensorSpec& spec) {
  switch (spec.dtype) {
    case DType::kBool:
      return Pack<uint8_t>(contents.bool_contents(), spec);
    case DType::kU8:
      for (const uint32_t value : contents.uint_contents()) {
        if (!std::in_range<uint8_t>(value)) return InvalidArgument(value, " is not a UINT8");
      }
      return Pack<uint8_t>(contents.uint_contents(), spec);
    case DType::kI32:
      return Pack<int32_t>(contents.int_contents(), spec);
    case DType::kI64:
      return Pack<int64_t>(contents.int64_contents(), spec);
    case DType::kF32:
      return Pack<float>(contents.fp32_contents(), spec);
    default:
      return InvalidArgument(spec.dtype, " can be sent only in raw_input_contents");
  }
}

class Translator {
 public:
  Translator(const OpDef& op, engine::TensorStore& store, engine::Caller& caller)
      : op_(op), store_(store), caller_(caller), step_{.op = op.name} {}

  Result<Inference> Translate(const inference::ModelInferRequest& request,
                              std::vector<wire::Payload> raw) && {
    KS_RETURN_IF_ERROR(AddTensors(request, std::move(raw)));
    for (const auto& [name, parameter] : request.parameters()) {
      KS_RETURN_IF_ERROR(AddParameter(name, parameter).WithContext("parameter " + Quote(name)));
    }
    KS_RETURN_IF_ERROR(AddPrefixed());
    KS_RETURN_IF_ERROR(AddOutputs(request));
    for (const std::string& name : released_) {
      const auto* input = std::get_if<engine::ResidentInput>(FindInput(name));
      if (input == nullptr) {
        return InvalidArgument("cannot release ", Quote(name), ": it is not a resident input");
      }
      inference_.release.push_back(input->handle);
    }
    inference_.run.steps.push_back(std::move(step_));
    return std::move(inference_);
  }

 private:
  const engine::Input* FindInput(std::string_view name) const {
    for (const auto& [given, input] : step_.inputs) {
      if (given == name) return &input;
    }
    return nullptr;
  }

  Status AddInput(const std::string& name, engine::Input input) {
    if (op_.InputIndex(name) < 0) {
      return InvalidArgument("there is no such input; the inputs are: ",
                             JoinNames(op_.inputs, &InputDef::name));
    }
    if (FindInput(name) != nullptr) return InvalidArgument("the input is given twice");
    step_.inputs.emplace_back(name, std::move(input));
    return {};
  }

  Status AddTensors(const inference::ModelInferRequest& request, std::vector<wire::Payload> raw) {
    for (const InferTensor& tensor : request.inputs()) {
      KS_RETURN_IF_ERROR(
          CheckNoParameters(tensor.parameters()).WithContext("input " + Quote(tensor.name())));
    }
    if (!raw.empty() && std::ssize(raw) != request.inputs_size()) {
      return InvalidArgument("the request has ", request.inputs_size(), " inputs, but ", raw.size(),
                             " raw_input_contents");
    }
    for (int i = 0; i < request.inputs_size(); ++i) {
      const InferTensor& tensor = request.inputs(i);
      KS_RETURN_IF_ERROR(AddTensor(tensor, raw.empty() ? nullptr : &raw[i])
                             .WithContext("input " + Quote(tensor.name())));
    }
    return {};
  }

  Status AddTensor(const InferTensor& tensor, wire::Payload* raw) {
    KS_ASSIGN_OR_RETURN(const DType dtype, ParseDatatype(tensor.datatype()));
    const TensorSpec spec = {dtype, {tensor.shape().begin(), tensor.shape().end()}};
    KS_RETURN_IF_ERROR(spec.Validate());
    std::vector<engine::HostBytes>& payloads = inference_.run.payloads;
    KS_RETURN_IF_ERROR(
        AddInput(tensor.name(), engine::InlineInput{spec, static_cast<uint32_t>(payloads.size())}));
    if (raw == nullptr) {
      KS_ASSIGN_OR_RETURN(payloads.emplace_back(), FromContents(tensor.contents(), spec));
    } else if (tensor.contents().ByteSizeLong() > 0) {
      return InvalidArgument("it has contents, but the request has raw_input_contents");
    } else {
      payloads.push_back(ToHostBytes(std::move(*raw)));
    }
    return {};
  }

  Status AddParameter(const std::string& name, const InferParameter& parameter) {
    KS_ASSIGN_OR_RETURN(AttrValue value, ValueOf(parameter));
    if (name == "priority" || name.starts_with("triton_")) return {};
    if (name == "timeout") {
      KS_ASSIGN_OR_RETURN(const int64_t micros, As<int64_t>(AttrType::kInt, name, value));
      return SetTimeout(micros);
    }
    if (name.starts_with(kResident)) {
      KS_ASSIGN_OR_RETURN(std::string handle, As<std::string>(AttrType::kString, name, value));
      return AddInput(name.substr(kResident.size()), engine::ResidentInput{std::move(handle)});
    }
    if (name == "kernel" || name == "resident_prefix") {
      KS_ASSIGN_OR_RETURN(std::string text, As<std::string>(AttrType::kString, name, value));
      if (name == "kernel") {
        step_.kernel = std::move(text);
      } else {
        prefix_ = std::move(text);
      }
    } else if (name.starts_with(kKeep) || name.starts_with(kRelease)) {
      KS_ASSIGN_OR_RETURN(const bool chosen, As<bool>(AttrType::kBool, name, value));
      std::set<std::string>& names = name.starts_with(kKeep) ? kept_ : released_;
      if (chosen) names.insert(name.substr(name.find('.') + 1));
    } else {
      step_.attrs[name] = std::move(value);
    }
    return {};
  }

  Status SetTimeout(int64_t micros) {
    if (micros < 0) return InvalidArgument("it is negative");
    const std::chrono::microseconds timeout(micros);
    // Zero means none, and a huge one would overflow the clock.
    if (micros > 0 && timeout < std::chrono::years(1)) {
      caller_.deadline = std::min(caller_.deadline, caller_.arrival + timeout);
    }
    return {};
  }

  Status AddPrefixed() {
    if (!prefix_) return {};
    std::string& prefix = *prefix_;
    if (!prefix.empty() && !prefix.ends_with('.') && !prefix.ends_with('/')) prefix += '.';
    bool any = false;
    for (const InputDef& def : op_.inputs) {
      const std::string name = prefix + def.name;
      if (!store_.FindSealed(*caller_.session, name).ok()) continue;
      any = true;
      if (FindInput(def.name) == nullptr)
        step_.inputs.emplace_back(def.name, engine::ResidentInput{name});
    }
    if (any) return {};
    return NotFound("no preloaded tensor is named ", Quote(prefix),
                    " and then one of: ", JoinNames(op_.inputs, &InputDef::name));
  }

  // A kept output need not be among the requested ones.
  Status AddOutputs(const inference::ModelInferRequest& request) {
    const auto add = [&](const std::string& name) {
      step_.outputs.push_back(
          {name, kept_.erase(name) > 0 ? engine::Delivery::kResident : engine::Delivery::kInline});
    };
    for (const auto& output : request.outputs()) {
      KS_RETURN_IF_ERROR(
          CheckNoParameters(output.parameters()).WithContext("output " + Quote(output.name())));
      add(output.name());
    }
    for (const OutputDef& def : op_.outputs) {
      if (request.outputs().empty() && !def.on_request) add(def.name);
    }
    for (const std::string& name : kept_)
      step_.outputs.push_back({name, engine::Delivery::kResident});
    return {};
  }

  const OpDef& op_;
  engine::TensorStore& store_;
  engine::Caller& caller_;
  engine::Step step_;
  Inference inference_;
  std::optional<std::string> prefix_;
  std::set<std::string> kept_;      // Outputs.
  std::set<std::string> released_;  // Inputs.
};

}  // namespace

Result<Inference> Translate(const inference::ModelInferRequest& request,
                            std::vector<wire::Payload> raw, const OpDef& op,
                            engine::TensorStore& store, engine::Caller& caller) {
  Result<Inference> inference = Translator(op, store, caller).Translate(request, std::move(raw));
  if (inference.ok()) return inference;
  return inference.status().WithContext(op.name);
}

}  // namespace kernelserve::rpc::kserve
