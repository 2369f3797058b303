#include "kernels/backends/startup_check.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

namespace kernelserve {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const DeviceInfo kAmpere = {.backend = Backend::kCuda, .id = "cuda:1", .arch = "sm_86"};

Registry TwoKernels() {
  Registry registry;
  EXPECT_TRUE(registry.AddOp({.name = "op"}).ok());
  for (const auto& [name, priority] : {std::pair("op.portable", 0), std::pair("op.sm80", 5)}) {
    const Kernel kernel = {.op = "op",
                           .name = name,
                           .backend = Backend::kCuda,
                           .priority = priority,
                           .plan = [](auto&&...) { return Plan(); }};
    EXPECT_TRUE(registry.AddKernel(kernel).ok());
  }
  return registry;
}

// Checks a kernel with a shell script in the selftest's place.
Status CheckWith(const std::string& script, StartupCheck check = {}) {
  check.selftest = StrCat(testing::TempDir(), "selftest-", getpid());
  std::ofstream(check.selftest) << "#!/bin/sh\n" << script << '\n';
  std::filesystem::permissions(check.selftest, std::filesystem::perms::owner_all);
  Status status = CheckKernel("op.sm80", kAmpere, check);
  std::filesystem::remove(check.selftest);
  return status;
}

TEST(StartupCheck, CoversTunedKernelsOffHopper) {
  const Registry registry = TwoKernels();
  EXPECT_THAT(UntriedKernels(registry, kAmpere), ElementsAre("op.sm80"));
  EXPECT_THAT(UntriedKernels(registry, {.backend = Backend::kCuda, .arch = "sm_90"}), IsEmpty());
}

TEST(StartupCheck, AKernelThatIsLeftOutIsNotChosen) {
  Registry registry = TwoKernels();
  const Problem problem = {.op = *registry.FindOp("op")};
  EXPECT_EQ(registry.Select(problem, kAmpere)->kernel->name, "op.sm80");
  registry.LeaveOut("op.sm80");
  EXPECT_EQ(registry.Select(problem, kAmpere)->kernel->name, "op.portable");
  EXPECT_THAT(registry.Select(problem, kAmpere, "sm80").status().message(), HasSubstr("no kernel"));
}

TEST(StartupCheck, RunsTheRealSelftest) {
  const DeviceInfo cpu = {.id = "cpu"};
  EXPECT_EQ(CheckKernel("copy.cpu", cpu).ToString(), "OK");
  EXPECT_THAT(CheckKernel("copy.absent", cpu).message(), HasSubstr("no case matches"));
}

TEST(StartupCheck, SaysWhatWentWrong) {
  EXPECT_THAT(CheckWith("echo $*; exit 1").message(), HasSubstr("cuda:1 --kernel op.sm80"));
  EXPECT_EQ(CheckWith("echo 'FAIL a'; echo 'FAIL b'; echo 2 failed; exit 1").message(), "FAIL a");
  EXPECT_EQ(CheckWith("echo in case c >&2; kill -SEGV $$").message(), "in case c");
  EXPECT_THAT(CheckKernel("op.sm80", kAmpere, {.selftest = "/absent"}).message(),
              HasSubstr("cannot run /absent"));
}

TEST(StartupCheck, EndsAHungCheck) {
  EXPECT_EQ(CheckWith("exec sleep 600", {.timeout = std::chrono::milliseconds(50)}).code(),
            StatusCode::kDeadlineExceeded);
  EXPECT_EQ(CheckWith("exec sleep 600", {.cancelled = [] { return true; }}).code(),
            StatusCode::kCancelled);
}

}  // namespace
}  // namespace kernelserve
