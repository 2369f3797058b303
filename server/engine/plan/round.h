// One pass over a plan's steps: upload, launches, download. A call has one, and a loop has many.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "server/engine/plan/launch_profile.h"
#include "server/engine/plan/planned_job.h"

namespace kernelserve::engine {

// It owns memory that its work writes, so it must live until the stream is idle.
class Round {
 public:
  // Without `reply`, it allocates its own.
  Round(PlannedJob& job, StreamWorker& worker, std::shared_ptr<Buffer> reply = nullptr)
      : job_(job), plan_(job.plan()), worker_(worker), reply_(std::move(reply)) {}

  // `host` covers the reply. Only a job's first round uploads. `ahead_of` is the round that is
  // still on the device, if there is one. An error is kept for Finish.
  void Enqueue(Reservation& host, bool uploads, const Round* ahead_of = nullptr);
  bool is_enqueued() const { return status_.ok(); }

  // Waits for the round, and raises the versions of the tensors that it changed.
  Status Finish();

  // These need Finish to have succeeded.
  bool stops_loop() const;
  Result<RunResult> Collect(bool list_steps);

 private:
  struct Launched {
    const PlannedKernel* planned = nullptr;
    int candidates_timed = 0;
    Interval interval = {};
  };

  bool times_steps() const { return !plan_.is_stored || plan_.profile; }
  std::byte* reply() const { return reply_->data(); }
  ErrorWord* host_words() const {
    return reinterpret_cast<ErrorWord*>(reply() + plan_.words.reply_offset);
  }

  Status EnqueueAll(Reservation& host, bool uploads, const Round* ahead_of);
  Result<Interval> EndInterval();
  Status LaunchSteps();
  Status LaunchStep(size_t index);
  Result<Launched> Autotune(size_t index, const Autotuning& autotuning, const LaunchArgs& args);
  Result<bool> Download();
  Status PrepareNextRound(const LoopPlan& loop);
  Status FetchWords(size_t end);
  Status AwaitChecks(size_t end_step);
  Status CheckWords(size_t end);
  Status CollectSteps(RunResult& result);

  PlannedJob& job_;
  const ProgramPlan& plan_;
  StreamWorker& worker_;
  std::shared_ptr<Buffer> reply_;
  Status status_;
  size_t steps_begun_ = 0;    // Those that may have taken effect.
  size_t checked_words_ = 0;  // Known to be clean.
  Event* last_event_ = nullptr;
  Interval upload_;
  Interval kernels_;
  Interval download_;
  std::vector<Launched> launched_;  // Empty with a graph.
  LaunchProfile profile_;
};

}  // namespace kernelserve::engine
