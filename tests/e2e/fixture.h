// What the end-to-end tests share: one server, inputs, and checks against the references.
#pragma once

#include <string>

#include "kernels/harness/accuracy.h"
#include "tests/client/servers.h"

namespace kernelserve::test {

using client::FromStep;

// KERNELSERVE_TEST_DEVICE, or else "auto".
std::string TestDevice();

// Normal values; every call gives other ones.
Tensor Normal(DType dtype, const Shape& shape, float scale = 1);
// Bytes that differ everywhere, so that a misplaced chunk shows.
Tensor Noise(int64_t bytes);

Step TriMul(DType dtype, int64_t n, int64_t d, int64_t h);

// The outputs agree with the operator's reference. The step's inputs must all be Tensors.
testing::AssertionResult MatchesReference(const Step& step, const client::ByName<Tensor>& outputs,
                                          int64_t sampled_rows = kAllRows);

// On the CPU, the operator's CPU kernel; on a GPU, any other of the operator's.
testing::AssertionResult IsKernelOf(const std::string& op, const std::string& device,
                                    const std::string& kernel);

// A small request gives the right answer.
testing::AssertionResult Works(const Client& client);

// A client of the server that all tests of this kind share. After each test the server must still
// work, and hold nothing.
class EndToEnd : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Server& server();
  const Client& client() const { return *client_; }
  const std::string& device() const { return device_; }
  bool on_gpu() const { return device_ != "cpu"; }

  // Runs the step, and checks its kernel, its timings and its outputs.
  RunResult RunChecked(const Step& step, int64_t sampled_rows = kAllRows) const;

 private:
  std::unique_ptr<Client> client_;
  std::string device_;
};

}  // namespace kernelserve::test
