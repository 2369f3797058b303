// Runs operators' cases on the kernels of a device, against their references. docs/selftest.md
// lists what is checked.
#pragma once

#include <cstdint>
#include <functional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/registry.h"
#include "kernels/harness/accuracy.h"
#include "kernels/harness/suite.h"

namespace kernelserve {

// An empty filter selects everything.
struct SelftestOptions {
  std::string device = "auto";
  std::vector<std::string> plugins = {};
  std::vector<std::string> ops = {};
  std::vector<std::string> kernels = {};       // "gemm.sm90", "sm90" or "sm90:CONFIG".
  std::vector<std::string> cases = {};         // Parts of names.
  std::vector<Tier> tiers = {};                // By default small, and on a GPU medium too.
  bool all_configs = false;                    // Every Kernel::configs entry, beside the default.
  int64_t sampled_rows = kDefaultSampledRows;  // For medium and large cases; or kAllRows.
  bool verbose = false;                        // A line for each pass too.
  bool json = false;                           // One document at the end, instead of lines.
  // Only one of `shards` parts of the cases, counted from 0, so that processes can share the work.
  size_t shard = 0;
  size_t shards = 1;
};

// One case on one kernel.
struct CaseOutcome {
  enum class Kind : uint8_t { kPassed, kFailed, kSkipped };

  Kind kind = Kind::kPassed;
  std::string op;
  std::string test;
  std::string kernel;   // With ":CONFIG" if one was forced. Empty if no kernel was reached.
  std::string config;   // The variant that the kernel planned.
  std::string message;  // What failed, or the reason for a skip.
  double tolerance_used = 0;
  double seconds = 0;  // A case's first kernel also pays for the inputs and the reference.
};

struct SelftestResult {
  DeviceInfo device;
  std::vector<CaseOutcome> outcomes;

  int Count(CaseOutcome::Kind kind) const;
  // Nothing failed, and not everything was skipped.
  bool ok() const;
};

struct SelftestObserver {
  std::function<void(const std::string& what)> on_start = nullptr;
  std::function<void(const CaseOutcome&)> on_outcome = nullptr;
};

// "small", "medium" or "large".
Result<Tier> ParseTier(std::string_view text);

// Opens options.device, runs the registered suites, and reports to `out` as it goes. Failed cases
// are in the result; an error means that the test could not run, or that the filters match nothing.
Result<SelftestResult> RunSelftest(const SelftestOptions& options, std::ostream& out);

// The same without a report, on any suites. After a device fault the remaining cases are left out.
Result<SelftestResult> RunSuites(Device& device, std::span<const OpSuite> suites,
                                 const SelftestOptions& options,
                                 const SelftestObserver& observer = {},
                                 const Registry& registry = Registry::Global());

// "FAIL gemm.sm90 odd_k: ...".
std::ostream& operator<<(std::ostream& out, const CaseOutcome& outcome);

// {"error": {"code", "message"}}, as every subcommand prints it under --json.
std::string ErrorJson(const Status& error);

// The whole command, with the flags in docs/selftest.md; argv[0] is ignored. Returns the exit
// status: 0 for a pass, 1 for a failure, 2 when the test could not run.
int SelftestMain(int argc, char** argv);

}  // namespace kernelserve
