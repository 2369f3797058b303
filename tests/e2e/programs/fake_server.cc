// The `kernelserve` command on the fake device, with the fake operators, which fault and hang on
// request. It claims to have two GPUs.
#include "cli/program.h"
#include "tests/engine/support/fake_ops.h"

namespace kernelserve::testing {
namespace {

Result<Hardware> OpenFake(const std::string& name) {
  if (name != "auto" && name != "cpu" && name != "cuda:0" && name != "cuda:1") {
    return NotFound("there is no ", name);
  }
  const auto device = std::make_shared<FakeDevice>();
  static auto* const ops = new FakeOps(*device);
  return Hardware{device, &ops->registry()};
}

}  // namespace
}  // namespace kernelserve::testing

int main(int argc, char** argv) {
  return kernelserve::cli::Main(argc, argv, {.open_hardware = kernelserve::testing::OpenFake});
}
