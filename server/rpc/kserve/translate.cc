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

// KServe's own SDK puts these on the tensors of gRPC requests too, though they say only how an HTTP
// body is encoded.
bool IsHttpParameter(std::string_view name) {
  return name == "binary_data_size" || name == "binary_data";
}

bool IsInMessage(const Parameters& parameters) {
  return std::all_of(parameters.begin(), parameters.end(),
                     [](const auto& parameter) { return IsHttpParameter(parameter.first); });
}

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

Status ReadRangeParameter(const std::string& name, const InferParameter& parameter,
                          engine::RegionRange& range) {
  KS_ASSIGN_OR_RETURN(const AttrValue value, ValueOf(parameter));
  if (name == kSharedRegion) {
    KS_ASSIGN_OR_RETURN(range.region, As<std::string>(AttrType::kString, name, value));
    return {};
  }
  // Ignoring one, such as `classification`, would give an answer that was not asked for.
  if (name != kSharedOffset && name != kSharedBytes) return InvalidArgument("it is not supported");
  KS_ASSIGN_OR_RETURN(const int64_t number, As<int64_t>(AttrType::kInt, name, value));
  if (number < 0) return InvalidArgument("it is negative");
  (name == kSharedOffset ? range.offset : range.bytes.emplace()) = number;
  return {};
}

Result<engine::RegionRange> ReadRange(const Parameters& parameters) {
  engine::RegionRange range;
  for (const auto& [name, parameter] : parameters) {
    if (IsHttpParameter(name)) continue;
    KS_RETURN_IF_ERROR(
        ReadRangeParameter(name, parameter, range).WithContext("parameter " + Quote(name)));
  }
  if (parameters.contains(kSharedRegion)) return range;
  return InvalidArgument("it has a place in shared memory, but no ", kSharedRegion);
}

