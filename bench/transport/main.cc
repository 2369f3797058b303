// kernelserve-transport: measures the transport, on servers that it starts itself.
#include <cstdio>
#include <iostream>
#include <span>

#include "bench/transport/baselines.h"
#include "cli/arguments.h"

namespace kernelserve::bench {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

constexpr const char* kUsage = R"(usage: kernelserve-transport MEASUREMENT [--device auto] [FLAGS]

  bulk      --bytes 1GiB --repeats 5          uploads and downloads, beside TCP and a bytes field
  shared    --bytes 1GiB --repeats 9          the same through shared memory, beside pinned copies
  latency   --requests 20000 --repeats 20     a small resident GEMM, beside a bare gRPC echo
  rate      --clients 16 --seconds 10         the same from many processes at once
  soak      --bytes 200GiB --tensor-bytes 4GiB --clients 4
                                              transfers of all sizes; fails on a stall
  mixed     --requests 1000000 --clients 8    good, malformed and cancelled requests
  replicas  --requests 100000 --clients 8     three servers, with one killed and one drained

The values shown are the defaults. mixed and replicas also take --seconds, in place of --requests.
The exit status is 1 after a wrong result or a failed call, and never depends on a time.
)";

struct Command {
  std::string_view name;
  Status (*run)(const Options&);
  Options defaults;
};

std::vector<Command> Commands() {
  return {{"bulk", Bulk, {.bytes = kGiB, .repeats = 5}},
          {"shared", Shared, {.bytes = kGiB, .repeats = 9}},
          {"latency", Latency, {.requests = 20'000, .repeats = 20}},
          {"rate", Rate, {.seconds = 10, .clients = 16}},
          {"soak", Soak, {.bytes = 200 * kGiB, .tensor_bytes = 4 * kGiB, .clients = 4}},
          {"mixed", Mixed, {.requests = 1'000'000, .clients = 8}},
          {"replicas", Replicas, {.requests = 100'000, .clients = 8}},
          // The program's own children.
          {"peer", Peer, {.clients = 1}},
          {"gemm-caller", GemmCaller, {.seconds = 1}},
          {"echo-caller", EchoCaller, {.seconds = 1}}};
}

// A measurement takes the counts that it has a default for.
Status SetFlag(std::string_view flag, const std::string& value, Options& options) {
  if (flag == "--device" || flag == "--server") {
    (flag == "--device" ? options.device : options.server) = value;
    return {};
  }
  if (flag == "--seconds") {
    KS_ASSIGN_OR_RETURN(options.seconds, cli::ParseSeconds(value));
    return {};
  }
  for (const auto& [name, count] : {std::pair{"--bytes", &options.bytes},
                                    {"--tensor-bytes", &options.tensor_bytes},
                                    {"--requests", &options.requests},
                                    {"--clients", &options.clients},
                                    {"--repeats", &options.repeats}}) {
    if (flag != name || *count == 0) continue;
    KS_ASSIGN_OR_RETURN(*count, cli::ParseSize(value));
    return *count > 0 ? Status() : InvalidArgument("expected 1 or more");
  }
  return InvalidArgument("this measurement has no such flag");
}

Result<Command> Parse(std::span<char*> arguments) {
  if (arguments.empty()) return InvalidArgument("name a measurement");
  for (Command& command : Commands()) {
    if (command.name != arguments[0]) continue;
    for (size_t i = 1; i < arguments.size(); i += 2) {
      const Status status = i + 1 < arguments.size()
                                ? SetFlag(arguments[i], arguments[i + 1], command.defaults)
                                : InvalidArgument("it needs a value");
      KS_RETURN_IF_ERROR(status.WithContext(Quote(arguments[i])));
    }
    return command;
  }
  return InvalidArgument("there is no measurement ", Quote(arguments[0]));
}

int Main(std::span<char*> arguments) {
  if (std::ranges::count(arguments, std::string_view("--help")) > 0) {
    std::cout << kUsage;
    return 0;
  }
  const Result<Command> command = Parse(arguments);
  if (!command.ok()) {
    std::cerr << kProgram << ": " << command.status().message() << "\n\n" << kUsage;
    return 2;
  }
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, 0));  // For progress through a pipe.
  const Status status = command->run(command->defaults);
  if (!status.ok()) std::cerr << kProgram << ": " << status << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace kernelserve::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return kernelserve::bench::Main({argv + 1, argv + argc});
}
