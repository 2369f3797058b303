#include "server/engine/plan/run_job.h"

#include <utility>

#include "server/engine/plan/batch_axis.h"

namespace kernelserve::engine {

RunJob::RunJob(JobKind kind, const Context& context, Caller caller, PlannedCall call,
               Reservation host, Callback<RunResult> done)
    : PlannedJob(kind, context, std::move(caller), std::move(call), std::move(host)),
      merge_terms_(MergeTermsOf(context.limits, this->caller(), this->call())),
      done_(std::move(done)) {}

Result<std::unique_ptr<Job>> RunJob::Merge(std::span<Job* const> jobs) const {
  std::vector<RunJob*> calls;
  calls.reserve(jobs.size());
  for (Job* const job : jobs) calls.push_back(&dynamic_cast<RunJob&>(*job));
  return MakeMergedJob(std::move(calls));
}

Status RunJob::Execute(StreamWorker& worker) {
  CaptureIfDue(worker);
  Round& round = round_.emplace(*this, worker, reply_);
  round.Enqueue(host(), true);
  KS_RETURN_IF_ERROR(round.Finish());
  CachePackedWeights();
  KS_ASSIGN_OR_RETURN(RunResult result, round.Collect(call().list_steps));
  if (call().program && call().program->info.batch_axis) {
    result.timing.batch_calls = 1;
    result.timing.batch_rows = plan().batch_rows;
  }
  return Complete(std::move(result));
}

Status RunJob::AllocateReply() {
  if (reply_) return {};
  KS_ASSIGN_OR_RETURN(Buffer reply, context().memory.AllocatePinned(host(), plan().reply_bytes));
  reply_ = std::make_shared<Buffer>(std::move(reply));
  return {};
}

Status RunJob::Complete(RunResult result) {
  result_ = std::move(result);
  // Nobody would learn the handles of an abandoned request's outputs.
  KS_RETURN_IF_ERROR(caller().StillWaiting());
  return context().store.Publish(*caller().session, call().bindings.new_tensors, true,
                                 caller().release_key);
}

Job::Reply RunJob::TakeReply() {
  return [done = std::move(done_), result = std::move(result_), failure = std::move(failure_),
          arrival = caller().arrival](const JobOutcome& outcome) mutable {
    result.timing.queue_us = ToMicros(outcome.queued);
    result.timing.total_us = ToMicros(Clock::now() - arrival);
    result.timing.overlapped = outcome.overlapped;
    const Status& status = outcome.status.ok() ? failure : outcome.status;
    done(status.ok() ? Result<RunResult>(std::move(result)) : status);
  };
}

Result<std::unique_ptr<Job>> MakeRunJob(const Context& context, Caller caller, RunRequest request,
                                        Callback<RunResult> done) {
  KS_ASSIGN_OR_RETURN(PlannedCall call, PlanCall(context, caller, request));
  KS_ASSIGN_OR_RETURN(Reservation host,
                      context.memory.ReserveHost(
                          call.host_bytes + BlockBytes(call.plan->reply_bytes), caller.client));
  const JobKind kind = KindFor(*call.plan);
  return std::make_unique<RunJob>(kind, context, std::move(caller), std::move(call),
                                  std::move(host), std::move(done));
}

}  // namespace kernelserve::engine
