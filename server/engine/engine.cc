#include "server/engine/engine.h"

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <algorithm>

#include "server/engine/common/catch_exceptions.h"
#include "server/engine/common/periodic.h"
#include "server/engine/plan/autotune.h"
#include "server/engine/plan/loop.h"
#include "server/engine/plan/planned_job.h"
#include "server/engine/schedule/scheduler.h"
#include "server/engine/store/region_jobs.h"
#include "server/engine/store/transfer_jobs.h"

namespace kernelserve::engine {
namespace {

constexpr absl::Duration kHousekeepingInterval = absl::Milliseconds(200);

// The default budget leaves memory for a GPU's libraries, or on the CPU for clients and the
// network.
Status ResolveLimits(Device& device, Limits& limits) {
  const DeviceInfo& info = device.info();
  if (limits.device_bytes == 0) {
    KS_ASSIGN_OR_RETURN(const int64_t free_bytes, device.FreeBytes());
    limits.device_bytes = free_bytes / 10 * (info.backend == Backend::kCpu ? 6 : 9);
  }
  if (limits.device_bytes > info.memory_bytes) {
    return InvalidArgument("a budget of ", limits.device_bytes, " bytes is more than the ",
                           info.memory_bytes, " that ", info.id, " has");
  }
  if (limits.session_bytes == 0) limits.session_bytes = limits.device_bytes;
  return {};
}

Result<Scheduler::Workers> CreateWorkers(Device& device, int count) {
  Scheduler::Workers workers(count);
  for (std::unique_ptr<StreamWorker>& worker : workers) {
    KS_ASSIGN_OR_RETURN(worker, StreamWorker::Create(device));
  }
  return workers;
}

// A callback that a job and the watchdog may both try to call. The first of them does.
template <typename T>
class OnceCallback {
 public:
  explicit OnceCallback(Callback<T> done) : done_(std::move(done)) {}

  void Give(Result<T> result) {
    if (!given_.exchange(true)) std::exchange(done_, nullptr)(std::move(result));
  }

 private:
  Callback<T> done_;
  std::atomic<bool> given_ = false;
};

}  // namespace

Result<std::unique_ptr<Engine>> Engine::Create(std::shared_ptr<Device> device,
                                               const Registry& registry, EngineOptions options) {
  // Debian builds Abseil with this on, and it takes a process-wide lock under every other.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  KS_RETURN_IF_ERROR(ResolveLimits(*device, options.limits));
  std::unique_ptr<Engine> engine(new Engine(std::move(device), registry, std::move(options)));
  KS_RETURN_IF_ERROR(engine->Start());
  return engine;
}

Engine::Engine(std::shared_ptr<Device> device, const Registry& registry, EngineOptions options)
    : device_(std::move(device)),
      registry_(registry),
      options_(std::move(options)),
      memory_(device_, options_.limits),
      regions_(*device_, options_.limits),
      plans_(options_.limits),
      store_(memory_, options_.limits, options_.now),
      autotuned_(std::make_unique<AutotuneCache>(options_.limits.tuned_problems)),
      steps_(std::make_unique<StepCache>(options_.limits.cached_steps)),
      context_(new Context{registry_, device_->info(), options_.limits, memory_, store_, regions_,
                           *autotuned_, *steps_, plans_}) {}

Engine::~Engine() = default;

Status Engine::Start() {
  KS_ASSIGN_OR_RETURN(Scheduler::Workers compute, CreateWorkers(*device_, streams()));
  KS_ASSIGN_OR_RETURN(Scheduler::Workers transfer,
                      CreateWorkers(*device_, options_.transfer_streams));
  scheduler_ = std::make_unique<Scheduler>(std::move(compute), std::move(transfer), limits(),
                                           options_.on_fault);
  housekeeper_ = Periodically(kHousekeepingInterval, [this] { Housekeep(); });
  region_closer_ = Periodically(kHousekeepingInterval, [this] { regions_.CloseRetired(); });
  return {};
}

template <typename T, typename MakeJob>
Status Engine::Admit(Callback<T> done, const MakeJob& make_job) {
  const Status admitted = CatchExceptions([&] {
    const auto answer = std::make_shared<OnceCallback<T>>(std::move(done));
    Result<std::unique_ptr<Job>> job =
        make_job([answer](Result<T> result) { answer->Give(std::move(result)); });
    if (!job.ok()) {
      // Planning may ask the device, whose fault is not this request's doing.
      KS_RETURN_IF_ERROR(health());
      return job.status();
    }
    (*job)->set_give_up([answer](const Status& status) { answer->Give(status); });
    return scheduler_->Submit(*std::move(job));
  });
  return admitted.ok() ? admitted : WithRetryHint(NotRun(admitted));
}

// The hint is a quarter of the queue's time. By then there is room, and the device is still busy.
Status Engine::WithRetryHint(const Status& refusal) const {
  if (refusal.retry_after_ms() == 0) return refusal;
  constexpr double kMostMs = 5000;
  const double milliseconds = scheduler_->usage().queued_seconds * 1e3 / 4;
  return refusal.WithRetryAfterMs(
      static_cast<int32_t>(std::clamp<double>(milliseconds, kLeastRetryMs, kMostMs)));
}

Status Engine::Run(Caller caller, RunRequest request, Callback<RunResult> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeRunJob(*context_, std::move(caller), std::move(request), std::move(reply));
  });
}

