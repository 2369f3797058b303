#include "kernels/harness/selftest.h"

#include <algorithm>
#include <chrono>

#include "kernels/backends/emulator/models.h"
#include "kernels/core/names.h"
#include "kernels/harness/guarded_runner.h"

namespace kernelserve {
namespace {

using Kind = CaseOutcome::Kind;
using Clock = std::chrono::steady_clock;

struct Variant {
  const Kernel* kernel = nullptr;
  std::string config;

  std::string name() const { return config.empty() ? kernel->name : kernel->name + ":" + config; }
};

template <typename Items, typename Value>
bool Contains(const Items& items, const Value& value) {
  return std::ranges::find(items, value) != items.end();
}

std::vector<Variant> SelectVariants(const std::vector<const Kernel*>& kernels,
                                    const SelftestOptions& options) {
  const auto named = [&](const Variant& variant) {
    return std::ranges::any_of(options.kernels, [&](const std::string& filter) {
      return variant.name() == filter || variant.name() == variant.kernel->op + "." + filter;
    });
  };
  std::vector<Variant> variants;
  for (const Kernel* kernel : kernels) {
    const bool wanted = options.kernels.empty() || named({kernel, ""});
    if (wanted) variants.push_back({kernel, ""});
    for (const std::string& config : kernel->configs) {
      if ((wanted && options.all_configs) || named({kernel, config})) {
        variants.push_back({kernel, config});
      }
    }
  }
  return variants;
}

bool Selected(const Case& test, const SelftestOptions& options, Backend backend) {
  const bool on_gpu = backend == Backend::kCuda || backend == Backend::kHip;
  const Tier last_default = on_gpu ? Tier::kMedium : Tier::kSmall;
  if (options.tiers.empty() ? test.tier > last_default : !Contains(options.tiers, test.tier)) {
    return false;
  }
  if (std::hash<std::string>()(test.name) % options.shards != options.shard) return false;
  return options.cases.empty() || std::ranges::any_of(options.cases, [&](const std::string& part) {
           return test.name.find(part) != std::string::npos;
         });
}

CaseOutcome Failed(std::string message) {
  return {.kind = Kind::kFailed, .message = std::move(message)};
}

CaseOutcome Skipped(std::string message) {
  return {.kind = Kind::kSkipped, .message = std::move(message)};
}

// The outcome of a call that ended with `status`, where the case may expect an error.
CaseOutcome JudgeStatus(const Case& test, const Status& status) {
  if (test.error.empty()) return status.ok() ? CaseOutcome() : Failed(status.ToString());
  if (status.code() == StatusCode::kInvalidArgument &&
      status.message().find(test.error) != std::string::npos) {
    return {};
  }
  return Failed(StrCat("expected INVALID_ARGUMENT with ", Quote(test.error), ", got ", status));
}

CaseOutcome JudgeDecline(const Case& test, const Variant& variant, const std::string& reason) {
  const Kernel& kernel = *variant.kernel;
  const bool must_run =
      kernel.priority == kPortablePriority || Contains(test.must_run, kernel.name);
  if (must_run && variant.config.empty()) return Failed("must run, but declined: " + reason);
  return Skipped(reason);
}

// Runs the cases of one suite. A case's inputs and reference are made when the first kernel
// accepts it, and serve all the others.
class SuiteRunner {
 public:
  SuiteRunner(const OpSuite& suite, const OpDef& op, const DeviceInfo& device,
              GuardedRunner& runner, int64_t sampled_rows)
      : suite_(suite),
        op_(op),
        device_(device),
        runner_(runner),
        sampled_rows_(sampled_rows),
        cases_(suite.cases()) {}

  const std::vector<Case>& cases() const { return cases_; }

