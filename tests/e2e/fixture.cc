#include "tests/e2e/fixture.h"

#include <atomic>

#include "kernels/backends/cpu/parallel.h"

namespace kernelserve::test {
namespace {

// Started by the first test that needs it.
class SharedServer : public testing::Environment {
 public:
  Server& Get() {
    if (!server_) server_ = StartServer({}, TestDevice());
    return *server_;
  }

  void TearDown() override {
    EXPECT_TRUE(IsOk(server_ ? server_->Drain() : Status()));
    server_.reset();
  }

 private:
  std::unique_ptr<Server> server_;
};

// GoogleTest owns it.
auto& shared = dynamic_cast<SharedServer&>(*testing::AddGlobalTestEnvironment(new SharedServer));

uint64_t NextSeed() {
  static std::atomic<uint64_t> seed = 0;
  return ++seed;
}

void ExpectSaneTiming(const RunResult& result) {
  const client::Timing& timing = result.timing;
  double sum = 0;
  for (const double phase :
       {timing.queue_us, timing.upload_us, timing.kernel_us, timing.download_us}) {
    EXPECT_GE(phase, 0);
    sum += phase;
  }
  EXPECT_GT(timing.total_us, 0);
  EXPECT_LE(sum, timing.total_us + 1e-3);
  const client::Transfer& transfer = result.transfer;
  EXPECT_LE(transfer.upload_us + timing.total_us + transfer.download_us, transfer.total_us);
}

}  // namespace

std::string TestDevice() {
  const char* device = std::getenv("KERNELSERVE_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  return device != nullptr ? device : "auto";
}

Tensor Normal(DType dtype, const Shape& shape, float scale) {
  Tensor tensor = Must(Tensor::Allocate({dtype, shape}));
  const RandomFill fill = {.scale = scale, .seed = NextSeed()};
  // Drawing gigabytes would take minutes. A prime period lines up with no row or tile.
  const int64_t elements = tensor.spec().elements();
  const int64_t period = std::min<int64_t>(elements, 1'000'003);
  for (int64_t i = 0; i < period; ++i) StoreElement(tensor.data(), dtype, i, RandomValue(fill, i));
  auto* bytes = static_cast<char*>(tensor.data());
  const size_t block = period * SizeOf(dtype);
  for (size_t offset = block; offset < tensor.bytes(); offset += block) {
    std::memcpy(bytes + offset, bytes, std::min(block, tensor.bytes() - offset));
  }
  return tensor;
}

Tensor Noise(int64_t bytes) {
  const int64_t count = bytes / 8 + 1;
  Tensor words = Must(Tensor::Allocate({DType::kI64, {count}}));
  const uint64_t seed = MixBits(NextSeed());
  auto* data = static_cast<uint64_t*>(words.data());
  ParallelRanges(count, 1 << 20, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) data[i] = (seed + i) * 0x9e3779b97f4a7c15ULL;
  });
  return Must(Tensor::Share({DType::kU8, {bytes}}, words.memory()));
}

Step TriMul(DType dtype, int64_t n, int64_t d, int64_t h) {
  const auto weights = [](int64_t rows, int64_t columns) {
    return Normal(DType::kF32, {rows, columns}, 1 / std::sqrt(static_cast<float>(columns)));
  };
  Step step = {.op = "trimul",
               .inputs = {{"x", Normal(dtype, {1, n, n, d})},
                          {"norm.weight", Normal(DType::kF32, {d})},
                          {"norm.bias", Normal(DType::kF32, {d})},
                          {"to_out_norm.weight", Normal(DType::kF32, {h})},
                          {"to_out.weight", weights(d, h)}}};
  for (const char* layer : {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate"}) {
    step.inputs[StrCat(layer, ".weight")] = weights(h, d);
  }
  return step;
}

testing::AssertionResult MatchesReference(const Step& step, const client::ByName<Tensor>& outputs,
                                          int64_t sampled_rows) {
  NamedViews inputs;
  for (const auto& [name, input] : step.inputs) inputs[name] = std::get<Tensor>(input).view();
  NamedViews results;
  for (const auto& [name, tensor] : outputs) results[name] = tensor.view();
  std::vector<std::string> wanted = step.outputs;
  std::erase(wanted, client::kDefaultOutputs);
  const HostCall call = Must(MakeCall(step.op, inputs, step.attrs, wanted));
  return IsOk(CheckResults(call, results, sampled_rows));
}

testing::AssertionResult IsKernelOf(const std::string& op, const std::string& device,
                                    const std::string& kernel) {
  const bool right = kernel.starts_with(op + ".") && (device == "cpu") == (kernel == op + ".cpu");
  return testing::AssertionResult(right) << kernel << " ran for " << op << " on " << device;
}

testing::AssertionResult Works(const Client& client) {
  const Result<RunResult> result = client.Run(Add(Floats({2}, {1, 2}), Floats({2}, {10, 20})));
  return result.ok() ? SameTensor(result->output(), Floats({2}, {11, 22})) : IsOk(result);
}

Server& EndToEnd::server() { return shared.Get(); }

void EndToEnd::SetUp() {
  client_ = std::make_unique<Client>(Connect(server(), {.timeout = Seconds(240)}));
  device_ = Must(client_->GetServerInfo()).device.id;
}

void EndToEnd::TearDown() {
  if (!client_) return;
  EXPECT_TRUE(Works(*client_)) << server().supervisor().Read("err");
  EXPECT_EQ(Must(client_->ListTensors()).size(), 0) << "tensors were not released";
  EXPECT_TRUE(Eventually([this] {
    const client::Usage usage = Must(client_->GetServerInfo()).usage;
    return usage.tensors == 0 && usage.resident_bytes == 0 && usage.host_bytes == 0;
  })) << "the server still holds memory";
}

RunResult EndToEnd::RunChecked(const Step& step, int64_t sampled_rows) const {
  RunResult result = Must(client_->Run(step));
  EXPECT_EQ(result.device, device_);
  EXPECT_TRUE(IsKernelOf(step.op, device_, result.kernel()));
  ExpectSaneTiming(result);
  EXPECT_TRUE(MatchesReference(step, result.steps[0].outputs, sampled_rows)) << result.kernel();
  return result;
}

}  // namespace kernelserve::test
