// The core value types to and from the protocol's.
#pragma once

#include <grpcpp/support/status.h>

#include <string>
#include <string_view>

#include "kernelserve/attrs.h"
#include "kernelserve/status.h"
#include "kernelserve/tensor.h"
#include "kernelserve/v1/run.pb.h"
#include "kernelserve/v1/tensor.pb.h"

namespace kernelserve::wire {

using AttrMap = google::protobuf::Map<std::string, v1::AttrValue>;

v1::DType ToProto(DType dtype);
v1::TensorSpec ToProto(const TensorSpec& spec);
v1::AttrValue ToProto(const AttrValue& value);
AttrMap ToProto(const Attrs& attrs);
v1::RunError ToProto(const Status& status);

// These check what they convert: a spec that comes back is valid.
Result<DType> FromProto(v1::DType dtype);
Result<TensorSpec> FromProto(const v1::TensorSpec& spec);
Result<AttrValue> FromProto(const v1::AttrValue& value);
Result<Attrs> FromProto(const AttrMap& attrs);
Status FromProto(const v1::RunError& error);

StatusCode CodeFromNumber(int number);
grpc::Status ToGrpc(const Status& status);
Status FromGrpc(const grpc::Status& status);

// Printable ASCII, short enough for gRPC's metadata. A longer status message would reach the
// caller as an unrelated error. ToGrpc and ToProto apply this.
std::string SafeMessage(std::string_view message);

}  // namespace kernelserve::wire