  CaseOutcome Run(const Case& test, const Problem& problem, const Variant& variant) {
    CaseOutcome outcome = RunAlone(test, problem, variant);
    if (outcome.kind != Kind::kPassed || test.error.empty()) return outcome;
    // An error may leave nothing behind that harms the next call.
    for (const Case& next : cases_) {
      if (!next.error.empty() || next.tier != Tier::kSmall) continue;
      const Result<Problem> clean = MakeProblem(op_, next);
      if (!clean.ok() || clean->cost.bytes == 0) continue;
      const CaseOutcome after = RunAlone(next, *clean, variant);
      if (after.kind == Kind::kSkipped) continue;
      if (after.kind == Kind::kPassed) break;
      return Failed(StrCat("after the error, case ", next.name, " failed: ", after.message));
    }
    return outcome;
  }

 private:
  bool emulated() const { return device_.backend == emulator::kBackend; }

  CaseOutcome RunAlone(const Case& test, const Problem& problem, const Variant& variant) {
    PlanOptions options = {.config = variant.config};
    options.workspace_limit = test.workspace_limit.value_or(options.workspace_limit);
    const Result<Plan> plan = PlanKernel(*variant.kernel, problem, device_, options);
    if (plan.status().code() == StatusCode::kUnimplemented) {
      return JudgeDecline(test, variant, plan.status().message());
    }
    if (!plan.ok()) return JudgeStatus(test, plan.status());
    if (plan->workspace_bytes > options.workspace_limit) {
      return Failed(StrCat("wants ", plan->workspace_bytes, " bytes of workspace; the limit is ",
                           options.workspace_limit));
    }
    const Result<CaseOutcome> ran = Execute(test, problem, *variant.kernel, *plan);
    const bool may_not_fit = test.tier != Tier::kSmall || emulated();
    if (ran.status().code() == StatusCode::kResourceExhausted && may_not_fit) {
      return Skipped(ran.status().message());
    }
    CaseOutcome outcome = ran.ok() ? *ran : Failed(ran.status().ToString());
    outcome.config = plan->config;
    return outcome;
  }

  Status Prepare(const Case& test, const Problem& problem) {
    if (prepared_ == &test) return {};
    prepared_ = nullptr;
    const HostTensors inputs = MakeInputs(test);
    const HostCall call = BindInputs(problem, ViewsOf(inputs));
    KS_RETURN_IF_ERROR(runner_.Load(call));
    if (test.error.empty()) {
      const int64_t rows = test.tier == Tier::kSmall ? kAllRows : sampled_rows_;
      KS_ASSIGN_OR_RETURN(expected_, ComputeExpected(suite_, call, rows));
    }
    prepared_ = &test;
    return {};
  }

  std::set<std::string> VaryingResults(const Problem& problem, const Kernel& kernel) const {
    std::set<std::string> names;
    for (const ResultDef& result : ResultsOf(problem)) {
      if (suite_.may_vary && suite_.may_vary(kernel.name, result.name)) names.insert(result.name);
    }
    return names;
  }

  Result<CaseOutcome> Execute(const Case& test, const Problem& problem, const Kernel& kernel,
                              const Plan& plan) {
    KS_RETURN_IF_ERROR(Prepare(test, problem));
    // The emulator's threads always run in one order, so more runs would find nothing.
    const int repeats = emulated() ? std::min(test.repeats, 2) : test.repeats;
    KS_ASSIGN_OR_RETURN(RunReport report,
                        runner_.Run(plan, repeats, VaryingResults(problem, kernel)));
    CaseOutcome outcome = JudgeStatus(test, report.reported);
    const bool has_results = test.error.empty() && report.reported.ok();
    for (int i = 0; has_results && i < std::ssize(expected_); ++i) {
      const Expected& expected = expected_[i];
      const HostTensor rows({expected.result.spec.dtype, {std::ssize(expected.values)}});
      KS_RETURN_IF_ERROR(runner_.FetchRows(i, expected.rows, rows.data()));
      Verdict verdict = Judge(expected, rows.data());
      outcome.tolerance_used = std::max(outcome.tolerance_used, verdict.tolerance_used);
      if (!verdict.failure.empty()) report.faults.push_back(std::move(verdict.failure));
    }
    for (const std::string& fault : report.faults) {
      outcome.kind = Kind::kFailed;
      outcome.message += (outcome.message.empty() ? "" : "; ") + fault;
    }
    return outcome;
  }

