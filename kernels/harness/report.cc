// The selftest's output, as lines or as JSON.
#include <array>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "kernels/backends/open_device.h"
#include "kernels/harness/crash_report.h"
#include "kernels/harness/plugin_suites.h"
#include "kernels/harness/selftest.h"

namespace kernelserve {
namespace {

using Kind = CaseOutcome::Kind;

std::string Dump(const nlohmann::json& document) {
  return document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

void PrintJson(const SelftestResult& result, std::ostream& out) {
  constexpr std::array kKinds = {"passed", "failed", "skipped"};
  nlohmann::json document;
  document["device"] = result.device.id;
  document["device_name"] = result.device.name;
  for (const Kind kind : {Kind::kPassed, Kind::kFailed, Kind::kSkipped}) {
    document[kKinds.at(static_cast<size_t>(kind))] = result.Count(kind);
  }
  for (const CaseOutcome& outcome : result.outcomes) {
    document["cases"].push_back({{"op", outcome.op},
                                 {"case", outcome.test},
                                 {"kernel", outcome.kernel},
                                 {"config", outcome.config},
                                 {"result", kKinds.at(static_cast<size_t>(outcome.kind))},
                                 {"message", outcome.message},
                                 {"tolerance_used", outcome.tolerance_used},
                                 {"seconds", outcome.seconds}});
  }
  out << Dump(document);
}

}  // namespace

std::string ErrorJson(const Status& error) {
  return Dump({{"error", {{"code", StatusCodeName(error.code())}, {"message", error.message()}}}});
}

std::ostream& operator<<(std::ostream& out, const CaseOutcome& outcome) {
  constexpr std::array kKinds = {"pass ", "FAIL ", "skip "};
  out << kKinds.at(static_cast<size_t>(outcome.kind))
      << (outcome.kernel.empty() ? outcome.op : outcome.kernel) << ' ' << outcome.test;
  if (!outcome.config.empty()) out << " (" << outcome.config << ')';
  if (outcome.kind != Kind::kPassed) return out << ": " << outcome.message;
  return out << StrCat(": ", std::fixed, std::setprecision(0), 100 * outcome.tolerance_used,
                       "% of the tolerance, ", 1000 * outcome.seconds, " ms");
}

Result<SelftestResult> RunSelftest(const SelftestOptions& options, std::ostream& out) {
  std::string why_no_gpu;
  KS_ASSIGN_OR_RETURN(const auto device, OpenDevice(options.device, &why_no_gpu));
  KS_RETURN_IF_ERROR(LoadPluginsWithSuites(options.plugins));
  const CrashReport crash_report;
  SelftestObserver observer = {.on_start = CrashReport::Set};
  if (!options.json) {
    out << "selftest on " << device->info().id << " (" << device->info().name << ", "
        << device->info().arch << ")" << (why_no_gpu.empty() ? "" : "; no GPU: " + why_no_gpu)
        << '\n'
        << std::flush;
    observer.on_outcome = [&](const CaseOutcome& outcome) {
      if (options.verbose || outcome.kind != Kind::kPassed) out << outcome << '\n' << std::flush;
    };
  }
  KS_ASSIGN_OR_RETURN(SelftestResult result, RunSuites(*device, Suites(), options, observer));
  if (options.json) {
    PrintJson(result, out);
  } else {
    out << result.Count(Kind::kPassed) << " passed, " << result.Count(Kind::kFailed) << " failed, "
        << result.Count(Kind::kSkipped) << " skipped\n";
  }
  out.flush();
  return result;
}

}  // namespace kernelserve
