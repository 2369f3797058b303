#include "embedded/backend.h"

#include <filesystem>
#include <future>
#include <limits>
#include <map>
#include <set>

#include "kernels/backends/open_device.h"
#include "kernels/backends/startup_check.h"
#include "kernels/plugin/loader.h"
#include "server/engine/await.h"
#include "server/engine/plan/loop.h"

namespace kernelserve::embedded {
namespace {

// The server's limits protect its clients from each other, and here there is only one.
engine::Limits LimitsFor(const DeviceInfo& device) {
  constexpr int64_t kAnySize = int64_t{1} << 48;
  return {.device_bytes = device.memory_bytes,
          .host_bytes = kAnySize,
          .message_bytes = kAnySize,
          .session_programs = std::numeric_limits<int>::max(),
          .request_seconds = std::numeric_limits<double>::infinity(),
          .watchdog_seconds = 0};
}

// The registry belongs to the process, so a second client finds the first one's plug-ins there.
Status LoadNewPlugins(std::span<const std::string> paths) {
  static std::set<std::filesystem::path> loaded;
  for (const std::string& path : paths) {
    std::error_code ignored;
    const std::filesystem::path file = std::filesystem::weakly_canonical(path, ignored);
    if (loaded.contains(file)) continue;
    KS_RETURN_IF_ERROR(LoadPlugins(std::span(&path, 1)));
    loaded.insert(file);
  }
  return {};
}

// Gives those that it has left out now. The server would check them in a process of its own first,
// with a program that is not here. The registry belongs to the process, so the first client on a
// kind of card chooses for the later ones.
Result<std::vector<std::string>> LeaveOutUntried(const DeviceInfo& device, bool keeps_untried) {
  static std::map<std::string, bool> has_left_out;  // By architecture.
  const auto [known, is_first] = has_left_out.try_emplace(device.arch, false);
  if (keeps_untried && known->second) {
    return FailedPrecondition("an earlier local client has left out the tuned kernels of the ",
                              device.name, "; give untried_kernels to the process's first one");
  }
  if (keeps_untried || !is_first) return std::vector<std::string>();
  std::vector<std::string> kernels = UntriedKernels(Registry::Global(), device);
  for (const std::string& kernel : kernels) Registry::Global().LeaveOut(kernel);
  known->second = !kernels.empty();
  return kernels;
}

// The GPU's runtime keeps a current device for each thread, and the caller's must stay as it is.
template <typename Work>
auto OnAnotherThread(const Work& work) {
  return std::async(std::launch::async, work).get();
}

// For work that plans, since a kernel's planner may select its GPU to ask the driver about it.
template <typename Work>
auto KeepingCurrentDevice(const Backend& backend, const Work& work) {
  return backend.is_cpu() ? work() : OnAnotherThread(work);
}

}  // namespace

Result<std::shared_ptr<Backend>> Backend::Open(const BackendOptions& options) {
  std::shared_ptr<Backend> backend(new Backend, [](Backend* unused) {
    if (unused->is_inherited()) return;
    if (unused->launcher_) unused->launcher_->DropPackings();
    OnAnotherThread([&] { delete unused; });
  });
  KS_RETURN_IF_ERROR(OnAnotherThread([&] { return backend->Start(options); }));
  return backend;
}

Status Backend::Start(const BackendOptions& options) {
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Device> opened, OpenDevice(options.device));
  device_ = std::static_pointer_cast<StreamBorrower>(opened);
  KS_ASSIGN_OR_RETURN(left_out_, LeaveOutUntried(device(), options.keeps_untried));
  KS_RETURN_IF_ERROR(LoadNewPlugins(options.plugins));

  KS_ASSIGN_OR_RETURN(
      engine_,
      engine::Engine::Create(device_, Registry::Global(),
                             {.limits = LimitsFor(device()), .streams = 2, .transfer_streams = 1}));
  engine::TensorStore& store = engine_->store();
  caller_ = {.session = store.NewStagingSession(), .sharing = engine::Sharing::kAny};
  for (const bool on_device : {false, true}) {
    const char* const name = on_device ? kDeviceRegion : kHostRegion;
    KS_RETURN_IF_ERROR(
        store.AddRegion(session(), engine::Region::OfThisProcess(store.NewId(), name, on_device)));
  }
  KS_ASSIGN_OR_RETURN(launcher_, engine::Launcher::Create(*device_, is_cpu()));
  return {};
}

Stream& Backend::StreamFor(void* native) {
  std::unique_ptr<Stream>& stream = streams_[native];
  if (!stream) stream = device_->Borrow(native);
  return *stream;
}

engine::Caller Backend::CallerNow() const {
  engine::Caller caller = caller_;
  caller.arrival = engine::Clock::now();
  return caller;
}

Result<engine::RunResult> Backend::Run(engine::RunRequest request) {
  return engine::Await<engine::RunResult>([&](auto done) {
    return KeepingCurrentDevice(
        *this, [&] { return engine_->Run(CallerNow(), std::move(request), std::move(done)); });
  });
}

Result<std::shared_ptr<engine::Loop>> Backend::PlanLoop(engine::RunRequest request,
                                                        const engine::LoopOptions& options) {
  return KeepingCurrentDevice(
      *this, [&] { return engine_->PlanLoop(caller_, std::move(request), options); });
}

Result<engine::TensorInfo> Backend::Zeros(const TensorSpec& spec) {
  return engine::Await<engine::TensorInfo>(
      [&](auto done) { return engine_->CreateTensor(CallerNow(), spec, true, std::move(done)); });
}

Result<engine::ProgramInfo> Backend::Store(engine::ProgramRequest request) {
  return engine::Await<engine::ProgramInfo>([&](auto done) {
    return engine_->CreateProgram(CallerNow(), std::move(request), std::move(done));
  });
}

Result<std::optional<engine::RunResult>> Rounds::Next() {
  constexpr uint64_t kRoundsAhead = 8;
  loop_->AllowRoundsBelow(read_ + kRoundsAhead);
  const auto on_round = [this](Result<engine::RunResult> result) {
    const absl::MutexLock lock(&mutex_);
    results_.push_back(*std::move(result));
  };
  const auto on_end = [this](const Result<uint64_t>& ended) {
    const absl::MutexLock lock(&mutex_);
    status_ = ended.status();
    is_idle_ = true;
  };
  const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_idle_ || !results_.empty();
  };
  const absl::MutexLock lock(&mutex_);
  while (true) {
    if (is_idle_ && status_.ok() && loop_->may_advance()) {
      status_ = engine_.Advance(loop_, on_round, on_end);
      is_idle_ = !status_.ok();
    }
    if (!results_.empty()) break;
    KS_RETURN_IF_ERROR(status_);
    if (is_idle_) return std::optional<engine::RunResult>();
    mutex_.Await(absl::Condition(&has_news));
  }
  ++read_;
  engine::RunResult result = std::move(results_.front());
  results_.pop_front();
  return std::optional(std::move(result));
}

void Rounds::Stop() {
  loop_->Stop();
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_idle_));
  results_.clear();
}

}  // namespace kernelserve::embedded
