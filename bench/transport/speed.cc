// Rates and latencies, each beside its baseline.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "bench/transport/baselines.h"
#include "bench/transport/cases.h"
#include "bench/transport/child.h"
#include "kernels/backends/open_device.h"

namespace kernelserve::bench {
namespace {

using client::ResidentTensor;
using Action = std::function<Status()>;

constexpr int kConnections = 8;
constexpr size_t kEchoBytes = 1024;  // As many as the small GEMM returns.

// Something to time. `after` is not timed: it checks the outcome, and prepares the next turn.
struct Contender {
  const char* name;
  Action action;
  Action after = [] { return Status(); };
  std::vector<double> seconds = {};

  Status Run(bool counts) {
    const Clock::time_point start = Clock::now();
    const Status status = action();
    if (counts) seconds.push_back(SecondsSince(start));
    return (status.ok() ? after() : status).WithContext(name);
  }

  double Quantile(double share) const {
    return seconds[static_cast<size_t>(share * static_cast<double>(seconds.size()))];
  }
  double median() const { return Quantile(0.5); }
};

// They take turns, so that a change in the machine's load falls on all. Round 0 only warms up.
Status Race(std::span<Contender> contenders, int64_t rounds, int64_t runs_per_turn = 1) {
  for (int64_t round = 0; round <= rounds; ++round) {
    for (Contender& contender : contenders) {
      for (int64_t run = 0; run < runs_per_turn; ++run) {
        KS_RETURN_IF_ERROR(contender.Run(round > 0));
      }
    }
  }
  for (Contender& contender : contenders) std::ranges::sort(contender.seconds);
  return {};
}

// The contenders are pairs of an upload and a download. The first pair is ours.
void PrintRates(std::span<const Contender> contenders, int64_t bytes) {
  std::printf("%-28s %8s %8s %8s %14s\n", "GB/s", "median", "slowest", "fastest", "ours / this");
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  for (size_t i = 0; i < contenders.size(); ++i) {
    const Contender& row = contenders[i];
    std::printf("%-28s %8.2f %8.2f %8.2f %14.2f\n", row.name, gigabytes / row.median(),
                gigabytes / row.seconds.back(), gigabytes / row.seconds.front(),
                row.median() / contenders[i % 2].median());
  }
}

struct PeerProcess {
  std::unique_ptr<Child> child;
  int tcp_port = 0;
  std::string grpc_address = {};

  static Result<PeerProcess> Start(int64_t threads) {
    PeerProcess peer = {
        std::make_unique<Child>(kProgram, Arguments{"peer", "--clients", StrCat(threads)})};
    KS_ASSIGN_OR_RETURN(const std::string line, peer.child->AwaitLine("out"));
    std::istringstream(line) >> peer.tcp_port >> peer.grpc_address;
    return peer;
  }
};

Result<std::unique_ptr<Server>> StartWithAnyTls(const Options& options) {
  if (options.tls.empty()) return Server::Start(options.device);
  std::printf("Our calls over TCP use TLS. The baselines do not.\n");
  return Server::Start(options.device, {"--tls-cert", options.tls, "--tls-key", options.tls});
}

Status PrintDevice(const Client& client) {
  KS_ASSIGN_OR_RETURN(const client::ServerInfo info, client.GetServerInfo());
  std::printf("%s (%s), %u cores\n", info.device.id.c_str(), info.device.name.c_str(),
              std::thread::hardware_concurrency());
  return {};
}

// Our upload and download. Each download is checked against the source, whose every round differs.
struct RoundTrip {
  std::span<std::byte> source;
  std::span<std::byte> destination;
  std::optional<ResidentTensor> resident = std::nullopt;
  uint64_t round = 0;

  Status Keep(Result<ResidentTensor> tensor) {
    if (tensor.ok()) resident = *tensor;
    return tensor.status();
  }