  const OpSuite& suite_;
  const OpDef& op_;
  const DeviceInfo& device_;
  GuardedRunner& runner_;
  int64_t sampled_rows_;
  std::vector<Case> cases_;
  const Case* prepared_ = nullptr;  // The case whose inputs the runner holds.
  std::vector<Expected> expected_;
};

struct Session {
  const SelftestOptions& options;
  const SelftestObserver& observer;
  GuardedRunner& runner;
  SelftestResult result;
  bool device_lost = false;

  void Attempt(const OpDef& op, const Case& test, const std::string& kernel,
               const std::function<CaseOutcome()>& body) {
    if (device_lost) return;
    if (observer.on_start) observer.on_start(StrCat(kernel, " ", test.name));
    const Clock::time_point start = Clock::now();
    CaseOutcome outcome = body();
    outcome.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    outcome.op = op.name;
    outcome.test = test.name;
    outcome.kernel = kernel;
    device_lost = outcome.kind == Kind::kFailed && !runner.DeviceWorks();
    if (device_lost) outcome.message += "; the device is lost, so no more cases run";
    if (observer.on_outcome) observer.on_outcome(outcome);
    result.outcomes.push_back(std::move(outcome));
  }

  void RunSuite(const OpSuite& suite, const OpDef& op, const std::vector<Variant>& variants) {
    SuiteRunner suite_runner(suite, op, result.device, runner, options.sampled_rows);
    for (const Case& test : suite_runner.cases()) {
      if (!Selected(test, options, result.device.backend)) continue;
      const Result<Problem> problem = MakeProblem(op, test);
      if (!problem.ok()) {
        Attempt(op, test, "", [&] { return JudgeStatus(test, problem.status()); });
        continue;
      }
      if (variants.empty()) {
        Attempt(op, test, "", [&] { return Skipped("no kernel runs on " + result.device.id); });
      }
      for (const Variant& variant : variants) {
        Attempt(op, test, variant.name(),
                [&] { return suite_runner.Run(test, *problem, variant); });
      }
    }
  }
};

}  // namespace

int SelftestResult::Count(Kind kind) const {
  return static_cast<int>(std::ranges::count(outcomes, kind, &CaseOutcome::kind));
}

bool SelftestResult::ok() const { return Count(Kind::kFailed) == 0 && Count(Kind::kPassed) > 0; }

Result<Tier> ParseTier(std::string_view text) {
  if (text == "small") return Tier::kSmall;
  if (text == "medium") return Tier::kMedium;
  if (text == "large") return Tier::kLarge;
  return InvalidArgument("unknown tier ", Quote(text), "; expected small, medium or large");
}

Result<SelftestResult> RunSuites(Device& device, std::span<const OpSuite> suites,
                                 const SelftestOptions& options, const SelftestObserver& observer,
                                 const Registry& registry) {
  for (const std::string& op : options.ops) KS_RETURN_IF_ERROR(registry.FindOp(op).status());
  KS_ASSIGN_OR_RETURN(const auto runner, GuardedRunner::Create(device));
  Session session = {options, observer, *runner, {.device = device.info()}};
  std::vector<const Kernel*> offered;
  for (const OpSuite& suite : suites) {
    if (!options.ops.empty() && !Contains(options.ops, suite.op)) continue;
    KS_ASSIGN_OR_RETURN(const OpDef* op, registry.FindOp(suite.op));
    const std::vector<const Kernel*> kernels = registry.Kernels(suite.op, device.info());
    offered.insert(offered.end(), kernels.begin(), kernels.end());
    const std::vector<Variant> variants = SelectVariants(kernels, options);
    if (!variants.empty() || options.kernels.empty()) session.RunSuite(suite, *op, variants);
  }
  if (!session.result.outcomes.empty()) return std::move(session.result);
  return InvalidArgument("no case matches these filters and tiers; the kernels on ",
                         device.info().id, " are: ", JoinNames(offered, &Kernel::name));
}

}  // namespace kernelserve
