// One device with its engine, for calls that wait for their results. Knows nothing of Python.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <unistd.h>

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/backends/borrow_stream.h"
#include "server/engine/engine.h"
#include "server/engine/launcher.h"

namespace kernelserve::embedded {

inline constexpr const char* kHostRegion = "host";
inline constexpr const char* kDeviceRegion = "device";

struct BackendOptions {
  std::string device;
  std::vector<std::string> plugins;
  // Keeps the tuned kernels on a kind of card that they have never run on.
  bool keeps_untried = false;
};

class Backend {
 public:
  static Result<std::shared_ptr<Backend>> Open(const BackendOptions& options);

  // A fork leaves the engine's threads behind, and whatever locks they held. So a forked process
  // must not call the engine, even to free something.
  bool is_inherited() const { return getpid() != owner_; }

  engine::Engine& engine() { return *engine_; }
  const engine::Context& context() const { return engine_->context(); }
  const engine::Caller& caller() const { return caller_; }
  engine::Session& session() const { return *caller_.session; }
  const DeviceInfo& device() const { return device_->info(); }
  bool is_cpu() const { return device().backend == kernelserve::Backend::kCpu; }
  const std::vector<std::string>& left_out() const { return left_out_; }

  // Its callers must take turns at these two.
  engine::Launcher& launcher() { return *launcher_; }
  Stream& StreamFor(void* native);

  Result<engine::RunResult> Run(engine::RunRequest request);
  Result<std::shared_ptr<engine::Loop>> PlanLoop(engine::RunRequest request,
                                                 const engine::LoopOptions& options);
  Result<engine::TensorInfo> Zeros(const TensorSpec& spec);
  Result<engine::ProgramInfo> Store(engine::ProgramRequest request);

 private:
  Status Start(const BackendOptions& options);
  engine::Caller CallerNow() const;

  const pid_t owner_ = getpid();
  std::shared_ptr<StreamBorrower> device_;
  std::unique_ptr<engine::Engine> engine_;
  engine::Caller caller_;
  absl::flat_hash_map<void*, std::unique_ptr<Stream>> streams_;
  std::unique_ptr<engine::Launcher> launcher_;
  std::vector<std::string> left_out_;
};

// A loop's rounds, which the engine runs a little ahead of their reader.
class Rounds {
 public:
  Rounds(engine::Engine& engine, std::shared_ptr<engine::Loop> loop)
      : engine_(engine), loop_(std::move(loop)) {}

  // Empty after the last. One thread may call this or Stop at a time.
  Result<std::optional<engine::RunResult>> Next();
  // Returns once no round can run. It must come before the destructor.
  void Stop();

 private:
  engine::Engine& engine_;
  const std::shared_ptr<engine::Loop> loop_;
  uint64_t read_ = 0;
  absl::Mutex mutex_;
  std::deque<engine::RunResult> results_ ABSL_GUARDED_BY(mutex_);
  Status status_ ABSL_GUARDED_BY(mutex_);
  bool is_idle_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace kernelserve::embedded
