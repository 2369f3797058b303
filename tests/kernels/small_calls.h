// For tests that spell out a call's values.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/registry.h"
#include "kernels/harness/accuracy.h"
#include "kernels/harness/run_call.h"

namespace kernelserve {

inline Result<Problem> Make(std::string_view op, const NamedSpecs& inputs,
                            const Attrs& attrs = {}) {
  return MakeProblem(**Registry::Global().FindOp(op), inputs, attrs);
}

// The message for a call that must be invalid.
inline std::string Refusal(std::string_view op, const NamedSpecs& inputs, const Attrs& attrs = {}) {
  const Status status = Make(op, inputs, attrs).status();
  EXPECT_EQ(status.code(), StatusCode::kInvalidArgument);
  return status.message();
}

inline CaseInput Given(const char* name, const Shape& shape, std::vector<double> values,
                       DType dtype = DType::kF32) {
  return {name, {dtype, shape}, Values(std::move(values))};
}

// One result of the CPU kernel, which must also agree with the reference.
inline std::vector<float> OnCpu(const std::string& op, const Case& test,
                                const char* result = "out") {
  const HostTensors inputs = MakeInputs(test);
  const HostCall call = *MakeCall(op, ViewsOf(inputs), test.attrs, test.outputs);
  const Result<CallResults> ran = RunCall(*MakeCpuDevice(), call);
  EXPECT_EQ(ran->kernel, op + ".cpu");
  EXPECT_EQ(CheckResults(call, ViewsOf(ran->results)).message(), "");
  const HostTensor& out = ran->results.at(result);
  std::vector<float> values(out.spec().elements());
  ToFloats(out.data(), out.spec().dtype, 0, std::ssize(values), values.data());
  return values;
}

}  // namespace kernelserve
