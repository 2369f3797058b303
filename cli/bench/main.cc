// The program that `kernelserve bench` runs: every variant at every point of the sweep, timed and
// checked.
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "cli/bench/results.h"
#include "cli/bench/workload.h"
#include "cli/calls.h"
#include "kernels/harness/plugin_suites.h"

namespace kernelserve::cli {
namespace {

using Outcome = Measurement::Outcome;

// The named kernel declines the problem, or else every kernel does.
bool IsDecline(const Status& status) {
  return status.code() == StatusCode::kUnimplemented ||
         status.reason() == ErrorReason::kKernelDeclined;
}

Status Measure(const Workload& workload, const std::optional<Roofline>& roofline, bool warm_cache,
               Measurement& one) {
  KS_ASSIGN_OR_RETURN(one.timing, workload.Time(one.variant));
  if (roofline) one.roof = roofline->Judge(*one.timing, workload.dtype(), warm_cache);
  if (!workload.checkable()) return {};
  KS_ASSIGN_OR_RETURN(one.message, workload.Check(one.variant));
  one.outcome = one.message.empty() ? Outcome::kOk : Outcome::kWrong;
  return {};
}

void ShowProgress(size_t done, size_t total) {
  if (total == 1 || isatty(STDERR_FILENO) == 0) return;
  std::cerr << "\033[K" << (done < total ? StrCat(done, " of ", total, "\r") : "");
}

// An error spoils only its own measurement, unless the server has gone. Returns the first.
Status MeasureAll(const client::Client& client, const client::OpSchema& op, const Flags& flags,
                  std::span<const std::string> variants, BenchResults& results) {
  const size_t total = results.sweep.points.size() * variants.size();
  Status first_error;
  Notes noted;
  for (size_t point = 0; point < results.sweep.points.size(); ++point) {
    Flags applied = flags;
    applied.inputs.named = results.sweep.Apply(point, flags.inputs.named);
    applied.attrs = results.sweep.Apply(point, flags.attrs);
    const Result<Workload> workload = Workload::Prepare(client, op, applied, noted);
    if (workload.ok() && !flags.bench.no_roofline && !results.roofline) {
      KS_ASSIGN_OR_RETURN(results.roofline, Roofline::Measure(client, flags.bench.peak_tflops,
                                                              flags.bench.peak_gbps));
    }
    for (const std::string& variant : variants) {
      Measurement& one = results.measurements.emplace_back(Measurement{point, variant});
      const Status status = workload.ok()
                                ? Measure(*workload, results.roofline, flags.bench.warm_cache, one)
                                : workload.status();
      ShowProgress(results.measurements.size(), total);
      if (status.ok()) continue;
      one.outcome = IsDecline(status) ? Outcome::kDeclined : Outcome::kFailed;
      one.message = status.message();
      if (first_error.ok()) first_error = status;
      if (status.code() == StatusCode::kUnavailable) return first_error;
    }
  }
  return first_error;
}

Result<Sweep> ParseSweep(const Flags& flags) {
  std::vector<std::string> uses = flags.inputs.named;
  uses.insert(uses.end(), flags.attrs.begin(), flags.attrs.end());
  return Sweep::Parse(flags.bench.sweeps, uses);
}

Variants VariantsOf(const BenchFlags& bench) {
  if (bench.all_configs) return Variants::kAllConfigs;
  return bench.all_kernels ? Variants::kAllKernels : Variants::kNamed;
}

// An error if nothing could be timed. Otherwise it reports, and gives the exit status.
Result<int> Bench(const Flags& flags) {
  const BenchFlags& bench = flags.bench;
  BenchResults results = {.op = flags.op};
  KS_ASSIGN_OR_RETURN(results.sweep, ParseSweep(flags));
  for (const std::string& path : {bench.csv, bench.svg}) {
    if (!path.empty()) KS_RETURN_IF_ERROR(CheckWritable(path));
  }
  KS_RETURN_IF_ERROR(LoadPluginsWithSuites(bench.plugins));
  KS_ASSIGN_OR_RETURN(const client::Client client, Connect(flags, Session::kOwn));
  if (client.replicas().size() > 1) {
    return InvalidArgument("bench times one device, and ", Quote(flags.server), " names several");
  }
  KS_ASSIGN_OR_RETURN(const client::ServerInfo info, client.GetServerInfo());
  KS_ASSIGN_OR_RETURN(const client::OpSchema op, client.GetOp(flags.op));
  KS_ASSIGN_OR_RETURN(const auto variants, ListVariants(op, flags.kernel, VariantsOf(bench)));
  results.device = info.device;
  results.is_sweep =
      !bench.sweeps.empty() || VariantsOf(bench) != Variants::kNamed || variants.size() > 1;

  const Status error = MeasureAll(client, op, flags, variants, results);
  const auto has_timing = [](const Measurement& one) { return one.timing.has_value(); };
  if (std::ranges::none_of(results.measurements, has_timing)) return error;
  std::cout << (flags.json ? BenchJson(results) : BenchText(results));
  bool passed = std::ranges::none_of(results.measurements, [](const Measurement& one) {
    return one.outcome == Outcome::kWrong || one.outcome == Outcome::kFailed;
  });
  for (const auto& [path, format] :
       {std::pair(bench.csv, &BenchCsv), std::pair(bench.svg, &BenchSvg)}) {
    const Status written = path.empty() ? Status() : WriteText(path, format(results));
    if (!written.ok()) std::cerr << "kernelserve: " << written << '\n';
    passed = passed && written.ok();
  }
  return passed ? kSuccess : kFailure;
}

}  // namespace
}  // namespace kernelserve::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  namespace cli = kernelserve::cli;
  cli::Flags flags;
  cli::Subcommand command = cli::BenchSubcommand(flags);
  command.run = [&] { return cli::Bench(flags); };
  // It is parsed as the subcommand, so that its help and errors read as the user typed it.
  std::vector<char*> arguments(argv, argv + argc);
  arguments.insert(arguments.begin() + 1, command.name.data());
  return cli::RunCommandLine("kernelserve", "", arguments, {&command, 1});
}
