// The wire decoder against protobuf's own parser. An input is the size of the slices in which a
// message arrives, then the message.
#include <google/protobuf/util/message_differencer.h>

#include "kernelserve/v1/run.pb.h"
#include "proto/wire.h"
#include "tests/fuzz/fuzzer.h"

namespace kernelserve::fuzz {
namespace {

grpc::ByteBuffer InSlices(std::string_view bytes, size_t size) {
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += size) {
    const std::string_view piece = bytes.substr(at, size);
    slices.emplace_back(piece.data(), piece.size());
  }
  return {slices.data(), slices.size()};
}

// The whole message, payloads included.
Result<v1::RunRequest> DecodeWhole(const grpc::ByteBuffer& buffer) {
  v1::RunRequest request;
  KS_ASSIGN_OR_RETURN(const std::vector<wire::Payload> payloads, wire::Decode(buffer, request));
  for (const wire::Payload& payload : payloads) {
    std::string& bytes = *request.add_payloads();
    bytes.resize(payload.size());
    const size_t half = payload.size() / 2;
    payload.CopyTo(bytes.data(), 0, half);
    payload.CopyTo(bytes.data() + half, half, payload.size());
  }
  return request;
}

bool Same(const v1::RunRequest& a, const v1::RunRequest& b) {
  google::protobuf::util::DefaultFieldComparator comparator;
  comparator.set_treat_nan_as_equal(true);
  google::protobuf::util::MessageDifferencer differencer;
  differencer.set_field_comparator(&comparator);
  return differencer.Compare(a, b);
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const std::string_view bytes = input.substr(1);
  const Result<v1::RunRequest> ours =
      DecodeWhole(InSlices(bytes, 1 + static_cast<uint8_t>(input[0])));
  RequirePlainAnswer(ours.status());

  v1::RunRequest theirs;
  if (!theirs.ParseFromString(std::string(bytes))) return;
  // The decoder may refuse oddities that no encoder writes, but never a message's usual form.
  if (ours.ok()) Require(Same(*ours, theirs), "the two parsers disagree");
  theirs.DiscardUnknownFields();
  v1::RunRequest fields = theirs;
  fields.clear_payloads();
  std::vector<wire::BorrowedBytes> payloads;
  for (const std::string& payload : theirs.payloads()) {
    payloads.push_back({payload.data(), payload.size(), nullptr});
  }
  const Result<v1::RunRequest> again = DecodeWhole(wire::Encode(fields, payloads));
  Require(again.ok() && Same(*again, theirs), "a message does not survive encoding and decoding");
}

std::vector<std::string> Seeds() {
  v1::RunRequest request;
  request.set_id("id");
  request.set_max_inline_bytes(1 << 20);
  v1::Step& step = *request.add_steps();
  step.set_op("add");
  (*step.mutable_attrs())["scale"].set_float_value(0.5);
  (*step.mutable_inputs())["a"].mutable_tensor()->mutable_spec()->add_shape(3);
  for (const size_t size : {0, 12, 300}) request.add_payloads(std::string(size, 'x'));
  const std::string bytes = request.SerializeAsString();
  return {'\0' + bytes, '\x06' + bytes + bytes, '\xff' + bytes};
}

}  // namespace kernelserve::fuzz
