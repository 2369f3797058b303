#include "proto/wire_convert.h"

#include <variant>

namespace kernelserve::wire {
namespace {

// Metadata is limited to 8 KiB, and percent-encoding can triple a byte.
constexpr size_t kMaxMessageBytes = 2400;

}  // namespace

StatusCode CodeFromNumber(int number) {
  const bool known = number >= 0 && number <= static_cast<int>(StatusCode::kUnauthenticated);
  return known ? static_cast<StatusCode>(number) : StatusCode::kUnknown;
}

v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(dtype); }

v1::TensorSpec ToProto(const TensorSpec& spec) {
  v1::TensorSpec proto;
  proto.set_dtype(ToProto(spec.dtype));
  proto.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  return proto;
}

v1::AttrValue ToProto(const AttrValue& value) {
  v1::AttrValue proto;
  if (const auto* flag = std::get_if<bool>(&value)) proto.set_bool_value(*flag);
  if (const auto* integer = std::get_if<int64_t>(&value)) proto.set_int_value(*integer);
  if (const auto* real = std::get_if<double>(&value)) proto.set_float_value(*real);
  if (const auto* text = std::get_if<std::string>(&value)) proto.set_string_value(*text);
  return proto;
}

AttrMap ToProto(const Attrs& attrs) {
  AttrMap proto;
  for (const auto& [name, value] : attrs) proto[name] = ToProto(value);
  return proto;
}

v1::RunError ToProto(const Status& status) {
  v1::RunError proto;
  proto.set_code(static_cast<int>(status.code()));
  proto.set_message(SafeMessage(status.message()));
  proto.set_retry_after_ms(status.retry_after_ms());
  proto.set_reason(std::string(ErrorReasonName(status.reason())));
  return proto;
}

Result<DType> FromProto(v1::DType dtype) {
  if (dtype == v1::DTYPE_UNSPECIFIED) return InvalidArgument("the dtype is not set");
  for (const DType known : kAllDTypes) {
    if (ToProto(known) == dtype) return known;
  }
  return InvalidArgument("dtype number ", static_cast<int>(dtype), " is not a known dtype");
}

Result<TensorSpec> FromProto(const v1::TensorSpec& spec) {
  KS_ASSIGN_OR_RETURN(const DType dtype, FromProto(spec.dtype()));
  TensorSpec converted{dtype, Shape(spec.shape().begin(), spec.shape().end())};
  KS_RETURN_IF_ERROR(converted.Validate());
  return converted;
}

Result<AttrValue> FromProto(const v1::AttrValue& value) {
  switch (value.value_case()) {
    case v1::AttrValue::kBoolValue:
      return AttrValue(value.bool_value());
    case v1::AttrValue::kIntValue:
      return AttrValue(value.int_value());
    case v1::AttrValue::kFloatValue:
      return AttrValue(value.float_value());
    case v1::AttrValue::kStringValue:
      return AttrValue(value.string_value());
    default:
      return InvalidArgument("it has no value");
  }
}

Result<Attrs> FromProto(const AttrMap& attrs) {
  Attrs converted;
  for (const auto& [name, proto] : attrs) {
    Result<AttrValue> value = FromProto(proto);
    if (!value.ok()) return value.status().WithContext("attribute " + Quote(name));
    converted.emplace(name, *std::move(value));
  }
  return converted;
}

Status FromProto(const v1::RunError& error) {
  return Status(CodeFromNumber(error.code()), error.message())
      .WithRetryAfterMs(error.retry_after_ms())
      .WithReason(ParseErrorReason(error.reason()));
}

grpc::Status ToGrpc(const Status& status) {
  if (status.ok()) return {};
  return {static_cast<grpc::StatusCode>(status.code()), SafeMessage(status.message())};
}

Status FromGrpc(const grpc::Status& status) {
  return {CodeFromNumber(status.error_code()), status.error_message()};
}

std::string SafeMessage(std::string_view message) {
  std::string safe(message.substr(0, kMaxMessageBytes));
  for (char& c : safe) {
    if (c == '\n' || c == '\t') c = ' ';
    if (c < ' ' || c > '~') c = '?';
  }
  if (message.size() > kMaxMessageBytes) safe += "...";
  return safe;
}

}  // namespace kernelserve::wire
