// One Run or Benchmark, from the caller's steps to the caller's result.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "client/cpp/src/resident.h"
#include "kernelserve/client/run.h"
#include "kernelserve/v1/run.pb.h"

namespace kernelserve::client::internal {

// Puts a request's host tensors inside it while they fit, and uploads the rest. Holds every
// resident tensor and region that the request names, so that none is released before the server
// sees it. The scope must outlive it.
class InputPacker {
 public:
  InputPacker(Connection& connection, const Scope& scope)
      : connection_(&connection), scope_(&scope) {}

  Result<v1::Input> Pack(const HostTensor& tensor);
  v1::Input Pack(const ResidentTensor& tensor);
  Result<v1::Input> Pack(const Weights& weights);
  v1::Input Pack(const RegionTensor& tensor);
  bool NeedsUpload(const HostTensor& tensor) const;

  std::span<const wire::BorrowedBytes> payloads() const { return payloads_; }
  const Transfer& transfer() const { return transfer_; }
  // Once the request is answered.
  void Clear();
  // Once it has failed: makes the next request upload the weights that the server has lost.
  void NoteFailure(const Status& status) const;

 private:
  Connection* connection_;
  const Scope* scope_;
  std::vector<std::pair<TensorView, v1::Input>> packed_;  // A tensor named twice is sent once.
  std::vector<wire::BorrowedBytes> payloads_;
  int64_t inline_bytes_ = 0;
  std::vector<ResidentTensor> held_;
  std::vector<Weights> weights_;
  std::vector<Region> regions_;
  Transfer transfer_;
};

class PendingRun {
 public:
  // Uploads the large inputs. They are released by Finish, or else on destruction.
  static Result<PendingRun> Prepare(Connection& connection, std::span<const Step> steps,
                                    const CallOptions& options, const Scope& scope);

  const v1::RunRequest& request() const { return request_; }
  std::span<const wire::BorrowedBytes> payloads() const { return inputs_.payloads(); }

  void NoteFailure(const Status& status) const { inputs_.NoteFailure(status); }

  // Downloads and releases the large outputs.
  Result<RunResult> Finish(const v1::RunResponse& reply, std::span<const wire::Payload> payloads);

 private:
  PendingRun(Connection& connection, const Scope& scope)
      : connection_(&connection), scope_(&scope), inputs_(connection, scope) {}

  Status AddStep(const Step& step, bool last);
  Result<v1::Input> PackInput(const Step& step, const std::string& name, const Input& input);
  StepResult UnpackStep(const v1::StepResult& step, std::span<const wire::Payload> payloads,
                        Status& error) const;
  Result<RegionTensor> UnpackShared(const v1::RegionTensor& tensor) const;
  Status DownloadOutputs(StepResult& step, Transfer& transfer);

  Connection* connection_;
  const Scope* scope_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  InputPacker inputs_;
  v1::RunRequest request_;
  std::vector<bool> keep_;  // By step.
  std::vector<Region> destinations_;
};

Result<BenchmarkResult> RunBenchmark(Connection& connection, const BenchmarkRequest& benchmark,
                                     const Scope& scope);

}  // namespace kernelserve::client::internal