  Status CheckAndRefill() {
    resident.reset();
    Status same = Compare(destination, source);
    FillWithNoise(source, ++round);
    return same;
  }
};

Status CallFor(double seconds, const Action& call) {
  KS_RETURN_IF_ERROR(call());  // Connects.
  const Clock::time_point start = Clock::now();
  int64_t count = 0;
  do {
    KS_RETURN_IF_ERROR(call());
    ++count;
  } while (SecondsSince(start) < seconds);
  // The steady clock is the same in every process.
  std::printf("%ld %.6f %.6f\n", count, Seconds(start.time_since_epoch()).count(),
              Seconds(Clock::now().time_since_epoch()).count());
  return {};
}

// From the first caller's start to the last one's end.
Result<double> CallsPerSecond(const char* role, const std::string& server, const Options& options) {
  std::vector<std::unique_ptr<Child>> callers(options.clients);
  for (auto& caller : callers) {
    caller = std::make_unique<Child>(
        kProgram, Arguments{role, "--server", server, "--seconds", StrCat(options.seconds)});
  }
  std::this_thread::sleep_for(Seconds(options.seconds));
  double total = 0;
  double first = HUGE_VAL;
  double last = 0;
  for (const auto& caller : callers) {
    KS_RETURN_IF_ERROR(caller->Wait());
    double count = 0;
    double start = 0;
    double end = 0;
    std::istringstream(caller->Read("out")) >> count >> start >> end;
    total += count;
    first = std::min(first, start);
    last = std::max(last, end);
  }
  return total / (last - first);
}

}  // namespace

Status Bulk(const Options& options) {
  KS_ASSIGN_OR_RETURN(const auto server, StartWithAnyTls(options));
  KS_ASSIGN_OR_RETURN(const PeerProcess peer, PeerProcess::Start(1));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(server->address(), {.connections = kConnections,
                                                                       .tls_ca = options.tls}));
  KS_ASSIGN_OR_RETURN(
      const Client channels,
      Connect(server->address(),
              {.connections = kConnections, .links = false, .tls_ca = options.tls}));
  KS_ASSIGN_OR_RETURN(const auto tcp, ConnectTcp(peer.tcp_port, kConnections));
  PlainGrpc grpc(peer.grpc_address);

  KS_ASSIGN_OR_RETURN(const Tensor source, Noise(options.bytes, 0));
  KS_ASSIGN_OR_RETURN(const Tensor destination, Tensor::Allocate(source.spec()));
  RoundTrip trip = {BytesOf(source), BytesOf(destination)};
  std::vector<Contender> contenders = {
      {"upload: Put", [&] { return trip.Keep(client.Put(source)); }},
      {"download: GetInto", [&] { return client.GetInto(*trip.resident, trip.destination); },
       [&] { return trip.CheckAndRefill(); }},
      {"upload: on channels", [&] { return trip.Keep(channels.Put(source)); }},
      {"download: on channels", [&] { return channels.GetInto(*trip.resident, trip.destination); },
       [&] { return trip.CheckAndRefill(); }},
      {"upload: plain TCP", [&] { return MoveOverTcp(tcp, trip.source, /*upload=*/true); }},
      {"download: plain TCP",
       [&] { return MoveOverTcp(tcp, trip.destination, /*upload=*/false); }}};
  KS_RETURN_IF_ERROR(Race(contenders, options.repeats));
  // These take seconds each, so they run once.
  constexpr int64_t kLargestField = (int64_t{2} << 30) - 16;
  if (options.bytes <= kLargestField) {
    contenders.push_back(
        {"upload: one bytes field", [&] { return grpc.UploadField(trip.source); }});
    contenders.push_back(
        {"download: one bytes field", [&] { return grpc.DownloadField(trip.destination); }});
    for (Contender& field : std::span(contenders).last(2)) KS_RETURN_IF_ERROR(field.Run(true));
  }
  KS_RETURN_IF_ERROR(PrintDevice(client));
  std::printf("%.0f MiB on %d connections\n", Mebibytes(options.bytes), kConnections);
  PrintRates(contenders, options.bytes);
  return {};
}

Status Shared(const Options& options) {
  const int64_t bytes = options.bytes;
  KS_ASSIGN_OR_RETURN(const auto server, Server::Start(options.device));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(server->socket_address()));
  KS_ASSIGN_OR_RETURN(const client::Region in, client.AllocateRegion(bytes));
  KS_ASSIGN_OR_RETURN(const client::Region out, client.AllocateRegion(bytes));
  RoundTrip trip = {in.memory(), out.memory()};
  FillWithNoise(trip.source, 0);
  const client::RegionTensor source = {in, {DType::kU8, {bytes}}};

  KS_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, OpenDevice(options.device));
  KS_ASSIGN_OR_RETURN(const Memory pinned, device->AllocatePinned(bytes));
  KS_ASSIGN_OR_RETURN(const Memory memory, device->Allocate(bytes));
  KS_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device->CreateStream());
  std::memset(pinned.get(), 1, bytes);
  const auto finish = [&](const Status& copy) { return copy.ok() ? stream->Synchronize() : copy; };
  const bool cpu = device->info().backend == Backend::kCpu;

  std::vector<Contender> contenders = {
      {"upload: Put from a region", [&] { return trip.Keep(client.Put(source)); }},
      {"download: GetInto a region",
       [&] { return client.GetInto(*trip.resident, client::RegionRange{out}); },
       [&] { return trip.CheckAndRefill(); }},
      {cpu ? "upload: memcpy" : "upload: pinned copy",
       [&] { return finish(stream->CopyToDevice(memory.get(), pinned.get(), bytes)); }},
      {cpu ? "download: memcpy" : "download: pinned copy",
       [&] { return finish(stream->CopyToHost(pinned.get(), memory.get(), bytes)); }}};
  KS_RETURN_IF_ERROR(Race(contenders, options.repeats));
  KS_RETURN_IF_ERROR(PrintDevice(client));
  std::printf("%.0f MiB in regions that are %s\n", Mebibytes(bytes),
              in.info().pinned ? "pinned" : "not pinned");
  PrintRates(contenders, bytes);
  return {};
}

