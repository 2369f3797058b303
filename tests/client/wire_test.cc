#include "proto/wire.h"

#include <google/protobuf/util/message_differencer.h>

#include <random>

#include "proto/wire_convert.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using google::protobuf::util::MessageDifferencer;
using std::string_literals::operator""s;

// Cuts the bytes at random, with some empty slices.
grpc::ByteBuffer Scatter(std::string_view bytes, std::mt19937& random) {
  std::vector<grpc::Slice> slices(1);
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, random() % 60);
    slices.emplace_back(piece.data(), piece.size());
    bytes.remove_prefix(piece.size());
  }
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer Whole(const std::string& bytes) {
  const grpc::Slice slice(bytes);
  return {&slice, 1};
}

std::string Flatten(const wire::Payload& payload) {
  std::string bytes(payload.size(), '?');
  payload.CopyTo(bytes.data());
  return bytes;
}

// Decodes as the library does, then puts the payloads where protobuf would have.
Result<v1::RunRequest> DecodeWhole(const grpc::ByteBuffer& buffer) {
  v1::RunRequest request;
  KS_ASSIGN_OR_RETURN(const std::vector<wire::Payload> payloads, wire::Decode(buffer, request));
  EXPECT_EQ(request.payloads_size(), 0);
  for (const wire::Payload& payload : payloads) request.add_payloads(Flatten(payload));
  return request;
}

v1::RunRequest SampleRequest() {
  v1::RunRequest request;
  request.set_id("sample");
  request.set_max_inline_bytes(uint64_t{1} << 40);
  v1::Step& step = *request.add_steps();
  step.set_op("gemm");
  *step.mutable_attrs() = wire::ToProto(Attrs{{"alpha", 0.5}});
  *(*step.mutable_inputs())["a"].mutable_tensor()->mutable_spec() =
      wire::ToProto(TensorSpec{DType::kBF16, {3, 300}});
  return request;
}

