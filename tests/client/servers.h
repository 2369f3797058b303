// Server processes for the client's tests and the end-to-end tests.
#pragma once

#include "kernelserve/client.h"
#include "tests/client/support.h"

namespace kernelserve::test {

using bench::Eventually;
using bench::Server;
using client::Client;
using client::ResidentTensor;
using client::RunResult;
using client::Seconds;
using client::Step;

inline std::unique_ptr<Server> StartServer(bench::Arguments flags = {},
                                           const std::string& device = "cpu") {
  return Must(Server::Start(device, std::move(flags)));
}

inline Client Connect(const Server& server, const client::ClientOptions& options = {}) {
  return Must(Client::Connect(server.address(), options));
}

inline client::Usage UsageOf(const Server& server) {
  return Must(Connect(server, {.session = client::kDefaultSession}).GetServerInfo()).usage;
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