Status Latency(const Options& options) {
  constexpr int kFurtherSteps = 32;
  KS_ASSIGN_OR_RETURN(const auto server, StartWithAnyTls(options));
  KS_ASSIGN_OR_RETURN(const PeerProcess peer, PeerProcess::Start(1));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(server->address(), {.tls_ca = options.tls}));
  KS_ASSIGN_OR_RETURN(
      const Client spinning,
      Connect(server->address(),
              {.session = client.session(), .spin = Seconds(1), .tls_ca = options.tls}));
  KS_ASSIGN_OR_RETURN(const Client local,
                      Connect(server->socket_address(), {.session = client.session()}));
  KS_ASSIGN_OR_RETURN(const Client channel, Connect(server->address(), {.session = client.session(),
                                                                        .links = false,
                                                                        .tls_ca = options.tls}));
  PlainGrpc grpc(peer.grpc_address);
  KS_ASSIGN_OR_RETURN(const Case one, SmallGemms(client, 1));
  KS_ASSIGN_OR_RETURN(const Case chain, SmallGemms(client, 1 + kFurtherSteps));

  Result<client::RunResult> result = client.Run(one.steps);
  const auto gemm = [&](const char* name, const Client& caller, const Case& run) {
    return Contender{name, [&] { return (result = caller.Run(run.steps)).status(); },
                     [&] { return Check(result, run); }};
  };
  std::vector<Contender> contenders = {
      {"bare echo", [&] { return grpc.Echo(kEchoBytes); }},
      gemm("GEMM", client, one),
      {"bare echo, caller polling", [&] { return grpc.Echo(kEchoBytes, /*spin=*/true); }},
      gemm("GEMM, caller polling", spinning, one),
      gemm("GEMM, Unix socket", local, one),
      gemm("33 GEMMs in one request", client, chain),
      gemm("GEMM, on a channel", channel, one)};
  const int64_t turn = std::max<int64_t>(options.requests / options.repeats, 1);
  KS_RETURN_IF_ERROR(Race(contenders, options.repeats, turn));

  KS_RETURN_IF_ERROR(PrintDevice(client));
  std::printf("%-28s %8s %8s %8s\n", ("us, on " + result->kernel()).c_str(), "median", "p90",
              "p99");
  for (const Contender& row : contenders) {
    std::printf("%-28s %8.1f %8.1f %8.1f\n", row.name, row.median() * 1e6, row.Quantile(0.9) * 1e6,
                row.Quantile(0.99) * 1e6);
  }
  const auto gap = [&](int a, int b) {
    return (contenders[a].median() - contenders[b].median()) * 1e6;
  };
  std::printf("above the echo: %.1f us, or %.1f us with both polling; each further step: %.1f us\n",
              gap(1, 0), gap(3, 2), gap(5, 1) / kFurtherSteps);
  return {};
}

Status OneCall(const Options& options) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(options.server, {.tls_ca = options.tls}));
  const Case run = ArrayProduct(options.bytes);
  Result<client::RunResult> result = client.Run(run.steps);
  Contender call = {"GEMM", [&] { return (result = client.Run(run.steps)).status(); },
                    [&] { return Check(result, run); }};
  KS_RETURN_IF_ERROR(Race({&call, 1}, options.repeats));
  std::printf("%.9f\n", call.median());
  return {};
}

Status Rate(const Options& options) {
  KS_ASSIGN_OR_RETURN(const auto server, Server::Start(options.device));
  // The callers never use OpenBLAS, whose thread for each core would spin as they start.
  setenv("OPENBLAS_NUM_THREADS", "1", 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
  // As many threads as the server has.
  KS_ASSIGN_OR_RETURN(
      const PeerProcess peer,
      PeerProcess::Start(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U)));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(server->address()));
  KS_ASSIGN_OR_RETURN(const double echo, CallsPerSecond("echo-caller", peer.grpc_address, options));
  KS_ASSIGN_OR_RETURN(const double gemm, CallsPerSecond("gemm-caller", server->address(), options));
  KS_RETURN_IF_ERROR(PrintDevice(client));
  std::printf("calls a second from %ld processes: GEMM %.0f, bare echo %.0f\n", options.clients,
              gemm, echo);
  return {};
}

Status GemmCaller(const Options& options) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(options.server));
  KS_ASSIGN_OR_RETURN(const Case run, SmallGemms(client, 1));
  return CallFor(options.seconds, [&] { return Check(client.Run(run.steps), run); });
}

Status EchoCaller(const Options& options) {
  PlainGrpc grpc(options.server);
  return CallFor(options.seconds, [&] { return grpc.Echo(kEchoBytes); });
}

}  // namespace kernelserve::bench