TEST(Wire, EncodesWhatProtobufWould) {
  v1::RunRequest request = SampleRequest();
  const std::vector<std::string> payloads = {"", "x", std::string(1023, 'a'),
                                             std::string(70'000, 'b'), "tail"};
  std::vector<wire::BorrowedBytes> borrowed;
  borrowed.reserve(payloads.size());
  for (const std::string& payload : payloads) borrowed.push_back({payload.data(), payload.size()});
  std::vector<grpc::Slice> slices;
  ASSERT_TRUE(wire::Encode(request, borrowed).Dump(&slices).ok());

  for (const std::string& payload : payloads) request.add_payloads(payload);
  EXPECT_EQ(Flatten(wire::Payload(slices)), request.SerializeAsString());
}

TEST(Wire, NeitherEndCopiesAPayloadAndItsOwnerOutlivesBoth) {
  auto bytes = std::make_shared<std::string>(100'000, 'z');
  const void* address = bytes->data();
  const std::weak_ptr<std::string> watch = bytes;
  wire::Payload payload;
  {
    const wire::BorrowedBytes borrowed = {address, 100'000, std::move(bytes)};
    v1::WriteTensorRequest message;
    payload = Must(wire::DecodeChunk(wire::Encode(message, {&borrowed, 1}), message));
  }
  ASSERT_EQ(payload.slices().size(), 1);
  EXPECT_EQ(payload.slices()[0].begin(), address);
  EXPECT_FALSE(watch.expired());
  payload = {};
  EXPECT_TRUE(watch.expired());
}

TEST(Wire, CopiesAnyRangeOfAPayload) {
  const wire::Payload payload({"abc"s, ""s, "defg"s, "h"s});
  for (size_t offset = 0; offset <= 9; ++offset) {
    for (size_t length = 0; length <= 9; ++length) {
      std::string copy(12, '.');
      payload.CopyTo(copy.data(), offset, length);
      std::string expected = "abcdefgh"s.substr(std::min<size_t>(offset, 8), length);
      expected.resize(12, '.');
      EXPECT_EQ(copy, expected);
    }
  }
}

TEST(Wire, FindsAChunksBytesFromItsStartAlone) {
  v1::ReadTensorResponse sent;
  sent.mutable_tensor()->set_handle("handle");
  sent.set_offset(uint64_t{1} << 40);
  const std::string fields = sent.SerializeAsString();
  const std::string head = wire::EncodeChunkHead(sent, 300);
  v1::ReadTensorResponse got;
  EXPECT_EQ(Must(wire::DecodeChunkHead(head + "xx", head.size() + 300, got)), head.size());
  EXPECT_TRUE(MessageDifferencer::Equals(got, sent));
  EXPECT_EQ(Must(wire::DecodeChunkHead(fields, fields.size(), got)), fields.size());
  EXPECT_TRUE(IsInvalid(wire::DecodeChunkHead(head, head.size() + 301, got), {"cannot decode"}));
  for (size_t size = 0; size < head.size(); ++size) {
    EXPECT_FALSE(wire::DecodeChunkHead(head.substr(0, size), head.size() + 300, got).ok());
  }
  sent.set_data(std::string(300, 'x'));
  EXPECT_EQ(sent.SerializeAsString(), head + sent.data());
}

TEST(Wire, AcceptsEveryLegalEncoding) {
  const std::string bytes =
      "\x7a\x02p0"                  // A payload first.
      "\xfa\x80\x00\x82\x80\x00p1"  // Padded varints, in the tag and the length.
      "\x12\x03old"
      "\xa3\x01\x7a\x02no\xa4\x01"  // A field 15 inside an unknown group.
      "\x78\x05"                    // A field 15 of another wire type.
      "\x4d"
      "four\x51"
      "eight678"  // Unknown fixed-width fields.
      "\x12\x03new\x7a\x00"s;
  const v1::RunRequest request = Must(DecodeWhole(Whole(bytes)));
  EXPECT_EQ(request.id(), "new");
  EXPECT_THAT(request.payloads(), ElementsAre("p0", "p1", ""));

  v1::WriteTensorRequest chunk;
  EXPECT_EQ(Flatten(Must(wire::DecodeChunk(Whole("\x7a\x01x\x7a\x01y"), chunk))), "y");
  EXPECT_EQ(Must(wire::DecodeChunk(grpc::ByteBuffer(), chunk)).size(), 0);
}

TEST(Wire, NamesWhatIsMalformed) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\x7a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "claims 18446744073709551615 bytes"},
      {"\x12\x05xy", "claims 5 bytes, but 2 remain"},
      {"\x18\x80", "cut short"},
      {"\x0f", "wire type 7"},
      {"\x0c", "never began"},
      {"\x00"s, "field number 0"},
      {"\x12\x01\xff", "UTF-8"},
  };
  for (const auto& [bytes, cause] : cases) {
    EXPECT_TRUE(IsInvalid(DecodeWhole(Whole(bytes)), {"kernelserve.v1.RunRequest", cause}));
  }
}

TEST(Wire, LimitsWhatWouldSwellInMemory) {
  for (const std::string& field : {"\x0a\x00"s, "\x7a\x00"s}) {
    std::string bytes = field;
    while (bytes.size() <= wire::kMaxPayloads * 2) bytes += bytes;
    v1::RunRequest request;
    EXPECT_TRUE(Fails(wire::Decode(Whole(bytes), request, /*max_field_bytes=*/1000),
                      StatusCode::kResourceExhausted, {"limit"}));
  }
}

TEST(Wire, RefusesAFloodOfEmptyStepsBeforeParsingThem) {
  std::string bytes;
  while (bytes.size() < wire::kMaxFieldBytes / 2) bytes += "\x0a\x00"s;
  v1::RunRequest request;
  EXPECT_TRUE(Fails(wire::Decode(Whole(bytes), request), StatusCode::kResourceExhausted,
                    {"more steps", "131072"}));
  EXPECT_EQ(request.steps_size(), 0);
}

TEST(Wire, AgreesWithProtobufOnDamagedMessages) {
  v1::RunRequest sample = SampleRequest();
  sample.add_payloads(std::string(130, 'p'));
  sample.add_payloads("q");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases every time.
  int accepted = 0;
  testing::internal::CaptureStderr();  // Protobuf logs each string that is not UTF-8.
  for (int round = 0; round < 20'000 && !HasFailure(); ++round) {
    std::string bytes = sample.SerializeAsString();
    for (int edits = round % 4; edits > 0; --edits) {
      bytes[random() % bytes.size()] = static_cast<char>(random());
    }
    if (round % 5 == 0) bytes.resize(random() % bytes.size());
    v1::RunRequest expected;
    const Result<v1::RunRequest> decoded = DecodeWhole(Scatter(bytes, random));
    if (!expected.ParseFromString(bytes)) continue;
    ++accepted;
    EXPECT_TRUE(decoded.ok() && (MessageDifferencer::Equals(*decoded, expected) ||
                                 decoded->DebugString() == expected.DebugString()))  // For NaN.
        << Quote(bytes) << ": " << decoded.status();
  }
  testing::internal::GetCapturedStderr();
  EXPECT_GT(accepted, 5000);
}

TEST(WireConvert, RoundTripsValues) {
  for (const DType dtype : kAllDTypes) {
    const TensorSpec spec = {dtype, {0, 1, int64_t{1} << 33}};
    EXPECT_EQ(Must(wire::FromProto(wire::ToProto(spec))), spec);
  }
  const Attrs attrs = {{"a", false}, {"b", int64_t{-1}}, {"c", 0.25}, {"d", "text"}};
  EXPECT_EQ(Must(wire::FromProto(wire::ToProto(attrs))), attrs);
  EXPECT_TRUE(
      Fails(wire::FromGrpc(wire::ToGrpc(NotFound("gone"))), StatusCode::kNotFound, {"gone"}));
  EXPECT_TRUE(Fails(wire::FromProto(wire::ToProto(Aborted("no"))), StatusCode::kAborted, {"no"}));
}

TEST(WireConvert, RefusesInvalidValues) {
  v1::TensorSpec spec;
  EXPECT_TRUE(IsInvalid(wire::FromProto(spec), {"dtype is not set"}));
  spec.set_dtype(static_cast<v1::DType>(257));  // Its low byte is f32's number.
  EXPECT_TRUE(IsInvalid(wire::FromProto(spec), {"257"}));
  spec = wire::ToProto(TensorSpec{DType::kF32, {int64_t{1} << 32, int64_t{1} << 32}});
  EXPECT_TRUE(IsInvalid(wire::FromProto(spec), {"overflows"}));
  wire::AttrMap attrs;
  attrs["alpha"] = {};
  EXPECT_TRUE(IsInvalid(wire::FromProto(attrs), {"'alpha'", "no value"}));
}

TEST(WireConvert, KeepsStatusMessagesShortAndPrintable) {
  EXPECT_EQ(wire::SafeMessage("a\nb\xff\x1b"), "a b??");
  const std::string message = wire::ToGrpc(Internal(std::string(1 << 20, '%'))).error_message();
  EXPECT_LT(message.size() * 3, 7500);
  EXPECT_TRUE(message.ends_with("..."));
}

}  // namespace
}  // namespace kernelserve::test
