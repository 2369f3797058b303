// What running a plan and timing one have in common: memory, inputs and launches.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/engine/memory/packed_cache.h"
#include "server/engine/plan/plan.h"
#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

class PlannedJob : public Job {
 public:
  // `host` covers the request's payloads and its reply.
  PlannedJob(JobKind kind, const Context& context, Caller caller, RequestPlan plan,
             Reservation host);

  double estimated_seconds() const override { return plan_.estimated_seconds; }
  Status Acquire() override;
  std::string Describe() const override { return plan_.Describe(); }

 protected:
  const Context& context() const { return context_; }
  const RequestPlan& plan() const { return plan_; }
  Reservation& host() { return host_; }
  std::byte* scratch() const { return scratch_.data(); }

  // These only enqueue.
  Status PrepareInputs(StreamWorker& worker);
  // Packs the weights for `planned` unless they are packed already.
  Status PackWeights(size_t step, const PlannedKernel& planned, const LaunchArgs& args);

  LaunchArgs Arguments(StreamWorker& worker, size_t step, ErrorWord& error,
                       std::byte* reply = nullptr) const;

  // Shares what this job packed. Call after its event, and only on success.
  void CachePackedWeights();

 private:
  struct Packed {
    PackedKey key;
    std::shared_ptr<Buffer> buffer;
    bool cached = false;
    bool filled = false;
  };

  void FindPackedWeights();
  Status Allocate();

  const Context& context_;
  RequestPlan plan_;
  Reservation host_;
  Buffer scratch_;
  std::vector<Packed> packed_;
  std::vector<int> packed_of_step_;  // Indices of packed_, or kAbsent.
};

// Each of these checks and plans a request, and reserves what it holds while it waits.
Result<std::unique_ptr<Job>> MakeRunJob(const Context& context, Caller caller, RunRequest request,
                                        Callback<RunResult> done);
Result<std::unique_ptr<Job>> MakeBenchmarkJob(const Context& context, Caller caller,
                                              BenchmarkRequest request,
                                              Callback<BenchmarkResult> done);

// The host memory that a waiting request holds, its reply aside.
int64_t HostBytesOf(const RunRequest& request);

}  // namespace kernelserve::engine
