// What running a plan and timing one have in common: memory, inputs and launches.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/engine/plan/addresses.h"
#include "server/engine/plan/call.h"
#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

class PlannedJob : public Job {
 public:
  // `host` covers the request's payloads and its reply.
  PlannedJob(JobKind kind, const Context& context, Caller caller, PlannedCall call,
             Reservation host);
  PlannedJob(const PlannedJob&) = delete;
  PlannedJob& operator=(const PlannedJob&) = delete;
  ~PlannedJob() override;

  double estimated_seconds() const override { return plan().estimated_seconds; }
  Status Acquire() override;
  std::string Describe() const override { return plan().Describe(); }

  // The part of Acquire that checks the call's regions and allocates its new tensors, and its
  // undoing.
  Status AcquireBindings() const;
  void DropNewTensors() const;

  const Context& context() const { return context_; }
  const PlannedCall& call() const { return call_; }
  const ProgramPlan& plan() const { return *call_.plan; }
  std::byte* scratch() const { return memory_.scratch.data(); }
  // `reply` is the pinned memory of the round.
  Addresses addresses(std::byte* reply) const { return {plan(), call_.bindings, scratch(), reply}; }
  std::byte* AddressOf(int value) const { return addresses(nullptr).Of(value); }
  ErrorWord* ErrorWordsFor(std::byte* reply) const { return addresses(reply).ErrorWords(); }

  // Enqueues the copies of the inputs, and clears the error words that are on the device. Returns
  // whether there was anything to do.
  Result<bool> Upload(StreamWorker& worker);
  LaunchArgs Arguments(StreamWorker& worker, size_t step, std::byte* reply) const;
  // Enqueues the packing of the weights for `planned`, unless they are packed already.
  Status PackWeights(size_t step, const PlannedKernel& planned, const LaunchArgs& args);
  // Enqueues the step's launches, after that.
  Status Launch(size_t step, const PlannedKernel& planned, const LaunchArgs& args);

  // Enqueues or gathers copies of the outputs, beyond those that the plan's deliveries call for.
  virtual Status DownloadMore(StreamWorker& /*worker*/) { return {}; }
  // Adds the delivered outputs, and a program's totals. `reply` holds the inline ones.
  void AddOutputs(const std::shared_ptr<Buffer>& reply, RunResult& result) const;

  // Null if the steps are to be launched one by one.
  Graph* graph() const { return memory_.graph.get(); }

 protected:
  Reservation& host() { return host_; }
  virtual Status UploadInput(StreamWorker& worker, size_t index, std::byte* to);
  // The next job of this call could have a graph, which this one has not.
  bool is_warm_up() const { return is_warm_up_; }
  // For the start of Execute. Captures the steps if that is due. They run without a graph if it
  // fails.
  void CaptureIfDue(StreamWorker& worker);
  // Shares what this job packed. Call after its event, and only on success.
  void CachePackedWeights();

 private:
  struct Packed {
    PackedKey key;
    bool cached = false;
    bool filled = false;
  };

  Status AcquireMemory();
  uint64_t PackedVersions() const;
  void FindPackedWeights();
  void ConsiderCapture();
  Status AllocateScratch();
  Output MakeOutput(size_t index, const std::shared_ptr<Buffer>& reply) const;

  const Context& context_;
  const PlannedCall call_;
  Reservation host_;
  CapturedGraph memory_;        // Scratch and packed weights, with or without a graph.
  std::vector<Packed> packed_;  // Beside memory_.packed. Empty with a graph from the cache.
  bool captures_ = false;
  bool is_warm_up_ = false;
};

// Each of these checks and plans a request, and reserves what it holds while it waits.
Result<std::unique_ptr<Job>> MakeRunJob(const Context& context, Caller caller, RunRequest request,
                                        Callback<RunResult> done);
Result<std::unique_ptr<Job>> MakeBenchmarkJob(const Context& context, Caller caller,
                                              BenchmarkRequest request,
                                              Callback<BenchmarkResult> done);

// Other work would disturb the timings of autotuning.
inline JobKind KindFor(const ProgramPlan& plan) {
  return plan.autotunes ? JobKind::kExclusive : JobKind::kCompute;
}

}  // namespace kernelserve::engine
