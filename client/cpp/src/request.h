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
// resident tensor that the request names, so that none is released before the server sees it.
class InputPacker {
 public:
  InputPacker(Connection& connection, Deadline deadline)
      : connection_(&connection), deadline_(deadline) {}

  Result<v1::Input> Pack(const HostTensor& tensor);
  v1::Input Pack(const ResidentTensor& tensor);
  bool NeedsUpload(const HostTensor& tensor) const;

  std::span<const wire::BorrowedBytes> payloads() const { return payloads_; }
  const Transfer& transfer() const { return transfer_; }
  // Once the request is answered.
  void Clear();

 private:
  Connection* connection_;
  Deadline deadline_;
  std::vector<std::pair<TensorView, v1::Input>> packed_;  // A tensor named twice is sent once.
  std::vector<wire::BorrowedBytes> payloads_;
  int64_t inline_bytes_ = 0;
  std::vector<ResidentTensor> held_;
  Transfer transfer_;
};

class PendingRun {
 public:
  // Uploads the large inputs. They are released by Finish, or else on destruction.
  static Result<PendingRun> Prepare(Connection& connection, std::span<const Step> steps,
                                    Deadline deadline);

  const v1::RunRequest& request() const { return request_; }
  std::span<const wire::BorrowedBytes> payloads() const { return inputs_.payloads(); }

  // Downloads and releases the large outputs.
  Result<RunResult> Finish(const v1::RunResponse& reply, std::span<const wire::Payload> payloads);

 private:
  PendingRun(Connection& connection, Deadline deadline)
      : connection_(&connection), deadline_(deadline), inputs_(connection, deadline) {}

  Status AddStep(const Step& step, bool last);
  Result<v1::Input> PackInput(const Step& step, const std::string& name, const Input& input);
  Status DownloadOutputs(StepResult& step, Transfer& transfer);

  Connection* connection_;
  Deadline deadline_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  InputPacker inputs_;
  v1::RunRequest request_;
  std::vector<bool> keep_;  // By step.
};

Result<BenchmarkResult> RunBenchmark(Connection& connection, const BenchmarkRequest& benchmark,
                                     Deadline deadline);

}  // namespace kernelserve::client::internal
