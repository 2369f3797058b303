// A soak of transfers, replicas that are lost under load, and what the long loads share.
#include "bench/transport/load.h"

#include <unistd.h>

#include <latch>

#include "bench/transport/child.h"

namespace kernelserve::bench {
namespace {

using client::ResidentTensor;
using client::RunResult;

// There and back, in one of three ways.
Result<Tensor> SendAndFetch(const Client& client, const Tensor& tensor, Rng& rng) {
  const int64_t way = rng.Below(3);
  if (way == 0) {
    KS_ASSIGN_OR_RETURN(const RunResult result, client.Run(client::Step{"copy", {{"x", tensor}}}));
    return result.output();
  }
  KS_ASSIGN_OR_RETURN(const ResidentTensor resident,
                      way == 1 ? client.Put(tensor) : client.Put(tensor.view()));
  return client.Get(resident);
}

}  // namespace

Status UnderLoad(int64_t clients, const std::function<void(int64_t, Rng&)>& work,
                 const std::function<Status()>& watch) {
  std::atomic<bool> done = false;
  return InThreads(clients + 1, [&](int64_t index) {
    if (index == clients) {
      Status status = watch();
      done = true;
      return status;
    }
    for (Rng rng(index); !done;) work(index, rng);
    return Status();
  });
}

void AwaitPart(const Options& options, const Outcomes& outcomes, int parts) {
  if (options.seconds > 0) return std::this_thread::sleep_for(Seconds(options.seconds / parts));
  const int64_t end = outcomes.total() + ((options.requests + parts - 1) / parts);
  while (outcomes.total() < end) std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

Status RoundTrip(const Client& client, const Tensor& tensor, Rng& rng) {
  KS_ASSIGN_OR_RETURN(const Tensor back, SendAndFetch(client, tensor, rng));
  return Compare(back, tensor);
}

Status Soak(const Options& options) {
  KS_ASSIGN_OR_RETURN(const auto server, Server::Start(options.device));
  KS_ASSIGN_OR_RETURN(
      const Client client,
      Connect(server->address(), {.timeout = kHang, .stall_timeout = kHang / 4, .connections = 8}));
  // Each thread holds a source, and a result of at most its size.
  const int64_t largest = std::max<int64_t>(options.tensor_bytes / options.clients / 2, 1);
  std::latch all_at_their_peak(options.clients);
  std::atomic<int64_t> moved = 0;
  std::atomic<int64_t> trips = 0;
  std::atomic<bool> failed = false;
  const Clock::time_point start = Clock::now();
  KS_RETURN_IF_ERROR(InThreads(options.clients, [&](int64_t index) -> Status {
    Rng rng(index);
    const Result<Tensor> source = Noise(largest, index);
    Status status = source.status();
    {
      const Result<Tensor> back = status.ok() ? SendAndFetch(client, *source, rng) : status;
      status = back.ok() ? Compare(*back, *source) : back.status();
      all_at_their_peak.arrive_and_wait();
    }
    for (int64_t bytes = largest; status.ok() && !failed;) {
      ++trips;
      const int64_t before = moved.fetch_add(2 * bytes);
      if ((before + (2 * bytes)) * 10 / options.bytes > before * 10 / options.bytes) {
        std::printf("%.1f GiB after %.1f s\n", Mebibytes(moved) / 1024, SecondsSince(start));
      }
      if (moved >= options.bytes) break;
      bytes = rng.Size(largest);
      status = RoundTrip(client, rng.Part(*source, bytes), rng);
    }
    if (!status.ok()) failed = true;
    return status;
  }));
  const double tensors = Mebibytes(2 * largest * options.clients);
  const double peak = Mebibytes(MemoryOf(getpid(), "VmHWM"));
  std::printf("%.2f GiB in %ld round trips and %.1f s, with no stall and no wrong byte\n",
              Mebibytes(moved) / 1024, trips.load(), SecondsSince(start));
  std::printf("the client's peak: %.0f MiB for %.0f MiB of tensors, or %.2f times\n", peak, tensors,
              peak / tensors);
  return {};
}

Status Replicas(const Options& options) {
  const Arguments names = {"the one killed", "the one drained", "the one left"};
  std::vector<std::unique_ptr<Server>> servers(names.size());
  std::map<std::string, std::string> labels;  // By address.
  std::string addresses;
  for (size_t i = 0; i < names.size(); ++i) {
    // They share one device.
    KS_ASSIGN_OR_RETURN(servers[i], Server::Start(options.device, {"--device-bytes", "1GiB"}));
    addresses += (i == 0 ? "" : ",") + servers[i]->address();
    labels[servers[i]->address()] = "right results from " + names[i];
  }
  // The larger sums then travel in chunks, so that losses also strike in the midst of transfers.
  KS_ASSIGN_OR_RETURN(const Client client,
                      Connect(addresses, {.timeout = kHang, .inline_bytes = 64 << 10}));
  const std::vector<Case> cases = ReadOnlyCases(kCases);

  Outcomes outcomes;
  const auto call = [&](int64_t /*client*/, Rng& rng) {
    const Case& run = rng.Pick(cases);
    const Result<RunResult> result = client.Run(run.steps);
    outcomes.Count(result.ok() ? labels.at(result->replica) : "a read-only call",
                   Check(result, run));
  };
  KS_RETURN_IF_ERROR(UnderLoad(options.clients, call, [&]() -> Status {
    AwaitPart(options, outcomes, 3);
    KS_RETURN_IF_ERROR(servers[0]->Kill());
    AwaitPart(options, outcomes, 3);
    KS_RETURN_IF_ERROR(servers[1]->Drain());
    AwaitPart(options, outcomes, 3);
    return {};
  }));
  return outcomes.Report();
}

}  // namespace kernelserve::bench
