// A stored program that is called again and again, with outputs feeding inputs.
//
// A loop runs in slices. Each is a job that waits its turn like any other, and then runs rounds for
// as long as no other job waits and the reader keeps up. Between slices the loop holds no stream,
// no scratch and no turn at its tensors: only the carried values, in tensors of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/engine/plan/call.h"
#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

// One slice may be under way at a time. It must not outlive the engine.
class Loop {
 public:
  static Result<std::shared_ptr<Loop>> Create(const Context& context, Caller caller,
                                              RunRequest request, LoopOptions options);

  // Any thread may call these at any time.
  //
  // No round of this number or above begins, until a later call allows it.
  void AllowRoundsBelow(uint64_t round) { allowed_ = round; }
  // No further round begins. Those that have begun end, and are delivered.
  void Stop() { stopped_ = true; }
  // Those that ran to their end.
  uint64_t rounds() const { return rounds_; }
  bool is_over() const { return stopped_ || rounds_ == options_.rounds; }
  bool may_advance() const { return !is_over() && rounds_ < allowed_; }
  // The host memory that a round's result holds.
  int64_t reply_bytes() const { return reply_bytes_; }

  // The next slice. It ends early once `others_wait` says so.
  static Result<std::unique_ptr<Job>> MakeSlice(const std::shared_ptr<Loop>& loop,
                                                std::function<bool()> others_wait,
                                                RoundCallback on_round, Callback<uint64_t> done);

 private:
  class Slice;

  Loop(const Context& context, Caller caller, RunRequest request, LoopOptions options);

  const Context& context_;
  const Caller caller_;
  RunRequest request_;
  std::string program_;  // Its handle.
  const LoopOptions options_;
  PlannedCall call_;
  Reservation host_;
  int64_t reply_bytes_ = 0;
  std::vector<std::pair<int, std::shared_ptr<Tensor>>> carried_;  // With their inputs' indices.
  Clock::time_point last_delivery_;
  std::atomic<uint64_t> rounds_ = 0;
  std::atomic<uint64_t> allowed_ = UINT64_MAX;
  std::atomic<bool> stopped_ = false;
};

}  // namespace kernelserve::engine
