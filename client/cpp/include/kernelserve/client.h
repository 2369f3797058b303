// The C++ client of a kernelserve server, or of several replicas.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernelserve/client/info.h"        // IWYU pragma: export
#include "kernelserve/client/options.h"     // IWYU pragma: export
#include "kernelserve/client/program.h"     // IWYU pragma: export
#include "kernelserve/client/region.h"      // IWYU pragma: export
#include "kernelserve/client/run.h"         // IWYU pragma: export
#include "kernelserve/client/run_stream.h"  // IWYU pragma: export
#include "kernelserve/client/tensor.h"      // IWYU pragma: export
#include "kernelserve/status.h"

namespace kernelserve::client {

namespace internal {
class ReplicaSet;
}  // namespace internal

// Thread-safe. Calls block, and take tensors of any size. A failed call is sent again when a server
// asks for that or another replica can take it. One that changes a tensor in place is sent again
// only if it is known not to have run.
//
// When a server has lost the client's own session, as in a restart, the client opens a new one.
// The old session's resident tensors and regions are NOT_FOUND from then on.
class Client {
 public:
  // `address` is HOST:PORT, tls://HOST:PORT, unix:PATH, dns:///NAME:PORT for a replica at each of
  // the name's records, or a list of those with commas. UNAVAILABLE when no server answers.
  static Result<Client> Connect(const std::string& address, const ClientOptions& options = {});
  // CheckHealth without connecting a client, and so without a token or a session. Each server has
  // `connect_timeout` to answer.
  static Status Probe(const std::string& address, const ClientOptions& options = {});

  Client(Client&& other) noexcept = default;
  Client& operator=(Client&& other) noexcept;
  // Closes the client's own session, which releases its tensors.
  ~Client();

  // Empty for the default session. Among replicas, the one where new resident tensors go.
  std::string session() const;
  std::vector<ReplicaInfo> replicas() const;

  Result<RunResult> Run(const Step& step, const CallOptions& options = {}) const;
  // Runs the steps in order, as one request. Those after a failed one have no effect.
  Result<RunResult> Run(const std::vector<Step>& steps, const CallOptions& options = {}) const;
  // The timeout covers the stream's whole life, and ClientOptions::timeout does not apply.
  Result<RunStream> OpenRunStream(const CallOptions& options = {}) const;
  // Times one operator while nothing else runs on the device.
  Result<BenchmarkResult> Benchmark(const BenchmarkRequest& request,
                                    const CallOptions& options = {}) const;

  // Stores steps whose inputs may be ProgramInputs. Without `outputs`, the program gives the last
  // step's default ones. A Tensor becomes Weights, and so does a copy of a TensorView.
  Result<Program> CreateProgram(std::vector<Step> steps, std::vector<ProgramOutput> outputs = {},
                                const CallOptions& options = {}) const;
  // The same, for a program whose calls may run as one. It has a name of its own, since a braced
  // list of steps would fit both.
  Result<Program> DefineProgram(ProgramDefinition definition,
                                const CallOptions& options = {}) const;
  // A model of `serve --models` by its name, or a program of this session by its handle.
  Result<Program> GetModel(const std::string& name, const CallOptions& options = {}) const;
  Result<std::vector<ProgramInfo>> ListModels(const CallOptions& options = {}) const;
  Result<std::vector<ProgramInfo>> ListPrograms(const CallOptions& options = {}) const;
  Result<RunResult> Run(const ProgramCall& call, const CallOptions& options = {}) const;
  // Passes each round's result to `on_round`, on this thread, until that returns false. Returns
  // once no more of the loop can run, with the number of rounds that did: the server runs ahead, so
  // that may be more than `on_round` saw. The timeout is as OpenRunStream's.
  using OnRound = std::function<bool(RunResult)>;
  Result<uint64_t> RunLoop(const ProgramCall& call, const Loop& loop, const OnRound& on_round,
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
  // The tensors of `serve --preload`, sorted by name. Their handles are their names.
  Result<std::vector<TensorInfo>> ListPreloaded(const CallOptions& options = {}) const;

  // New memory, filled with zeros, that the server maps and pins. Needs a unix:PATH address.
  Result<Region> AllocateRegion(uint64_t bytes, const CallOptions& options = {}) const;
  // Part of a POSIX shared-memory object, such as "/frames".
  Result<Region> RegisterPosixRegion(const std::string& key, uint64_t offset, uint64_t bytes,
                                     const CallOptions& options = {}) const;
  // Part of a CUDA allocation on the server's card. `handle` is a cudaIpcMemHandle_t's bytes.
  Result<Region> RegisterIpcRegion(std::span<const std::byte> handle, uint64_t offset,
                                   uint64_t bytes, const CallOptions& options = {}) const;
  Result<std::vector<RegionInfo>> ListRegions(const CallOptions& options = {}) const;
  // An upload and a download whose bytes pass through no socket.
  Result<ResidentTensor> Put(const RegionTensor& tensor, const CallOptions& options = {}) const;
  Status GetInto(const ResidentTensor& tensor, const RegionRange& destination,
                 const CallOptions& options = {}) const;

  Result<std::vector<OpSchema>> ListOps(const CallOptions& options = {}) const;
  Result<OpSchema> GetOp(const std::string& op, const CallOptions& options = {}) const;
  Result<ServerInfo> GetServerInfo(const CallOptions& options = {}) const;
  // Success when a server is ready for requests, by gRPC's standard health check.
  Status CheckHealth(const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<internal::ReplicaSet> replicas);

  std::shared_ptr<internal::ReplicaSet> replicas_;
};

}  // namespace kernelserve::client
