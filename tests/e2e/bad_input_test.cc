// Each bad request gets a status that names the cause, and the next request works.
#include <random>

#include "client/cpp/src/channel.h"
#include "proto/wire.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;
using client::internal::CallTarget;

// Sends what the client library never would.
class BadInput : public EndToEnd {
 protected:
  CallTarget Target(const char* path) const {
    return {client::internal::NewChannel({server().address()}),
            {path, client().session(), client::internal::DeadlineAfter(Seconds(60))}};
  }

  static Result<grpc::ByteBuffer> Send(const CallTarget& target, const std::string& bytes) {
    const grpc::Slice slice(bytes);
    return client::internal::UnaryCall(target, {&slice, 1});
  }

  Result<grpc::ByteBuffer> Send(const char* path, const google::protobuf::Message& request) const {
    return Send(Target(path), request.SerializeAsString());
  }
};

// add(a, a), where `a` claims this spec and has 8 bytes.
v1::RunRequest RawAdd(const TensorSpec& spec, uint32_t payload = 0) {
  v1::RunRequest request;
  request.add_payloads(std::string(8, '\0'));
  v1::Step& step = *request.add_steps();
  step.set_op("add");
  for (const char* name : {"a", "b"}) {
    v1::InlineTensor& tensor = *(*step.mutable_inputs())[name].mutable_tensor();
    *tensor.mutable_spec() = wire::ToProto(spec);
    tensor.set_payload(payload);
  }
  return request;
}

Step Grouped(const client::Input& split_sizes) {
  return {.op = "grouped_gemm",
          .inputs = {{"x", Normal(kBF16, {8, 64})},
                     {"w", Normal(kBF16, {2, 64, 64})},
                     {"split_sizes", split_sizes}}};
}

