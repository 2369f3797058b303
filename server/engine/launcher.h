// Launches a program on its caller's own stream and memory, with no job and no wait. It serves
// callers in this process, for whom a hand-off to a stream worker would cost more than a kernel.
#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "server/engine/plan/addresses.h"
#include "server/engine/plan/program.h"

namespace kernelserve::engine {

// The contents of a tensor, which are the same while the id and the version are.
struct Contents {
  uint64_t id = 0;  // From TensorStore::NewId.
  uint64_t version = 0;
  std::weak_ptr<const void> lifetime;
};

// What a call borrows from the framework that makes it, such as PyTorch.
class Framework {
 public:
  virtual ~Framework() = default;

  virtual Stream& stream() = 0;
  // Aligned, and ordered by that stream: it may be freed as soon as its users are enqueued.
  virtual Memory Allocate(int64_t bytes) = 0;
  // The stream is recording a graph, so what is enqueued may run at any later time, and often.
  virtual bool IsCapturing() = 0;
  // Waits for every stream of the device.
  virtual void Synchronize() = 0;
  // Of a bound input that is not resident. Without an answer, it is packed at every call.
  virtual std::optional<Contents> ContentsOf(int input) = 0;
  // Names the call in an error that is found after it has returned.
  virtual std::string NameCall() = 0;
  // Runs `work`, during which other threads may use the launcher.
  virtual Status Unlocked(absl::FunctionRef<Status()> work) = 0;
};

// Plans for inputs and outputs that kernels use where they lie. Each input has a `tensor` or an
// `address`. `outputs` are indices among the program's.
Result<ProgramPlan> PlanInPlace(const Context& context, const Program& program,
                                std::span<const Binding> inputs, std::span<const int> outputs);

// False if the host would have to wait between the steps, as it does to autotune.
bool RunsWithoutHost(const ProgramPlan& plan);

// Calls must take turns, except while one of them is inside a method of its Framework.
class Launcher {
 public:
  // With `is_immediate`, the callers' streams have done their work when they return, as the CPU's
  // does. Each call then reports its own bad values.
  static Result<std::unique_ptr<Launcher>> Create(Device& device, bool is_immediate);

  // First does what Check does. With `is_immediate` it appends each step's time to `micros`.
  Status Launch(const std::shared_ptr<const ProgramPlan>& plan, const Bindings& bindings,
                Framework& framework, std::vector<double>& micros);

  // Reports, once, the oldest bad value that earlier launches have met so far. It waits for the
  // device only if there is one.
  Status Check(Framework& framework);

  // How often a launch has packed weights, and not found them.
  int64_t packings_made() const { return packings_made_; }
  // Frees the packed weights of tensors that are gone.
  void DropDeadPackings();
  // Gives all of the frameworks' memory back, on this thread.
  void DropPackings() { std::ignore = std::exchange(packed_, {}); }

 private:
  // A call that the device may not have finished.
  struct Pending {
    std::shared_ptr<const ProgramPlan> plan;
    std::vector<std::shared_ptr<Tensor>> tensors;  // Their memory must not be reused yet.
    ErrorWord* words = nullptr;
    std::string name;
    std::unique_ptr<Event> end;
  };
  struct Packed {
    std::vector<Contents> sources;
    std::shared_ptr<void> memory;
  };
  // Its key's versions are 0. No other stream is ordered after the launch that packed it.
  using PackedSlot = std::pair<Stream*, PackedKey>;
  struct StepPacking {
    size_t step = 0;
    Packed packed;
    bool is_filled = false;
    std::optional<PackedSlot> slot;  // Where it goes once it is filled.
  };

  Launcher(Device& device, bool is_immediate) : device_(device), is_immediate_(is_immediate) {}

  Result<ErrorWord*> WordsFor(Pending& call, bool is_captured, Framework& framework);
  ErrorWord* TakeWords(int count);
  Status Retire(Pending call);
  std::vector<StepPacking> FindPackings(const ProgramPlan& plan, const Bindings& bindings,
                                        Framework& framework);
  Status Enqueue(const Addresses& addresses, std::span<const StepPacking> packings, Stream& stream,
                 std::vector<double>& micros) const;
  Status Watch(Pending call, Stream& stream);

  Device& device_;
  const bool is_immediate_;
  // Pinned once, since pinning is slow, and a capture forbids it. The first word is the spare one.
  Memory words_;
  int words_used_ = 1;
  std::array<std::vector<ErrorWord*>, 32> free_words_;  // By the bit width of their count.
  std::vector<std::unique_ptr<Event>> free_events_;
  std::deque<Pending> pending_;
  // A replay may come at any time, so these keep their words for good, and share them by plan.
  struct Captured {
    std::weak_ptr<const ProgramPlan> plan;
    ProgramPlan steps;  // Only what an error's message needs, which keeps no tensor alive.
    ErrorWord* words = nullptr;
    std::string name;
  };
  std::deque<Captured> captured_;
  std::map<PackedSlot, Packed> packed_;
  int64_t packings_made_ = 0;
};

}  // namespace kernelserve::engine
