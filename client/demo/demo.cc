// Runs the four operator families on the server in KERNELSERVE_SERVER, and checks each reply
// against the operator's float64 reference.
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "kernels/harness/accuracy.h"
#include "kernelserve/client.h"

namespace kernelserve {
namespace {

// `scale` multiplies the problems' sizes.
Case Gemm(int64_t scale) {
  const int64_t n = 1024 * scale;
  return {.name = StrCat("bf16 m=n=k=", n),
          .inputs = {{"a", {DType::kBF16, {n, n}}}, {"b", {DType::kBF16, {n, n}}}},
          .attrs = {{"trans_b", true}}};
}

Case GroupedGemm(int64_t scale) {
  const int64_t rows = 1024 * scale;
  const int64_t n = 512 * scale;
  std::vector<double> sizes = {300, 0, 17, 195, 128, 1, 255, 128};
  for (double& size : sizes) size *= static_cast<double>(scale);
  const int64_t groups = std::ssize(sizes);
  return {.name = StrCat("bf16 ", groups, " experts rows=", rows, " n=k=", n),
          .inputs = {{"x", {DType::kBF16, {rows, n}}},
                     {"w", {DType::kBF16, {groups, n, n}}},
                     {"split_sizes", {DType::kI32, {groups}}, Values(sizes)}}};
}

Case Attention(int64_t scale) {
  const int64_t length = 512 * scale;
  const int64_t heads = 8 * scale;
  const TensorSpec kv = {DType::kBF16, {2, length, heads / 4, 128}};
  return {.name = StrCat("bf16 causal b=2 s=", length, " h=", heads, " d=128"),
          .inputs = {{"q", {DType::kBF16, {2, length, heads, 128}}}, {"k", kv}, {"v", kv}},
          .attrs = {{"causal", true}}};
}

Case TriMul(int64_t scale) {
  const int64_t n = 64 * scale;
  constexpr int64_t kWidth = 128;
  Case problem = {.name = StrCat("f32 n=", n, " d=h=", kWidth),
                  .inputs = {{"x", {DType::kF32, {1, n, n, kWidth}}},
                             {"norm.weight", {DType::kF32, {kWidth}}},
                             {"to_out_norm.weight", {DType::kF32, {kWidth}}}}};
  RandomFill weights = {.scale = 1 / std::sqrt(float{kWidth})};
  for (const char* layer :
       {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate", "to_out"}) {
    ++weights.seed;
    problem.inputs.push_back(
        {StrCat(layer, ".weight"), {DType::kF32, {kWidth, kWidth}}, Random(weights)});
  }
  return problem;
}

std::string Fixed(double value, int digits) {
  return StrCat(std::fixed, std::setprecision(digits), value);
}

void PrintRow(const std::string& kernel, const std::string& problem,
              const std::vector<std::string>& figures) {
  std::cout << std::left << std::setw(23) << kernel << std::setw(35) << problem << std::right;
  for (const std::string& figure : figures) std::cout << std::setw(10) << figure;
  std::cout << '\n' << std::flush;
}

Status RunAndCheck(const client::Client& client, const std::string& op, const Case& problem) {
  const HostTensors tensors = MakeInputs(problem);
  const NamedViews inputs = ViewsOf(tensors);
  client::Step step = {.op = op, .attrs = problem.attrs};
  for (const auto& [name, view] : inputs) step.inputs[name] = view;
  KS_RETURN_IF_ERROR(client.Run(step).status());  // The first call also loads the kernel.
  KS_ASSIGN_OR_RETURN(const client::RunResult reply, client.Run(step));

  KS_ASSIGN_OR_RETURN(const HostCall call, MakeCall(op, inputs, problem.attrs));
  Status verdict = CheckResults(call, {{"out", reply.output().view()}}, kDefaultSampledRows);
  const client::StepResult& ran = reply.steps.front();
  PrintRow(ran.kernel, problem.name,
           {Fixed(ran.kernel_us / 1000, 3), Fixed(ran.tflops, 3),
            Fixed(reply.transfer.total_us / 1000, 1), verdict.ok() ? "ok" : "WRONG"});
  return verdict;
}

Status RunDemo() {
  const char* address = std::getenv("KERNELSERVE_SERVER");  // NOLINT(concurrency-mt-unsafe)
  KS_ASSIGN_OR_RETURN(const client::Client client,
                      client::Client::Connect(address != nullptr ? address : "127.0.0.1:50051"));
  KS_ASSIGN_OR_RETURN(const client::ServerInfo server, client.GetServerInfo());
  const int64_t scale = server.device.id == "cpu" ? 1 : 4;

  std::cout << '\n';
  PrintRow("kernel", "problem", {"kernel ms", "TFLOP/s", "call ms", "check"});
  KS_RETURN_IF_ERROR(RunAndCheck(client, "gemm", Gemm(scale)));
  KS_RETURN_IF_ERROR(RunAndCheck(client, "grouped_gemm", GroupedGemm(scale)));
  KS_RETURN_IF_ERROR(RunAndCheck(client, "attention", Attention(scale)));
  KS_RETURN_IF_ERROR(RunAndCheck(client, "trimul", TriMul(scale)));
  std::cout << "\nRan on " << server.device.id << ". A call sends every input and fetches the "
            << "output over gRPC.\nA check compares sampled rows with a float64 reference.\n\n";
  return {};
}

}  // namespace
}  // namespace kernelserve

int main() {  // NOLINT(bugprone-exception-escape)
  const kernelserve::Status status = kernelserve::RunDemo();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