Status Engine::Benchmark(Caller caller, BenchmarkRequest request, Callback<BenchmarkResult> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeBenchmarkJob(*context_, std::move(caller), std::move(request), std::move(reply));
  });
}

Status Engine::CreateProgram(Caller caller, ProgramRequest request, Callback<ProgramInfo> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeCreateProgramJob(*context_, std::move(caller), std::move(request), std::move(reply));
  });
}

Result<std::vector<TensorSpec>> Engine::InferOutputs(Session& session, std::string_view program,
                                                     const NamedSpecs& inputs) {
  KS_ASSIGN_OR_RETURN(const auto found, FindProgram(*context_, session, program));
  return engine::InferOutputs(*context_, *found, inputs);
}

Result<std::shared_ptr<Loop>> Engine::PlanLoop(Caller caller, RunRequest request,
                                               LoopOptions options) {
  Result<std::shared_ptr<Loop>> loop =
      Loop::Create(*context_, std::move(caller), std::move(request), std::move(options));
  if (loop.ok()) return loop;
  KS_RETURN_IF_ERROR(health());
  return WithRetryHint(NotRun(loop.status()));
}

Status Engine::Advance(const std::shared_ptr<Loop>& loop, RoundCallback on_round,
                       Callback<uint64_t> done) {
  const auto others_wait = [this] { return scheduler_->is_contended(); };
  return Admit(std::move(done), [&](auto reply) {
    return Loop::MakeSlice(loop, others_wait, std::move(on_round), std::move(reply));
  });
}

Status Engine::CreateTensor(Caller caller, const TensorSpec& spec, bool zeros,
                            Callback<TensorInfo> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeCreateJob(*context_, std::move(caller), spec, zeros, std::move(reply));
  });
}

Status Engine::Write(Caller caller, std::string_view handle, uint64_t offset, HostBytes bytes,
                     Callback<int64_t> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeWriteJob(*context_, std::move(caller), handle, offset, std::move(bytes),
                        std::move(reply));
  });
}

Status Engine::TakeSnapshot(Caller caller, const ReadRequest& request, Callback<Snapshot> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeSnapshotJob(*context_, std::move(caller), request, std::move(reply));
  });
}

Status Engine::Read(Caller caller, Snapshot snapshot, ByteRange range, Callback<PinnedBytes> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeReadJob(*context_, std::move(caller), std::move(snapshot), range, std::move(reply));
  });
}

Status Engine::RegisterRegion(Caller caller, RegionRequest request, Callback<RegionInfo> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeRegisterJob(*context_, std::move(caller), std::move(request), std::move(reply));
  });
}

Status Engine::UnregisterRegions(Caller caller, std::span<const std::string> names,
                                 Callback<int64_t> done) {
  return Admit(std::move(done), [&](auto reply) {
    return MakeUnregisterJob(*context_, std::move(caller), names, std::move(reply));
  });
}

void Engine::RunInline() { scheduler_->RunInline(); }

void Engine::Fail(const Status& cause) { scheduler_->Fail(cause); }

void Engine::Cancel(std::atomic<bool>& cancelled) {
  cancelled = true;
  scheduler_->NoticeCancellation();
}

void Engine::StopAdmitting() { scheduler_->StopAdmitting(); }

void Engine::Stop() { scheduler_->Stop(); }

Status Engine::health() const { return scheduler_->health(); }

Usage Engine::usage() const {
  const QueueUsage queue = scheduler_->usage();
  return {memory_.usage(),        store_.usage(),       plans_.usage(),      queue.queued_requests,
          queue.running_requests, queue.queued_seconds, queue.failed_batches};
}

void Engine::Housekeep() {
  store_.Expire();
  memory_.ForgetIdleClients();
  memory_.graphs().Trim(Clock::now() - FromSeconds(limits().graph_idle_seconds));
  // Freeing waits for the whole device, which would disturb running jobs and their timings.
  const QueueUsage queue = scheduler_->usage();
  if (queue.running_requests + queue.running_transfers == 0) memory_.Trim();
}

}  // namespace kernelserve::engine
