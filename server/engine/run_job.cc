// Runs a request's steps: upload, launches, download.
#include <algorithm>

#include "server/engine/planned_job.h"

namespace kernelserve::engine {
namespace {

struct Interval {
  Event* begin = nullptr;
  Event* end = nullptr;

  Result<double> Micros() const {
    if (begin == end) return 0.0;
    KS_ASSIGN_OR_RETURN(const double micros, end->MicrosSince(*begin));
    return std::max(micros, 0.0);
  }
};

class RunJob final : public PlannedJob {
 public:
  RunJob(const Context& context, Caller caller, RequestPlan plan, Reservation host,
         Callback<RunResult> done)
      : PlannedJob(JobKind::kCompute, context, std::move(caller), std::move(plan), std::move(host)),
        done_(std::move(done)) {}

  Status Execute(Lane& lane) override {
    if (plan().reply_bytes > 0) {
      KS_ASSIGN_OR_RETURN(Buffer reply,
                          context().memory.AllocatePinned(host(), plan().reply_bytes));
      reply_ = std::make_shared<Buffer>(std::move(reply));
    }
    errors_ = lane.ClearErrorWords(plan().steps.size());
    KS_RETURN_IF_ERROR(Enqueue(lane));
    KS_RETURN_IF_ERROR(last_mark_->Wait());
    KS_RETURN_IF_ERROR(CheckErrorWords(plan().steps.size()));
    KS_RETURN_IF_ERROR(CollectTimes());
    CachePackedWeights();
    // Nobody would learn the handles of an abandoned request's outputs.
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    KS_RETURN_IF_ERROR(context().store.Publish(*caller().session, plan().new_tensors, true));
    CollectOutputs();
    return {};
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
  Status Enqueue(Lane& lane) {
    KS_ASSIGN_OR_RETURN(last_mark_, lane.Mark());
    if (!plan().uploads.empty() || !plan().fills.empty()) {
      KS_RETURN_IF_ERROR(PrepareInputs(lane));
      KS_ASSIGN_OR_RETURN(upload_, EndInterval(lane));
    }
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      if (plan().steps[i].changes_input) KS_RETURN_IF_ERROR(PrepareChange(lane, i));
      KS_RETURN_IF_ERROR(plan().InStep(i, Launch(lane, i)));
    }
    if (reply_) {
      KS_RETURN_IF_ERROR(Download(lane));
      KS_ASSIGN_OR_RETURN(download_, EndInterval(lane));
    }
    return {};
  }

  Result<Interval> EndInterval(Lane& lane) {
    KS_ASSIGN_OR_RETURN(Event* const end, lane.Mark());
    return Interval{std::exchange(last_mark_, end), end};
  }

  // Other steps after a failed one write only bytes that are then thrown away, so they need not
  // wait. A change in place would last.
  Status PrepareChange(Lane& lane, size_t step) {
    const std::span unchecked = std::span(plan().steps).subspan(checked_, step - checked_);
    if (std::ranges::any_of(unchecked, [](const StepPlan& earlier) {
          return earlier.problem.op->describe_error != nullptr;
        })) {
      KS_RETURN_IF_ERROR(last_mark_->Wait());
      KS_RETURN_IF_ERROR(CheckErrorWords(step));
      KS_ASSIGN_OR_RETURN(last_mark_, lane.Mark());
    }
    const StepPlan& changing = plan().steps[step];
    for (size_t i = 0; i < changing.inputs.size(); ++i) {
      if (changing.problem.op->inputs[i].in_place && changing.inputs[i] != kAbsent) {
        plan().values[changing.inputs[i]].tensor->MarkChanged();
      }
    }
    return {};
  }

  Status Launch(Lane& lane, size_t step) {
    KS_ASSIGN_OR_RETURN(const LaunchArgs args, PrepareStep(lane, step, errors_[step]));
    const PlannedKernel& planned = plan().steps[step].planned;
    KS_RETURN_IF_ERROR(planned.plan.launch(args).WithContext(planned.kernel->name));
    KS_ASSIGN_OR_RETURN(const Interval interval, EndInterval(lane));
    launches_.push_back(interval);
    return {};
  }

  Status Download(Lane& lane) {
    for (const StepPlan& step : plan().steps) {
      for (const DeliveredOutput& output : step.delivered) {
        const Value& value = plan().values[step.outputs[output.index]];
        if (output.delivery != Delivery::kInline || value.bytes == 0) continue;
        KS_RETURN_IF_ERROR(lane.stream().CopyToHost(reply_->data() + output.reply_offset,
                                                    value.address(scratch()), value.bytes));
      }
    }
    return {};
  }

  // Only the first error counts: later steps saw unwritten inputs, and might quote them.
  Status CheckErrorWords(size_t end) {
    for (; checked_ < end; ++checked_) {
      const Status status = ErrorWordStatus(plan().steps[checked_].problem, errors_[checked_]);
      KS_RETURN_IF_ERROR(plan().InStep(checked_, status));
    }
    return {};
  }

  Status CollectTimes() {
    KS_ASSIGN_OR_RETURN(result_.timing.upload_us, upload_.Micros());
    KS_ASSIGN_OR_RETURN(result_.timing.download_us, download_.Micros());
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      const StepPlan& step = plan().steps[i];
      KS_ASSIGN_OR_RETURN(const double micros, launches_[i].Micros());
      result_.steps.push_back(
          {step.planned.kernel, step.planned.plan.config, step.problem.cost, micros});
      result_.timing.kernel_us += micros;
    }
    return {};
  }

  void CollectOutputs() {
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      for (const DeliveredOutput& output : plan().steps[i].delivered) {
        result_.steps[i].outputs.push_back(MakeOutput(plan().steps[i], output));
      }
    }
  }

  Output MakeOutput(const StepPlan& step, const DeliveredOutput& output) const {
    const std::string& name = step.problem.op->outputs[output.index].name;
    const Value& value = plan().values[step.outputs[output.index]];
    if (value.tensor) return {name, value.tensor->info()};
    PinnedBytes data;
    if (value.bytes > 0)
      data = {BytePiece(reply_->data() + output.reply_offset, value.bytes), reply_};
    return {name, InlineOutput{step.problem.output(output.index), std::move(data)}};
  }

  Callback<RunResult> done_;
  std::shared_ptr<Buffer> reply_;
  std::span<ErrorWord> errors_;
  size_t checked_ = 0;  // Steps whose error words are known to be clean.
  Event* last_mark_ = nullptr;
  Interval upload_;
  std::vector<Interval> launches_;
  Interval download_;
  RunResult result_;
};

}  // namespace

Result<std::unique_ptr<Job>> MakeRunJob(const Context& context, Caller caller, RunRequest request,
                                        Callback<RunResult> done) {
  KS_ASSIGN_OR_RETURN(RequestPlan plan, BindRequest(context, *caller.session, request));
  KS_RETURN_IF_ERROR(PlaceRequest(context, *caller.session, request.max_inline_bytes, plan));
  KS_ASSIGN_OR_RETURN(Reservation host, context.memory.ReserveHost(HostBytesOf(request) +
                                                                   BlockBytes(plan.reply_bytes)));
  return std::make_unique<RunJob>(context, std::move(caller), std::move(plan), std::move(host),
                                  std::move(done));
}

}  // namespace kernelserve::engine
