// Each bad request gets a status that names the cause, and the next request works.
#include "client/cpp/src/channel.h"
#include "proto/wire.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;

// Sends what the client library never would.
class BadInput : public EndToEnd {
 protected:
  Status Send(const std::string& bytes) const {
    const grpc::Slice slice(bytes);
    const client::internal::CallTarget target = {
        client::internal::NewChannel({server().address()}),
        {wire::kRunPath, client().session(), client::internal::DeadlineAfter(Seconds(60))}};
    return client::internal::UnaryCall(target, {&slice, 1}).status();
  }
};

// add(a, a), where `a` claims this spec and has 8 bytes.
std::string RawAdd(const TensorSpec& spec, uint32_t payload = 0) {
  v1::RunRequest request;
  request.add_payloads(std::string(8, '\0'));
  v1::Step& step = *request.add_steps();
  step.set_op("add");
  for (const char* name : {"a", "b"}) {
    v1::InlineTensor& tensor = *(*step.mutable_inputs())[name].mutable_tensor();
    *tensor.mutable_spec() = wire::ToProto(spec);
    tensor.set_payload(payload);
  }
  return request.SerializeAsString();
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
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {RawAdd({kF32, {3}}), {"12", "8"}},
      {RawAdd({kF32, {1}}), {"4", "8"}},
      {RawAdd({kF32, {2}}, 1), {"payload"}},
      {RawAdd({kF32, {-2, -1}}), {"negative"}},
      {RawAdd({kF32, {int64_t{1} << 62, 4}}), {"overflows"}},
      {RawAdd({kF32, {(int64_t{1} << 62) + 2}}), {"overflows"}},  // 8 bytes, modulo 2^64.
      {RawAdd({kF32, Shape(9, 1)}), {"rank 9"}},
      {RawAdd({static_cast<DType>(99), {2}}), {"dtype", "99"}},
  };
  ASSERT_TRUE(IsOk(Send(RawAdd({kF32, {2}}))));
  for (const auto& [request, causes] : cases) {
    EXPECT_TRUE(IsInvalid(Send(request), causes)) << causes[0];
    ASSERT_TRUE(Works(client()));
  }
  EXPECT_TRUE(IsInvalid(Send("\x0a\x7f"), {"cannot decode"}));
}

TEST_F(BadInput, TooLargeForTheDevice) {
  constexpr StatusCode kExhausted = StatusCode::kResourceExhausted;
  EXPECT_TRUE(Fails(client().Zeros({kF32, {int64_t{1} << 42}}), kExhausted, {"bytes"}));
  // Two empty inputs, and 16 TiB of output.
  const Step step = {.op = "gemm",
                     .inputs = {{"a", Floats({1 << 21, 0}, {})}, {"b", Floats({0, 1 << 21}, {})}}};
  EXPECT_TRUE(Fails(client().Run(step), kExhausted));
}

TEST_F(BadInput, InTheClientsSettings) {
  EXPECT_TRUE(IsInvalid(Client::Connect("http://" + server().address()), {"HOST:PORT"}));
  EXPECT_TRUE(IsInvalid(Client::Connect(server().address(), {.session = "a\nb"}), {"session"}));
  EXPECT_TRUE(IsInvalid(Client::Connect(server().address(), {.connections = -1}), {"connections"}));
  EXPECT_TRUE(Fails(Connect(server(), {.session = "made-up"}).ListTensors(), StatusCode::kNotFound,
                    {"session"}));
}

}  // namespace
}  // namespace kernelserve::test
