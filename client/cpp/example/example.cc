// Runs the four operator families on a server: kernelserve-example [HOST:PORT]
#include <cmath>
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "kernelserve/client.h"

namespace {

using kernelserve::DType;
using kernelserve::Shape;
using kernelserve::Status;
using kernelserve::client::Client;
using kernelserve::client::FromStep;
using kernelserve::client::ResidentTensor;
using kernelserve::client::RunResult;
using kernelserve::client::Step;
using kernelserve::client::Tensor;

// Stands in for real data.
Tensor Wave(DType dtype, const Shape& shape) {
  std::vector<float> values(kernelserve::Product(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i)) / 4;
  return *Tensor::FromFloats({dtype, shape}, values);
}

Status RunAndPrint(const Client& client, const std::vector<Step>& steps) {
  KS_ASSIGN_OR_RETURN(const RunResult result, client.Run(steps));
  for (const auto& step : result.steps) {
    std::cout << step.kernel << " took " << step.kernel_us << " us on " << result.device << '\n';
  }
  const Tensor& out = result.output();
  std::cout << "  out is " << out.spec() << " and starts with " << out.ToFloats()[0] << '\n';
  return {};
}

// The weights are uploaded once, and the product goes into the sum without leaving the device.
Status Gemm(const Client& client) {
  KS_ASSIGN_OR_RETURN(const ResidentTensor weights, client.Put(Wave(DType::kBF16, {512, 512})));
  const Tensor x = Wave(DType::kBF16, {256, 512});
  const Step product = {
      .op = "gemm", .inputs = {{"a", x}, {"b", weights}}, .attrs = {{"trans_b", true}}};
  const Step residual = {.op = "add", .inputs = {{"a", FromStep{0}}, {"b", x}}};
  return RunAndPrint(client, {product, residual});
}

Status GroupedGemm(const Client& client) {
  const std::vector<int64_t> rows = {100, 0, 28, 128};
  KS_ASSIGN_OR_RETURN(const Tensor split_sizes, Tensor::FromInts({DType::kI32, {4}}, rows));
  return RunAndPrint(client, {{.op = "grouped_gemm",
                               .inputs = {{"x", Wave(DType::kBF16, {256, 128})},
                                          {"w", Wave(DType::kBF16, {4, 64, 128})},
                                          {"split_sizes", split_sizes}}}});
}

Status Attention(const Client& client) {
  const Tensor kv = Wave(DType::kBF16, {2, 128, 2, 64});
  const Tensor q = Wave(DType::kBF16, {2, 128, 8, 64});
  return RunAndPrint(client, {{.op = "attention",
                               .inputs = {{"q", q}, {"k", kv}, {"v", kv}},
                               .attrs = {{"causal", true}}}});
}

Status TriMul(const Client& client) {
  constexpr int64_t kN = 32;
  constexpr int64_t kD = 128;
  constexpr int64_t kH = 64;
  Step step = {.op = "trimul",
               .inputs = {{"x", Wave(DType::kF32, {1, kN, kN, kD})},
                          {"norm.weight", Wave(DType::kF32, {kD})},
                          {"to_out_norm.weight", Wave(DType::kF32, {kH})},
                          {"to_out.weight", Wave(DType::kF32, {kD, kH})}}};
  for (const std::string layer :
       {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate"}) {
    step.inputs[layer + ".weight"] = Wave(DType::kF32, {kH, kD});
  }
  return RunAndPrint(client, {step});
}

Status RunAll(const std::string& address) {
  KS_ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  for (const auto family : {Gemm, GroupedGemm, Attention, TriMul}) {
    KS_RETURN_IF_ERROR(family(client));
  }
  return {};
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const Status status = RunAll(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
