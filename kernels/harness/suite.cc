#include "kernels/harness/suite.h"

namespace kernelserve {
namespace {

std::vector<OpSuite>& MutableSuites() {
  static auto* const suites = new std::vector<OpSuite>;
  return *suites;
}

}  // namespace

bool RegisterSuite(OpSuite suite) noexcept {
  MutableSuites().push_back(std::move(suite));
  return true;
}

const std::vector<OpSuite>& Suites() { return MutableSuites(); }

Result<const OpSuite*> FindSuite(std::string_view op) {
  for (const OpSuite& suite : Suites()) {
    if (suite.op == op) return &suite;
  }
  return NotFound("operator ", Quote(op), " has no selftest cases");
}

}  // namespace kernelserve
