// Runs operators on one device, and keeps tensors there. Knows nothing of gRPC.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>

#include "kernels/core/device.h"
#include "kernels/core/registry.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/memory_manager.h"
#include "server/engine/plan/plan_cache.h"
#include "server/engine/plan/request.h"
#include "server/engine/store/snapshot.h"
#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

class Job;
class Loop;
class Scheduler;
class StepCache;
class AutotuneCache;
struct Context;

struct EngineOptions {
  Limits limits = {};
  int streams = 3;
  int transfer_streams = 2;
  // The clock by which sessions and uploads expire. Deadlines use the real one.
  TensorStore::NowFn now = Clock::now;
  // Called once, on one of the engine's threads, if the device fails or a job hangs. After a hang
  // Stop and the destructor never return, so the process must end without them.
  std::function<void(const Status&)> on_fault = nullptr;
};

struct Usage {
  MemoryUsage memory;
  StoreUsage store;
  PlanUsage plans;
  int queued_requests = 0;
  int running_requests = 0;
  double queued_seconds = 0;   // The estimated device time of what waits.
  int64_t failed_batches = 0;  // Ever. Their calls then ran one by one.
};

// Safe to call from any thread, and only RunInline and Stop wait for the device. A call that takes
// a callback either returns an error, or admits the request and calls back exactly once.
class Engine {
 public:
  static Result<std::unique_ptr<Engine>> Create(std::shared_ptr<Device> device,
                                                const Registry& registry, EngineOptions options);
  ~Engine();

  // Runs the request's steps, or the stored program that its `call` names.
  Status Run(Caller caller, RunRequest request, Callback<RunResult> done);
  Status Benchmark(Caller caller, BenchmarkRequest request, Callback<BenchmarkResult> done);

  // Checks the program's operators, names and handles, uploads its constants, and adds it to the
  // caller's session. The store lists and releases programs.
  Status CreateProgram(Caller caller, ProgramRequest request, Callback<ProgramInfo> done);
  // The dtypes and shapes that a program's outputs have for these inputs, in the order of
  // ProgramInfo::outputs. It checks every step as a call would, but picks no kernel.
  Result<std::vector<TensorSpec>> InferOutputs(Session& session, std::string_view program,
                                               const NamedSpecs& inputs);

  // Checks and plans a loop, of which nothing runs yet. plan/loop.h describes it.
  Result<std::shared_ptr<Loop>> PlanLoop(Caller caller, RunRequest request, LoopOptions options);
  // Admits the loop's next slice, which calls back with the number of rounds so far. Call it again
  // after that while Loop::may_advance.
  Status Advance(const std::shared_ptr<Loop>& loop, RoundCallback on_round,
                 Callback<uint64_t> done);

  // With `zeros` it is filled and sealed; otherwise it waits to be written.
  Status CreateTensor(Caller caller, const TensorSpec& spec, bool zeros, Callback<TensorInfo> done);
  // Calls back with the number of bytes once they are on the device.
  Status Write(Caller caller, std::string_view handle, uint64_t offset, HostBytes bytes,
               Callback<int64_t> done);
  // Calls back once the changes admitted earlier are made.
  Status TakeSnapshot(Caller caller, const ReadRequest& request, Callback<Snapshot> done);
  Status Read(Caller caller, Snapshot snapshot, ByteRange range, Callback<PinnedBytes> done);

  Status RegisterRegion(Caller caller, RegionRequest request, Callback<RegionInfo> done);
  // Calls back with their number once earlier requests are done with them, and they are closed.
  Status UnregisterRegions(Caller caller, std::span<const std::string> names,
                           Callback<int64_t> done);

  // If a stream worker is free and the next run is brief, does it on this thread, callback
  // included: waking another takes longer than a small kernel. It can wait as long as the device
  // does.
  void RunInline();
  // Does what a device fault does, for a cause that the engine cannot see.
  void Fail(const Status& cause);

  // Sets a Caller's flag. Its queued requests fail and never run. A running one finishes on the
  // device, and its outputs are dropped.
  void Cancel(std::atomic<bool>& cancelled);

  // Fails queued requests with UNAVAILABLE, on this thread, and refuses new ones.
  void StopAdmitting();
  // Does the same, and waits for the running ones.
  void Stop();

  // UNAVAILABLE after a device fault or Stop.
  Status health() const;
  Usage usage() const;
  // True when half of the host budget is in use: callers that can wait, should.
  bool congested() const { return memory_.host().used() > memory_.host().limit() / 2; }

  // For planning outside any job, as for a Launcher.
  const Context& context() const { return *context_; }
  TensorStore& store() { return store_; }
  const Registry& registry() const { return registry_; }
  const DeviceInfo& device() const { return device_->info(); }
  const Limits& limits() const { return options_.limits; }
  int streams() const { return options_.streams; }

 private:
  Engine(std::shared_ptr<Device> device, const Registry& registry, EngineOptions options);

  Status Start();
  template <typename T, typename MakeJob>
  Status Admit(Callback<T> done, const MakeJob& make_job);
  Status WithRetryHint(const Status& refusal) const;
  void Housekeep();

  const std::shared_ptr<Device> device_;
  const Registry& registry_;
  const EngineOptions options_;
  MemoryManager memory_;
  RegionMapper regions_;
  PlanCache plans_;  // Before the store, whose programs drop their plans as they die.
  TensorStore store_;
  const std::unique_ptr<AutotuneCache> autotuned_;
  const std::unique_ptr<StepCache> steps_;
  std::unique_ptr<const Context> context_;
  std::unique_ptr<Scheduler> scheduler_;
  std::jthread housekeeper_;
  std::jthread region_closer_;  // Apart from the housekeeper, since it may wait for the device.
};

}  // namespace kernelserve::engine
