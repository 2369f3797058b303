// Runs a request's steps, or a stored program's, once.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "server/engine/plan/round.h"

namespace kernelserve::engine {

class RunJob final : public PlannedJob {
 public:
  RunJob(JobKind kind, const Context& context, Caller caller, PlannedCall call, Reservation host,
         Callback<RunResult> done);

  const MergeTerms* merge_terms() const override { return merge_terms_ ? &*merge_terms_ : nullptr; }
  Result<std::unique_ptr<Job>> Merge(std::span<Job* const> jobs) const override;
  Status Execute(StreamWorker& worker) override;
  Reply TakeReply() override;

  // The rest is also for a job that runs this one's rows among others.
  //
  // The pinned memory for its inline outputs is allocated once, however often this is called.
  Status AllocateReply();
  const std::shared_ptr<Buffer>& reply() const { return reply_; }
  // For when its outputs are written. Publishes the resident ones, and keeps `result` as the
  // answer.
  Status Complete(RunResult result);
  void Fail(Status status) { failure_ = std::move(status); }

 private:
  const std::optional<MergeTerms> merge_terms_;
  Callback<RunResult> done_;
  std::shared_ptr<Buffer> reply_;
  std::optional<Round> round_;
  RunResult result_;
  Status failure_;
};

// `calls` have equal MergeTerms::key.
Result<std::unique_ptr<Job>> MakeMergedJob(std::vector<RunJob*> calls);

}  // namespace kernelserve::engine
