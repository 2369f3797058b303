// An engine on the fake device, with blocking helpers.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <string>
#include <vector>

#include "server/engine/engine.h"
#include "tests/engine/support/fake_device.h"
#include "tests/engine/support/fake_ops.h"

namespace kernelserve::testing {

using Ints = std::vector<int32_t>;

inline constexpr int64_t kMiB = 1 << 20;

// The status has this code, and its message holds this text.
::testing::AssertionResult Failed(const Status& status, StatusCode code,
                                  std::string_view text = {});
::testing::AssertionResult Ok(const Status& status);

// Polls for something that another thread is about to do. False after 30 seconds.
bool Eventually(const std::function<bool()>& condition);

// The answer to a request that may still be running.
template <typename T>
class Pending {
 public:
  // `submit` takes the callback, and returns whether the request was admitted.
  explicit Pending(const std::function<Status(engine::Callback<T>)>& submit) {
    auto promise = std::make_shared<std::promise<Result<T>>>();
    future_ = promise->get_future();
    const Status admitted =
        submit([promise](Result<T> result) { promise->set_value(std::move(result)); });
    if (!admitted.ok()) promise->set_value(admitted);
  }

  bool ready() const {
    return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  Result<T> Get() { return future_.get(); }
  Status status() { return Get().status(); }

 private:
  std::future<Result<T>> future_;
};

TensorSpec IntsSpec(int64_t size);
engine::HostBytes Bytes(const Ints& values);
engine::Input Handle(const std::string& handle);
engine::Input From(uint32_t step, const std::string& output = {});
engine::Input Named(const std::string& program_input);
engine::Step Iota(int64_t n, Attrs attrs = {});
engine::Step Unary(const std::string& op, const engine::Input& x, Attrs attrs = {});
engine::Step Append(const std::string& state, int64_t digit, Attrs attrs = {});
engine::Step Multiply(const engine::Input& x, const engine::Input& w);
engine::Step Delivering(engine::Step step, engine::Delivery delivery, const std::string& name = {});

// A call that binds `x` to these values.
engine::RunRequest CallOf(const std::string& program, const Ints& x);

// An output of a program's call, or else of the result's last step.
Ints InlineInts(const Result<engine::RunResult>& result, size_t output = 0);
std::string ResidentHandle(const Result<engine::RunResult>& result, size_t output = 0);

class Rig {
 public:
  // A device budget of 0 becomes 64 MiB.
  explicit Rig(engine::EngineOptions options = {});
  ~Rig();

  engine::Engine& engine() { return *engine_; }
  engine::TensorStore& store() { return engine_->store(); }
  engine::Usage usage() { return engine_->usage(); }

  // In `session` of `identity`, and allowed to share memory.
  engine::Caller caller();
  // The same, with a flag for Engine::Cancel.
  engine::Caller cancellable();

  Pending<engine::RunResult> Start(engine::RunRequest request, const engine::Caller& who);
  Pending<engine::RunResult> Start(std::vector<engine::Step> steps);
  // Returns once its kernel is holding a stream.
  Pending<engine::RunResult> StartHeld(engine::Step step = Iota(1));
  Result<engine::RunResult> Run(std::vector<engine::Step> steps,
                                std::vector<engine::HostBytes> payloads = {});
  Result<engine::RunResult> Call(engine::RunRequest request);
  Result<engine::ProgramInfo> CreateProgram(engine::ProgramRequest request);
  // The handle of a program that must be valid.
  std::string Store(std::vector<engine::Step> steps,
                    std::vector<engine::ProgramOutput> outputs = {});
  Pending<engine::BenchmarkResult> Benchmark(engine::BenchmarkRequest request);

  Result<engine::TensorInfo> Create(const TensorSpec& spec, bool zeros = false);
  Status Write(const std::string& handle, uint64_t offset, const Ints& values);
  Status Seal(const std::string& handle);
  Status Release(const std::string& handle);
  std::string Put(const Ints& values);
  Pending<engine::Snapshot> TakeSnapshot(const engine::ReadRequest& request);
  Ints Read(const engine::Snapshot& snapshot);
  Ints Get(const std::string& handle);

  // Moves the clock by which things expire, and expires them.
  void Advance(double seconds);

  std::shared_ptr<FakeDevice> device = std::make_shared<FakeDevice>();
  FakeOps ops{*device};
  std::string session;  // The default one when empty.
  std::string identity;

 private:
  std::atomic<engine::Clock::time_point> now_ = engine::Clock::time_point();
  std::unique_ptr<engine::Engine> engine_;
};

}  // namespace kernelserve::testing
