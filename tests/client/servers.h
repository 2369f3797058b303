// Server processes for the client's tests.
#pragma once

#include "bench/transport/child.h"
#include "kernelserve/client.h"
#include "tests/client/support.h"

namespace kernelserve::test {

using bench::Eventually;
using client::Client;
using client::ResidentTensor;
using client::RunResult;
using client::Seconds;
using client::Step;

inline std::unique_ptr<bench::Server> StartServer(bench::Arguments flags = {}) {
  return Must(bench::Server::Start("cpu", std::move(flags)));
}

inline Step Add(const client::Input& a, const client::Input& b) {
  return {.op = "add", .inputs = {{"a", a}, {"b", b}}};
}

// The CPU's kernel gave these values.
inline testing::AssertionResult Gives(const Result<RunResult>& result,
                                      const std::vector<float>& values) {
  if (!result.ok()) return IsOk(result);
  if (result->kernel() != "add.cpu") return testing::AssertionFailure() << result->kernel();
  return SameTensor(result->output(), Floats({std::ssize(values)}, values));
}

}  // namespace kernelserve::test
