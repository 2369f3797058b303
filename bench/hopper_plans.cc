// kernelserve-hopper-plans: says which kernel an H100 would run, and needs no card. Each line of
// its input is a problem, written as for `kernelserve bench`. Each line of its output is a kernel
// and, for a portable one, a tab and why the operator's other kernels do not run.
#include <iostream>
#include <set>
#include <sstream>

#include "bench/h100.h"
#include "cli/arguments.h"
#include "kernels/backends/open_device.h"
#include "kernels/core/registry.h"

namespace kernelserve::bench {
namespace {

Result<Problem> ParseProblem(const std::string& line) {
  std::istringstream words(line);
  std::string word;
  words >> word;
  KS_ASSIGN_OR_RETURN(const OpDef* op, Registry::Global().FindOp(word));
  NamedSpecs inputs;
  std::vector<std::string> settings;
  while (words >> word) {
    if (word == "--attr") {
      words >> settings.emplace_back();
      continue;
    }
    const size_t equals = word.find('=');
    KS_ASSIGN_OR_RETURN(const auto tensor, cli::ParseRandomTensor(word.substr(equals + 1)));
    inputs[word.substr(0, equals)] = tensor.spec;
  }
  KS_ASSIGN_OR_RETURN(const Attrs attrs, cli::ParseAttrs(settings));
  return MakeProblem(*op, inputs, attrs);
}

Result<std::string> Describe(const std::string& line) {
  const DeviceInfo h100 = H100();
  KS_ASSIGN_OR_RETURN(const Problem problem, ParseProblem(line));
  KS_ASSIGN_OR_RETURN(const PlannedKernel chosen, Registry::Global().Select(problem, h100));
  std::string text = chosen.kernel->name;
  if (!chosen.plan.config.empty()) text += ":" + chosen.plan.config;
  if (!chosen.kernel->name.ends_with(".portable")) return text;
  std::set<std::string> reasons;
  for (const Kernel* other : Registry::Global().Kernels(problem.op->name, h100)) {
    if (other == chosen.kernel) continue;
    const Status declined = PlanKernel(*other, problem, h100).status();
    if (reasons.insert(declined.message()).second) {
      text += StrCat(reasons.size() == 1 ? "\t" : "; ", other->name, ": ",
                     declined.ok() ? "it ranks lower here" : declined.message());
    }
  }
  return text;
}

// It asks the driver once it has passed its own checks. Without a card, assume that it would agree.
void StandInForCublasLt() {
  Registry& registry = Registry::Global();
  const std::vector<const Kernel*> kernels = registry.Kernels("gemm", H100());
  const auto found = std::ranges::find(kernels, "gemm.cublaslt", &Kernel::name);
  if (found == kernels.end()) return;
  Kernel assumed = **found;
  registry.LeaveOut(assumed.name);
  assumed.name += "_assumed";
  assumed.plan = [plan = assumed.plan](const auto&... arguments) -> Result<Plan> {
    Result<Plan> planned = plan(arguments...);
    if (planned.ok() || planned.status().code() == StatusCode::kUnimplemented) return planned;
    return Plan{.launch = nullptr};
  };
  RegisterKernel(std::move(assumed));
}

int Main() {
  std::ignore = OpenDevice("cuda");  // Registers the kernels, even where it finds no card.
  if (Registry::Global().Kernels("gemm", H100()).empty()) {
    std::cerr << "kernelserve-hopper-plans: this build has no CUDA back end\n";
    return 1;
  }
  StandInForCublasLt();
  for (std::string line; std::getline(std::cin, line);) {
    const Result<std::string> text = Describe(line);
    std::cout << (text.ok() ? *text : "FAILED\t" + text.status().message()) << '\n';
  }
  return 0;
}

}  // namespace
}  // namespace kernelserve::bench

int main() { return kernelserve::bench::Main(); }  // NOLINT(bugprone-exception-escape)
