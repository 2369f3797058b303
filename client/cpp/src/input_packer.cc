#include "client/cpp/src/input_packer.h"

#include "client/cpp/src/weights.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {

// The server would see only a handle, and change a copy that nobody reads. This also finds out
// before an upload, not after, that the operator does not exist.
Status InputPacker::CheckUploadable(const std::string& op, const std::string& input) const {
  if (op.empty()) return {};
  KS_ASSIGN_OR_RETURN(const bool changed, connection_->ChangesInPlace(op, input, *context_));
  if (!changed) return {};
  return InvalidArgument(op, " changes it in place, so it must be a resident tensor");
}

Status InputPacker::Pack(const Step& step, v1::Step& packed) {
  packed.set_op(step.op);
  if (!step.kernel.empty()) packed.set_kernel(step.kernel);
  if (!step.space.empty()) packed.set_space(step.space);
  if (!step.label.empty()) packed.set_label(step.label);
  for (const auto& [name, value] : step.attrs)
    (*packed.mutable_attrs())[name] = wire::ToProto(value);
  return Pack(step.op, step.inputs, *packed.mutable_inputs());
}

Status InputPacker::Pack(const std::string& op, const ByName<Input>& inputs,
                         google::protobuf::Map<std::string, v1::Input>& packed) {
  for (const auto& [name, input] : inputs) {
    const Status status = Pack(op, name, input, packed[name]);
    if (!status.ok()) return status.WithContext("input " + Quote(name));
  }
  return {};
}

Status InputPacker::Pack(const std::string& op, const std::string& name, const Input& input,
                         v1::Input& packed) {
  if (const auto* kept = std::get_if<ResidentTensor>(&input)) return Pack(*kept, packed);
  if (const auto* shared = std::get_if<RegionTensor>(&input)) return Pack(*shared, packed);
  if (const auto* weights = std::get_if<Weights>(&input)) {
    KS_RETURN_IF_ERROR(CheckUploadable(op, name));
    return Pack(*weights, packed);
  }
  if (const auto* preloaded = std::get_if<Preloaded>(&input)) {
    packed.set_handle(preloaded->name);
    return {};
  }
  if (const auto* bound = std::get_if<ProgramInput>(&input)) {
    packed.set_program_input(bound->name);
    return {};
  }
  if (const auto* earlier = std::get_if<FromStep>(&input)) {
    packed.mutable_from_step()->set_step(earlier->step);
    if (!earlier->output.empty()) packed.mutable_from_step()->set_output(earlier->output);
    return {};
  }
  const auto* owned = std::get_if<Tensor>(&input);
  const HostTensor tensor =
      owned != nullptr ? HostTensor::Of(*owned) : HostTensor{std::get<TensorView>(input)};
  KS_RETURN_IF_ERROR(tensor.Validate());
  if (NeedsUpload(tensor)) KS_RETURN_IF_ERROR(CheckUploadable(op, name));
  return Pack(tensor, packed);
}

bool InputPacker::NeedsUpload(const HostTensor& tensor) const {
  return inline_bytes_ + tensor.view.spec.bytes() > connection_->inline_bytes();
}

Status InputPacker::Pack(const HostTensor& tensor, v1::Input& input) {
  const TensorSpec& spec = tensor.view.spec;
  for (const auto& [view, earlier] : packed_) {
    if (view.data != tensor.view.data || view.spec != spec) continue;
    input = earlier;
    return {};
  }
  if (NeedsUpload(tensor)) {
    const absl::Time start = absl::Now();
    KS_ASSIGN_OR_RETURN(const ResidentTensor resident,
                        Upload(*connection_, tensor, Owner::kLibrary, *context_));
    transfer_.upload_us += MicrosSince(start);
    transfer_.upload_bytes += spec.bytes();
    KS_RETURN_IF_ERROR(Pack(resident, input));
  } else {
    *input.mutable_tensor()->mutable_spec() = wire::ToProto(spec);
    input.mutable_tensor()->set_payload(payloads_.size());
    payloads_.push_back(tensor.Lend(0, spec.bytes()));
    inline_bytes_ += spec.bytes();
  }
  packed_.emplace_back(tensor.view, input);
  return {};
}

Status InputPacker::Pack(const ResidentTensor& tensor, v1::Input& input) {
  held_.push_back(tensor);
  input.set_handle(tensor.handle());
  return {};
}

Status InputPacker::Pack(const Weights& weights, v1::Input& input) {
  weights_.push_back(weights);
  const absl::Time start = absl::Now();
  KS_ASSIGN_OR_RETURN(const WeightCopies::Found copy,
                      WeightCopies::Of(weights).FindOrUpload(*connection_, *context_));
  if (copy.uploaded) {
    transfer_.upload_us += MicrosSince(start);
    transfer_.upload_bytes += weights.tensor().spec().bytes();
  }
  input.set_handle(copy.handle);
  return {};
}

Status InputPacker::Pack(const RegionTensor& tensor, v1::Input& input) {
  KS_ASSIGN_OR_RETURN(RegionUse use, RegionUse::Of(tensor.region, *context_));
  v1::RegionTensor& shared = *input.mutable_shared();
  *shared.mutable_spec() = wire::ToProto(tensor.spec);
  shared.set_region(use.name);
  shared.set_offset(tensor.offset);
  regions_.push_back(std::move(use));
  return {};
}

void InputPacker::NoteFailure(const Status& status) const {
  if (status.code() != StatusCode::kNotFound) return;
  for (const Weights& weights : weights_) {
    WeightCopies::Of(weights).ForgetIfLost(*connection_, *context_);
  }
}

void InputPacker::Clear() {
  payloads_.clear();
  held_.clear();
  weights_.clear();
  regions_.clear();
}

}  // namespace kernelserve::client::internal
