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

}  // namespace kernelserve
