// Good, malformed and cancelled requests at once, with the server's memory over time.
#include "bench/transport/baselines.h"
#include "bench/transport/child.h"
#include "bench/transport/load.h"
#include "proto/wire_channel.h"

namespace kernelserve::bench {
namespace {

using client::RunResult;

Status RunAndKeep(const Client& client, Case run) {
  run.steps.back().keep = true;
  KS_ASSIGN_OR_RETURN(const RunResult result, client.Run(run.steps));
  KS_ASSIGN_OR_RETURN(const Tensor out, client.Get(result.kept()));
  return Compare(out, run.expected);
}

// Results that beat the cancellation must still be right.
Status Pipeline(const Client& client, const Case& first, const Case& second, bool cancel) {
  KS_ASSIGN_OR_RETURN(client::RunStream stream, client.OpenRunStream({.timeout = kHang}));
  for (const Case* run : {&first, &second}) KS_RETURN_IF_ERROR(stream.Send(run->steps));
  if (cancel) stream.Cancel();
  for (const Case* run : {&first, &second}) {
    Status status = Check(stream.Receive(), *run);
    if (!status.ok() && !(cancel && status.code() == StatusCode::kCancelled)) return status;
  }
  return {};
}

Status ExpectRefusal(const Status& status, StatusCode code) {
  if (status.code() == code) return {};
  return {StatusCode::kDataLoss, StrCat("expected ", StatusCodeName(code), ", but got ", status)};
}

// One client of the mixed load. Nine of its requests in ten are good.
struct MixedClient {
  Client client;
  PlainGrpc& raw;
  const std::vector<Case>& cases;
  const std::vector<BadCase>& bad_cases;
  const Tensor& noise;

  void Request(Rng& rng, Outcomes& outcomes) const {
    const Case& run = rng.Pick(cases);
    const int64_t roll = rng.Below(100);
    if (roll < 75) return outcomes.Count("runs", Check(client.Run(run.steps), run));
    if (roll < 80) return outcomes.Count("runs with a kept output", RunAndKeep(client, run));
    if (roll < 85) return outcomes.Count("streams", Pipeline(client, run, rng.Pick(cases), false));
    if (roll < 90) {
      const Tensor part = rng.Part(noise, rng.Size(noise.spec().bytes()));
      return outcomes.Count("round trips", RoundTrip(client, part, rng));
    }
    if (roll < 93) {
      const BadCase& bad = rng.Pick(bad_cases);
      return outcomes.Count("invalid runs", ExpectRefusal(client.Run(bad.step).status(), bad.code));
    }
    if (roll < 95) {
      // A step that claims 127 bytes, and has fewer.
      const Tensor part = rng.Part(noise, rng.Below(127));
      const std::string bytes =
          "\x0a\x7f" + std::string(static_cast<const char*>(part.data()), part.bytes());
      return outcomes.Count("malformed messages", ExpectRefusal(raw.Send(wire::kRunPath, bytes),
                                                                StatusCode::kInvalidArgument));
    }
    if (roll < 97) {
      return outcomes.Count("cancelled streams", Pipeline(client, run, rng.Pick(cases), true));
    }
    const Seconds timeout = std::chrono::microseconds(rng.Size(2000));
    const Status status = Check(client.Run(run.steps, {.timeout = timeout}), run);
    if (status.code() == StatusCode::kDeadlineExceeded) return outcomes.Count("deadlines missed");
    outcomes.Count("tight deadlines met", status);
  }
};

Status CheckNothingIsHeld(const Server& server) {
  KS_ASSIGN_OR_RETURN(const Client client,
                      Connect(server.address(), {.session = client::kDefaultSession}));
  const bool empty = Eventually([&] {
    const Result<client::ServerInfo> info = client.GetServerInfo();
    return info.ok() && info->usage.tensors + info->usage.sessions == 0 &&
           info->usage.device_bytes + info->usage.host_bytes == 0;
  });
  return empty ? Status() : Internal("the server still holds memory after its clients have left");
}

}  // namespace

Status Mixed(const Options& options) {
  constexpr int kSamples = 10;
  KS_ASSIGN_OR_RETURN(const auto server, Server::Start(options.device));
  const pid_t worker = server->worker();
  const std::vector<Case> cases = ReadOnlyCases(kCases);
  const std::vector<BadCase> bad_cases = BadCases();
  KS_ASSIGN_OR_RETURN(const Tensor noise, Noise(8 << 20, 0));
  std::vector<std::unique_ptr<PlainGrpc>> raw(options.clients);
  std::vector<MixedClient> clients;
  for (auto& channel : raw) {
    channel = std::make_unique<PlainGrpc>(server->address());
    KS_ASSIGN_OR_RETURN(Client client, Connect(server->address(), {.timeout = kHang}));
    clients.push_back({std::move(client), *channel, cases, bad_cases, noise});
  }

  Outcomes outcomes;
  const Clock::time_point start = Clock::now();
  const auto sample = [&]() -> Status {
    std::printf("%10s %8s %16s %18s\n", "requests", "seconds", "server RSS, MiB",
                "device used, MiB");
    for (int i = 0; i < kSamples; ++i) {
      AwaitPart(options, outcomes, kSamples);
      KS_ASSIGN_OR_RETURN(const client::ServerInfo info, clients[0].client.GetServerInfo());
      std::printf("%10ld %8.1f %16.1f %18.1f\n", outcomes.total(), SecondsSince(start),
                  Mebibytes(MemoryOf(worker, "VmRSS")), Mebibytes(info.usage.device_bytes));
    }
    return {};
  };
  KS_RETURN_IF_ERROR(UnderLoad(
      options.clients, [&](int64_t i, Rng& rng) { clients[i].Request(rng, outcomes); }, sample));
  KS_RETURN_IF_ERROR(outcomes.Report());
  if (server->worker() != worker) return Internal("the server restarted under the load");
  clients.clear();
  KS_RETURN_IF_ERROR(CheckNothingIsHeld(*server));
  return server->Drain();
}

}  // namespace kernelserve::bench