Result<engine::Input> ReadShared(const InferTensor& tensor, const TensorSpec& spec) {
  KS_ASSIGN_OR_RETURN(const engine::RegionRange range, ReadRange(tensor.parameters()));
  if (tensor.contents().ByteSizeLong() > 0) {
    return InvalidArgument("it has contents, but is in shared memory");
  }
  if (range.bytes && std::cmp_less(*range.bytes, spec.bytes())) {
    return InvalidArgument(spec, " takes ", spec.bytes(), " bytes, but its ", kSharedBytes, " is ",
                           *range.bytes);
  }
  return engine::SharedTensor{spec, range.region, range.offset};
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
  Translator(const Model& model, engine::TensorStore& store, engine::Caller& caller)
      : op_(*model.op),
        is_stored_(model.stored != nullptr),
        store_(store),
        caller_(caller),
        step_{.op = op_.name} {}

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
    if (is_stored_) {
      inference_.run.call = {op_.name, std::move(step_.inputs), std::move(step_.outputs)};
    } else {
      inference_.run.steps.push_back(std::move(step_));
    }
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
    const auto in_message = [](const InferTensor& tensor) {
      return IsInMessage(tensor.parameters());
    };
    const int64_t slots = std::ranges::count_if(request.inputs(), in_message);
    if (!raw.empty() && std::ssize(raw) != slots) {
      return InvalidArgument("the request has ", slots, " inputs outside shared memory, but ",
                             raw.size(), " raw_input_contents");
    }
    size_t slot = 0;
    for (const InferTensor& tensor : request.inputs()) {
      wire::Payload* const bytes = !raw.empty() && in_message(tensor) ? &raw[slot++] : nullptr;
      KS_RETURN_IF_ERROR(AddTensor(tensor, bytes).WithContext("input " + Quote(tensor.name())));
    }
    return {};
  }

  Status AddTensor(const InferTensor& tensor, wire::Payload* raw) {
    KS_ASSIGN_OR_RETURN(const DType dtype, ParseDatatype(tensor.datatype()));
    const TensorSpec spec = {dtype, {tensor.shape().begin(), tensor.shape().end()}};
    KS_RETURN_IF_ERROR(spec.Validate());
    if (!IsInMessage(tensor.parameters())) {
      KS_ASSIGN_OR_RETURN(engine::Input shared, ReadShared(tensor, spec));
      return AddInput(tensor.name(), std::move(shared));
    }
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
    if (name.starts_with("triton_") || name == "binary_data_output") return {};
    if (name == "timeout" || name == "priority") {
      KS_ASSIGN_OR_RETURN(const int64_t number, As<int64_t>(AttrType::kInt, name, value));
      if (number < 0) return InvalidArgument("it is negative");
      name == "timeout" ? SetTimeout(number) : SetPriority(number);
      return {};
    }
    if (name.starts_with(kResident)) {
      KS_ASSIGN_OR_RETURN(std::string handle, As<std::string>(AttrType::kString, name, value));
      return AddInput(name.substr(kResident.size()), engine::ResidentInput{std::move(handle)});
    }
    if (name == "resident_prefix" || (!is_stored_ && (name == "kernel" || name == "space"))) {
      KS_ASSIGN_OR_RETURN(std::string text, As<std::string>(AttrType::kString, name, value));
      if (name == "kernel") {
        step_.kernel = std::move(text);
      } else if (name == "space") {
        KS_ASSIGN_OR_RETURN(step_.tune, engine::ParseSpace(text));
      } else {
        prefix_ = std::move(text);
      }
    } else if (name.starts_with(kKeep) || name.starts_with(kRelease)) {
      KS_ASSIGN_OR_RETURN(const bool chosen, As<bool>(AttrType::kBool, name, value));
      std::set<std::string>& names = name.starts_with(kKeep) ? kept_ : released_;
      if (chosen) names.insert(name.substr(name.find('.') + 1));
    } else if (is_stored_) {
      return InvalidArgument("a stored model has no attributes, and no kernel to choose");
    } else {
      step_.attrs[name] = std::move(value);
    }
    return {};
  }

  // As in Triton, 1 is the highest and 0 the default.
  void SetPriority(int64_t level) {
    if (level == 1) caller_.priority = engine::Priority::kHigh;
    if (level > 2) caller_.priority = engine::Priority::kLow;
  }

  void SetTimeout(int64_t micros) {
    const std::chrono::microseconds timeout(micros);
    // Zero means none, and a huge one would overflow the clock.
    if (micros > 0 && timeout < std::chrono::years(1)) {
      caller_.deadline = std::min(caller_.deadline, caller_.arrival + timeout);
    }
  }

  Status AddPrefixed() {
    if (!prefix_) return {};
    std::string& prefix = *prefix_;
    if (!prefix.empty() && !prefix.ends_with('.') && !prefix.ends_with('/')) prefix += '.';
    bool any = false;
    for (const InputDef& def : op_.inputs) {
      const std::string name = prefix + def.name;
      // One that cannot be used must fail the request, and not pass for an absent optional input.
      if (store_.FindSealed(*caller_.session, name).status().code() == StatusCode::kNotFound)
        continue;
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
      if (IsInMessage(output.parameters())) {
        add(output.name());
        continue;
      }
      const Result<engine::RegionRange> range = ReadRange(output.parameters());
      KS_RETURN_IF_ERROR(range.status().WithContext("output " + Quote(output.name())));
      step_.outputs.push_back({output.name(), engine::Delivery::kShared, *range});
    }
    for (const OutputDef& def : op_.outputs) {
      if (request.outputs().empty() && !def.on_request) add(def.name);
    }
    for (const std::string& name : kept_)
      step_.outputs.push_back({name, engine::Delivery::kResident});
    return {};
  }

  const OpDef& op_;
  const bool is_stored_;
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
                            std::vector<wire::Payload> raw, const Model& model,
                            engine::TensorStore& store, engine::Caller& caller) {
  Result<Inference> inference = Translator(model, store, caller).Translate(request, std::move(raw));
  if (inference.ok()) return inference;
  return inference.status().WithContext(model.op->name);
}

}  // namespace kernelserve::rpc::kserve
