#include "client/cpp/src/input_packer.h"

#include "client/cpp/src/weights.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {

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
