// Servers that start, stop, freeze and count, and clients that die. Each test has its own server.
#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "cli/files/npy.h"
#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;

constexpr StatusCode kUnavailable = StatusCode::kUnavailable;
constexpr StatusCode kLate = StatusCode::kDeadlineExceeded;

TEST(Lifecycle, AClientOutlivesARestart) {
  Server first;
  const Client client = first.Connect();
  const Tensor large = Noise(9'000'000);
  const ResidentTensor stale = Must(client.Put(large));
  first.Kill();
  EXPECT_TRUE(Fails(client.CheckHealth(), kUnavailable, {first.address()}));
  EXPECT_TRUE(Fails(Client::Connect(first.address()), kUnavailable, {first.address(), "refused"}));
  EXPECT_EQ(Process({"status", "--server", first.address()}).Wait(), 3);

  const Server second({"KERNELSERVE_LISTEN=" + first.address()});
  // The first call finds the session gone, and the second finds the tensor gone.
  for (int call = 0; call < 2; ++call) {
    EXPECT_TRUE(Fails(client.Run(Add(stale, stale)), StatusCode::kNotFound, {"restart"}));
  }
  EXPECT_TRUE(Works(client));
  EXPECT_TRUE(SameTensor(Must(client.Get(Must(client.Put(large)))), large));
}

TEST(Lifecycle, ASecondServerRefusesATakenPort) {
  const Server first;
  for (const auto& [listen, metrics] : {std::pair<std::string, std::string>{first.address(), "off"},
                                        {"127.0.0.1:0", first.metrics_address()}}) {
    Process second({"serve", "--device", "cpu", "--listen", listen, "--metrics-listen", metrics});
    EXPECT_EQ(second.Wait(), 1);
    EXPECT_THAT(second.err(), HasSubstr(metrics == "off" ? listen : metrics));
  }
  EXPECT_TRUE(Works(first.Connect()));
}

TEST(Lifecycle, LimitsComeFromTheEnvironment) {
  const Server server({"KERNELSERVE_DEVICE_BYTES=1g", "KERNELSERVE_SESSION_BYTES=8MiB"});
  const Client client = server.Connect();
  EXPECT_EQ(Must(client.GetServerInfo()).limits.device_bytes, 1 << 30);
  const ResidentTensor held = Must(client.Zeros({kU8, {5 << 20}}));
  EXPECT_TRUE(Fails(client.Put(Noise(5 << 20)), StatusCode::kResourceExhausted, {"session"}));
  EXPECT_TRUE(IsOk(held.Release()));
  EXPECT_TRUE(IsOk(client.Put(Noise(5 << 20))));
}

TEST(Lifecycle, AKilledClientsUploadIsFreed) {
  const Server server({"KERNELSERVE_SESSION_IDLE_SECONDS=1"});
  // A gigabyte of holes takes no time to write, and long enough to upload.
  const TempDir dir;
  cli::Notes notes;
  const std::string header =
      Must(cli::MakeNpy(Must(Tensor::Allocate({kF32, {1 << 28}})), notes)).header;
  const std::string path = dir.Write("x.npy", header);
  std::filesystem::resize_file(path, header.size() + (1 << 30));

  Process uploader({"run", "add", "--server", server.address(), "a=" + path, "b=1"});
  ASSERT_TRUE(Eventually([&] { return server.Usage().tensors > 0; })) << uploader.err();
  uploader.Signal(SIGKILL);
  EXPECT_EQ(uploader.Wait(), -SIGKILL);
  EXPECT_TRUE(Eventually([&] {
    const client::Usage usage = server.Usage();
    return usage.tensors == 0 && usage.device_bytes == 0 && usage.host_bytes == 0;
  }));
  EXPECT_TRUE(Works(server.Connect()));
}