TEST_F(BadInput, InSteps) {
  const Tensor m = Normal(kF32, {2, 3});
  const Tensor square = Normal(kF32, {3, 3});
  const client::ByName<client::Input> good = {{"a", m}, {"b", square}};
  const std::vector<std::pair<Step, std::vector<std::string>>> cases = {
      {{"gem", good}, {"'gem'", "gemm"}},
      {{"gem", {{"a", Noise(5'000'000)}}}, {"'gem'", "gemm"}},
      {{"\n\x1b[2J" + std::string(20'000, '%')}, {"\\x0a\\x1b[2J"}},
      {{"gemm", good, {{"transb", true}}}, {"'transb'", "trans_b"}},
      {{"gemm", good, {{"alpha", "much"}}}, {"alpha", "'much'"}},
      {{"gemm", good, {{"activation", "swish"}}}, {"'swish'", "silu"}},
      {{"gemm", {{"a", m}}}, {"gemm", "'b'"}},
      {{"gemm", {{"a", m}, {"b", square}, {"z", m}}}, {"'z'"}},
      {{"gemm", {{"a", m}, {"b", m}}}, {"gemm", "'b'", "[2,3]"}},
      {{"gemm", {{"a", m}, {"b", Normal(kF16, {3, 3})}}}, {"'b'", "f16", "f32"}},
      {{"gemm", {{"a", Ints({1})}, {"b", square}}}, {"'a'", "i32"}},
      {{.op = "gemm", .inputs = good, .outputs = {"lse"}}, {"'lse'"}},
      {Add(m, FromStep{0}), {"step"}},
      {Add(m, TensorView{{kF32, {2}}, nullptr}), {"'b'", "null"}},
      {Grouped(Ints({9, -1})), {"split_sizes"}},
      {Grouped(Ints({4, 5})), {"split_sizes", "9", "8"}},
      {Grouped(Must(client().Put(Ints({-1, 8})))), {"split_sizes", "-1"}},
  };
  for (const auto& [step, causes] : cases) {
    EXPECT_TRUE(IsInvalid(client().Run(step), causes)) << causes[0];
    ASSERT_TRUE(Works(client()));
  }
  EXPECT_TRUE(IsInvalid(client().Run(std::vector<Step>()), {"step"}));
}

TEST_F(BadInput, InTensorsOnTheWire) {
  const std::vector<std::pair<v1::RunRequest, std::vector<std::string>>> cases = {
      {RawAdd({kF32, {3}}), {"12", "8"}},
      {RawAdd({kF32, {1}}), {"4", "8"}},
      {RawAdd({kF32, {2}}, 1), {"payload"}},
      {RawAdd({kF32, {-2, -1}}), {"negative"}},
      {RawAdd({kF32, {int64_t{1} << 62, 4}}), {"overflows"}},
      {RawAdd({kF32, {(int64_t{1} << 62) + 2}}), {"overflows"}},  // 8 bytes, modulo 2^64.
      {RawAdd({kF32, Shape(9, 1)}), {"rank 9"}},
      {RawAdd({static_cast<DType>(99), {2}}), {"dtype", "99"}},
  };
  ASSERT_TRUE(IsOk(Send(wire::kRunPath, RawAdd({kF32, {2}}))));
  for (const auto& [request, causes] : cases) {
    EXPECT_TRUE(IsInvalid(Send(wire::kRunPath, request), causes)) << causes[0];
    ASSERT_TRUE(Works(client()));
  }
  EXPECT_TRUE(IsInvalid(Send(Target(wire::kRunPath), "\x0a\x7f"), {"cannot decode"}));
  EXPECT_TRUE(
      Fails(Send(Target("/kernelserve.v1.KernelServe/Nope"), ""), StatusCode::kUnimplemented));
}

TEST_F(BadInput, TooLargeForTheDevice) {
  constexpr StatusCode kExhausted = StatusCode::kResourceExhausted;
  EXPECT_TRUE(Fails(client().Zeros({kF32, {int64_t{1} << 42}}), kExhausted, {"bytes"}));
  // Two empty inputs, and 16 TiB of output.
  const Step step = {.op = "gemm",
                     .inputs = {{"a", Floats({1 << 21, 0}, {})}, {"b", Floats({0, 1 << 21}, {})}}};
  EXPECT_TRUE(Fails(client().Run(step), kExhausted));
}

TEST_F(BadInput, APartialUploadIsNeverReadable) {
  v1::CreateTensorRequest create;
  *create.mutable_spec() = wire::ToProto(TensorSpec{kF32, {4}});
  v1::CreateTensorResponse created;
  ASSERT_TRUE(IsOk(wire::Decode(Must(Send(wire::kCreateTensorPath, create)), created)));
  const ResidentTensor tensor = Must(client().Attach(created.tensor().handle()));

  v1::WriteTensorRequest write;
  write.set_handle(tensor.handle());
  write.set_data(std::string(12, '\0'));
  ASSERT_TRUE(IsOk(Send(wire::kWriteTensorPath, write)));
  for (const uint64_t offset : {uint64_t{12}, ~uint64_t{3}}) {
    write.set_offset(offset);
    EXPECT_THAT(Send(wire::kWriteTensorPath, write).status().message(), HasSubstr("16"));
  }
  v1::SealTensorRequest seal;
  seal.set_handle(tensor.handle());
  constexpr StatusCode kTooEarly = StatusCode::kFailedPrecondition;
  EXPECT_TRUE(Fails(Send(wire::kSealTensorPath, seal), kTooEarly, {"12"}));
  EXPECT_TRUE(Fails(client().Get(tensor), kTooEarly, {"sealed"}));
  EXPECT_TRUE(Fails(client().Run(Add(tensor, tensor)), kTooEarly, {"sealed"}));
  EXPECT_TRUE(IsOk(tensor.Release()));
}

TEST_F(BadInput, DamagedRequestsAreAnswered) {
  v1::RunRequest request = RawAdd({kF32, {2, 1}});
  v1::Step& second = *request.add_steps();
  second.set_op("gemm");
  *second.mutable_attrs() = wire::ToProto(Attrs{{"trans_b", true}, {"alpha", 2.0}});
  for (const char* name : {"a", "b"}) (*second.mutable_inputs())[name].mutable_from_step();
  const CallTarget target = Target(wire::kRunPath);
  ASSERT_TRUE(IsOk(Send(target, request.SerializeAsString())));

  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): the same cases every time.
  for (int round = 0; round < 1000 && !HasFailure(); ++round) {
    std::string bytes = request.SerializeAsString();
    for (int edits = 1 + round % 3; edits > 0; --edits) {
      bytes[random() % bytes.size()] = static_cast<char>(random() % (round % 2 == 0 ? 256 : 20));
    }
    const Status status = Send(target, bytes).status();
    EXPECT_THAT(status.code(),
                testing::AnyOf(StatusCode::kOk, StatusCode::kInvalidArgument, StatusCode::kNotFound,
                               StatusCode::kResourceExhausted))
        << Quote(bytes) << ": " << status;
  }
  for (const client::TensorInfo& kept : Must(client().ListTensors())) {
    EXPECT_TRUE(IsOk(Must(client().Attach(kept.handle)).Release()));
  }
}

TEST_F(BadInput, InTheClientsSettings) {
  EXPECT_TRUE(IsInvalid(Client::Connect("http://" + server().address()), {"HOST:PORT"}));
  EXPECT_TRUE(IsInvalid(Client::Connect(server().address(), {.session = "a\nb"}), {"session"}));
  EXPECT_TRUE(IsInvalid(Client::Connect(server().address(), {.connections = -1}), {"connections"}));
  EXPECT_TRUE(Fails(server().Connect({.session = "made-up"}).ListTensors(), StatusCode::kNotFound,
                    {"session"}));
}

}  // namespace
}  // namespace kernelserve::test
