// Runs a request's steps, or a stored program's, once.
#include <optional>
#include <utility>

#include "server/engine/plan/round.h"

namespace kernelserve::engine {
namespace {

class RunJob final : public PlannedJob {
 public:
  RunJob(JobKind kind, const Context& context, Caller caller, PlannedCall call, Reservation host,
         Callback<RunResult> done)
      : PlannedJob(kind, context, std::move(caller), std::move(call), std::move(host)),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& worker) override {
    CaptureIfDue(worker);
    Round& round = round_.emplace(*this, worker);
    round.Enqueue(host(), true);
    KS_RETURN_IF_ERROR(round.Finish());
    CachePackedWeights();
    KS_ASSIGN_OR_RETURN(result_, round.Collect(call().list_steps));
    // Nobody would learn the handles of an abandoned request's outputs.
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    return context().store.Publish(*caller().session, call().bindings.new_tensors, true,
                                   caller().release_key);
  }

  Reply TakeReply() override {
    return [done = std::move(done_), result = std::move(result_),
            arrival = caller().arrival](const JobOutcome& outcome) mutable {
      result.timing.queue_us = ToMicros(outcome.queued);
      result.timing.total_us = ToMicros(Clock::now() - arrival);
      result.timing.overlapped = outcome.overlapped;
      done(outcome.status.ok() ? Result<RunResult>(std::move(result)) : outcome.status);
    };
  }

 private:
  Callback<RunResult> done_;
  std::optional<Round> round_;
  RunResult result_;
};

}  // namespace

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