TEST(Lifecycle, NoCallWaitsForEverOnAFrozenServer) {
  const Server server;
  for (const bool links : {true, false}) {
    const Client client = server.Connect({.stall_timeout = Seconds(1), .links = links});
    const ResidentTensor tensor = Must(client.Put(Floats({1}, {1})));
    server.Freeze();
    EXPECT_TRUE(Fails(client.Run(Add(tensor, tensor), {.timeout = Seconds(0.1)}), kLate));
    EXPECT_TRUE(Fails(client.Get(tensor), kLate, {"no progress"}));
    EXPECT_TRUE(
        Fails(Client::Connect(server.address(), {.connect_timeout = Seconds(0.1), .links = links}),
              kUnavailable, {"no answer within 0.1 s"}));
    server.Resume();
    EXPECT_TRUE(Works(client));
  }
}

TEST(Lifecycle, SigtermUnderLoadAnswersAcceptedCalls) {
  // An exit that waited for the idle stream would outlast Process::Wait.
  Server server({"KERNELSERVE_SHUTDOWN_SECONDS=200"});
  const Client client = server.Connect();
  const client::RunStream idle = Must(client.OpenRunStream());

  const Tensor x = Normal(kF32, {256, 256});
  const Step step = {.op = "gemm", .inputs = {{"a", x}, {"b", x}}};
  auto slow = std::async(std::launch::async, [&] { return client.Run(std::vector(500, step)); });
  ASSERT_TRUE(Eventually([&] {
    return server.Usage().running_requests > 0 ||
           slow.wait_for(Seconds(0)) == std::future_status::ready;
  }));
  std::vector<std::jthread> load;
  load.reserve(4);
  std::atomic<int> answered = 0;
  for (int i = 0; i < 4; ++i) {
    load.emplace_back([&] {
      const Step add = Add(x, Floats({}, {0}));
      Result<RunResult> result = client.Run(add);
      for (; result.ok(); result = client.Run(add), ++answered) {
        EXPECT_TRUE(SameTensor(result->output(), x));
      }
      EXPECT_TRUE(Fails(result, kUnavailable));
    });
  }
  EXPECT_TRUE(Eventually([&] { return answered >= 8; }));
  server.process().Signal(SIGTERM);
  EXPECT_TRUE(MatchesReference(step, Must(slow.get()).steps.back().outputs, 8));
  EXPECT_EQ(server.process().Wait(), 0) << server.process().err();
}

// The sum of the samples of one metric whose lines contain all of `labels`.
double Sum(const std::string& metrics, const std::string& name, const Arguments& labels) {
  std::istringstream lines(metrics);
  double sum = 0;
  for (std::string line; std::getline(lines, line);) {
    const auto has = [&](const std::string& label) {
      return line.find(label) != std::string::npos;
    };
    if (line.starts_with(name + "{") && std::ranges::all_of(labels, has)) {
      sum += std::stod(line.substr(line.rfind(' ')));
    }
  }
  return sum;
}

TEST(Lifecycle, MetricsCountTheCallsMade) {
  const Server server;
  const Client client = server.Connect();
  for (int i = 0; i < 7; ++i) ASSERT_TRUE(Works(client));
  for (int i = 0; i < 3; ++i) ASSERT_FALSE(client.Run(Step{"made\"up"}).ok());

  // A call is counted as it ends, which its caller may see first.
  const std::string requests = "kernelserve_requests_total";
  EXPECT_TRUE(Eventually([&] { return Sum(server.Metrics(), requests, {"\"Run\""}) >= 10; }));
  const std::string metrics = server.Metrics();
  EXPECT_EQ(Sum(metrics, requests, {"\"Run\"", "\"OK\""}), 7);
  EXPECT_EQ(Sum(metrics, requests, {"\"Run\"", "\"INVALID_ARGUMENT\""}), 3);
  for (const char* phase : {"queue", "upload", "kernel", "download"}) {
    EXPECT_EQ(Sum(metrics, "kernelserve_phase_seconds_count", {StrCat('"', phase, '"')}), 7)
        << phase;
  }
  EXPECT_THAT(metrics, testing::Not(HasSubstr("made")));
}

}  // namespace
}  // namespace kernelserve::test
