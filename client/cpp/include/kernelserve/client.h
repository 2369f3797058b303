// The C++ client of a kernelserve server.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernelserve/client/info.h"        // IWYU pragma: export
#include "kernelserve/client/options.h"     // IWYU pragma: export
#include "kernelserve/client/run.h"         // IWYU pragma: export
#include "kernelserve/client/run_stream.h"  // IWYU pragma: export
#include "kernelserve/client/tensor.h"      // IWYU pragma: export
#include "kernelserve/status.h"

namespace kernelserve::client {

namespace internal {
class Connection;
}  // namespace internal

// Thread-safe. Calls block, take tensors of any size, and are never retried.
//
// When the server has lost the client's own session, as in a restart, one call fails as
// NOT_FOUND and the client opens a new session for the calls after it.
class Client {
 public:
  // `address` is HOST:PORT. UNAVAILABLE when no server answers there.
  static Result<Client> Connect(const std::string& address, const ClientOptions& options = {});

  Client(Client&& other) noexcept = default;
  Client& operator=(Client&& other) noexcept;
  // Closes the client's own session, which releases its tensors.
  ~Client();

  // Empty for the default session.
  std::string session() const;

  Result<RunResult> Run(const Step& step, const CallOptions& options = {}) const;
  // Runs the steps in order, as one request. Those after a failed one have no effect.
  Result<RunResult> Run(const std::vector<Step>& steps, const CallOptions& options = {}) const;
  // The timeout covers the stream's whole life, and ClientOptions::timeout does not apply.
  Result<RunStream> OpenRunStream(const CallOptions& options = {}) const;
  // Times one operator while nothing else runs on the device.
  Result<BenchmarkResult> Benchmark(const BenchmarkRequest& request,
                                    const CallOptions& options = {}) const;

  Result<ResidentTensor> Put(const Tensor& tensor, const CallOptions& options = {}) const;
  Result<ResidentTensor> Put(const TensorView& tensor, const CallOptions& options = {}) const;
  Result<ResidentTensor> Zeros(const TensorSpec& spec, const CallOptions& options = {}) const;
  Result<Tensor> Get(const ResidentTensor& tensor, const CallOptions& options = {}) const;
  // `destination` must have exactly the tensor's size.
  Status GetInto(const ResidentTensor& tensor, std::span<std::byte> destination,
                 const CallOptions& options = {}) const;
  // A tensor of this session, by its handle. The result does not release it on destruction.
  Result<ResidentTensor> Attach(const std::string& handle, const CallOptions& options = {}) const;
  Result<std::vector<TensorInfo>> ListTensors(const CallOptions& options = {}) const;

  Result<std::vector<OpSchema>> ListOps(const CallOptions& options = {}) const;
  Result<OpSchema> GetOp(const std::string& op, const CallOptions& options = {}) const;
  Result<ServerInfo> GetServerInfo(const CallOptions& options = {}) const;
  // Success when the server is ready for requests, by gRPC's standard health check.
  Status CheckHealth(const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<internal::Connection> connection);

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace kernelserve::client
