// kernelserve-transport: measures the transport, on servers that it starts itself.
#include <cstdio>
#include <iostream>
#include <list>

#include "bench/transport/baselines.h"
#include "cli/command_line.h"

namespace kernelserve::bench {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// A measurement takes the counts that it has a default for.
cli::FlagList FlagsOf(Options& options) {
  cli::FlagList flags = {cli::TextFlag("--device", "NAME", options.device, "The servers' device")};
  const auto add = [&](auto make, const char* name, int64_t& count, const char* help) {
    if (count == 0) return;
    cli::Flag& flag = flags.emplace_back(make(name, count, help));
    flag.set = [set = flag.set, &count](std::string_view text) {
      KS_RETURN_IF_ERROR(set(text));
      return count > 0 ? Status() : InvalidArgument("expected 1 or more");
    };
  };
  add(cli::SizeFlag, "--bytes", options.bytes, "To move");
  add(cli::SizeFlag, "--tensor-bytes", options.tensor_bytes, "That the client holds at once");
  add(cli::IntegerFlag<int64_t>, "--requests", options.requests, "To make");
  add(cli::IntegerFlag<int64_t>, "--clients", options.clients, "At once");
  add(cli::IntegerFlag<int64_t>, "--repeats", options.repeats, "Turns of each contender");
  flags.push_back(cli::SecondsFlag("--seconds", options.seconds, "For rate, mixed and replicas"));
  flags.push_back(
      cli::TextFlag("--server", "ADDRESS", options.server, "For call, and rate's callers"));
  flags.push_back(cli::TextFlag("--tls", "FILE", options.tls,
                                "For bulk, latency, call: a key and certificate for 127.0.0.1"));
  return flags;
}

int Main(std::span<char*> arguments) {
  std::list<Options> all_options;
  std::vector<cli::Subcommand> commands;
  const auto add = [&](const char* name, const char* help, Status (*measure)(const Options&),
                       const Options& defaults) {
    Options& options = all_options.emplace_back(defaults);
    const auto run = [measure, &options] {
      const Status status = measure(options);
      if (!status.ok()) std::cerr << kProgram << ": " << status << '\n';
      return status.ok() ? cli::kSuccess : cli::kFailure;
    };
    commands.push_back({name, help, FlagsOf(options), run});
  };
  add("bulk", "Transfers, beside TCP and a bytes field", Bulk, {.bytes = kGiB, .repeats = 5});
  add("shared", "Transfers through shared memory", Shared, {.bytes = kGiB, .repeats = 9});
  add("latency", "A small GEMM, beside a bare echo", Latency, {.requests = 20'000, .repeats = 20});
  add("call", "The median seconds of a GEMM on arrays", OneCall, {.bytes = 2048, .repeats = 100});
  add("rate", "The same from many processes at once", Rate, {.seconds = 10, .clients = 16});
  add("soak", "Transfers of all sizes; fails on a stall", Soak,
      {.bytes = 200 * kGiB, .tensor_bytes = 4 * kGiB, .clients = 4});
  add("mixed", "Good, bad and cancelled requests", Mixed, {.requests = 1'000'000, .clients = 8});
  add("replicas", "Three servers, of which two stop", Replicas,
      {.requests = 100'000, .clients = 8});
  add("peer", "A child process: the baselines' other end", Peer, {.clients = 1});
  add("gemm-caller", "A child process of rate", GemmCaller, {.seconds = 1});
  add("echo-caller", "A child process of rate", EchoCaller, {.seconds = 1});
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, 0));  // For progress through a pipe.
  return cli::RunCommandLine(kProgram, "Measures the transport.", arguments, commands);
}

}  // namespace
}  // namespace kernelserve::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return kernelserve::bench::Main({argv, argv + argc});
}
