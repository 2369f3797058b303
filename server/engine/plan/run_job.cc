// Runs a request's steps: upload, launches, download.
#include <algorithm>

#include "server/engine/plan/autotune.h"
#include "server/engine/plan/launch_profile.h"
#include "server/engine/plan/planned_job.h"

namespace kernelserve::engine {
namespace {

class RunJob final : public PlannedJob {
 public:
  RunJob(JobKind kind, const Context& context, Caller caller, RequestPlan plan, Reservation host,
         Callback<RunResult> done)
      : PlannedJob(kind, context, std::move(caller), std::move(plan), std::move(host)),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& worker) override {
    if (plan().reply_bytes > 0) {
      KS_ASSIGN_OR_RETURN(Buffer reply,
                          context().memory.AllocatePinned(host(), plan().reply_bytes));
      reply_ = std::make_shared<Buffer>(std::move(reply));
    }
    errors_ = worker.ClearErrorWords(plan().steps.size());
    launched_.reserve(plan().steps.size());
    result_.steps.reserve(plan().steps.size());
    KS_RETURN_IF_ERROR(Enqueue(worker));
    KS_RETURN_IF_ERROR(last_event_->Wait());
    KS_RETURN_IF_ERROR(CheckErrorWords(plan().steps.size()));
    KS_RETURN_IF_ERROR(CollectTimes(worker));
    CachePackedWeights();
    // Nobody would learn the handles of an abandoned request's outputs.
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    KS_RETURN_IF_ERROR(
        context().store.Publish(*caller().session, plan().new_tensors, true, caller().release_key));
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
  struct Launched {
    const PlannedKernel* planned = nullptr;
    int candidates_timed = 0;
    Interval interval = {};
  };

  Status Enqueue(StreamWorker& worker) {
    KS_ASSIGN_OR_RETURN(last_event_, worker.RecordEvent());
    if (!plan().uploads.empty() || !plan().fills.empty() || CopiesShared(false)) {
      KS_RETURN_IF_ERROR(PrepareInputs(worker));
      KS_ASSIGN_OR_RETURN(upload_, EndInterval(worker));
    }
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      if (plan().steps[i].changes_input) KS_RETURN_IF_ERROR(PrepareChange(worker, i));
      if (plan().steps[i].autotuning) KS_RETURN_IF_ERROR(AwaitChecks(worker, i));
      KS_RETURN_IF_ERROR(plan().InStep(i, Launch(worker, i)));
    }
    if (CopiesShared(true)) KS_RETURN_IF_ERROR(AwaitChecks(worker, plan().steps.size()));
    if (CopiesToReply() || CopiesShared(true)) {
      KS_RETURN_IF_ERROR(Download(worker));
      KS_ASSIGN_OR_RETURN(download_, EndInterval(worker));
    }
    return {};
  }

  Result<Interval> EndInterval(StreamWorker& worker) {
    KS_ASSIGN_OR_RETURN(Event* const end, worker.RecordEvent());
    return Interval{std::exchange(last_event_, end), end};
  }

  bool IsCopiedToReply(const StepPlan& step, const DeliveredOutput& output) const {
    const Value& value = plan().values[step.outputs[output.index]];
    return output.delivery == Delivery::kInline && value.bytes > 0 && !value.in_reply;
  }

  bool CopiesToReply() const {
    return std::ranges::any_of(plan().steps, [&](const StepPlan& step) {
      return std::ranges::any_of(step.delivered,
                                 [&](const auto& output) { return IsCopiedToReply(step, output); });
    });
  }

  bool CopiesShared(bool outputs) const {
    return std::ranges::any_of(plan().shared, [&](const SharedValue& shared) {
      return shared.is_output == outputs && plan().values[shared.value].in_region == nullptr;
    });
  }

  // Most steps after a failed one write only bytes that are then thrown away, so they need not
  // wait. This comes before anything that would last, or that the client could see.
  Status AwaitChecks(StreamWorker& worker, size_t end) {
    const std::span unchecked = std::span(plan().steps).subspan(checked_, end - checked_);
    if (std::ranges::none_of(unchecked, &StepPlan::checks_values)) return {};
    KS_RETURN_IF_ERROR(last_event_->Wait());
    KS_RETURN_IF_ERROR(CheckErrorWords(end));
    KS_ASSIGN_OR_RETURN(last_event_, worker.RecordEvent());
    return {};
  }

  Status PrepareChange(StreamWorker& worker, size_t step) {
    KS_RETURN_IF_ERROR(AwaitChecks(worker, step));
    const StepPlan& changing = plan().steps[step];
    for (size_t i = 0; i < changing.inputs.size(); ++i) {
      if (changing.problem->op->inputs[i].in_place && changing.inputs[i] != kAbsent) {
        plan().values[changing.inputs[i]].tensor->MarkChanged();
      }
    }
    return {};
  }

  Status Launch(StreamWorker& worker, size_t index) {
    const StepPlan& step = plan().steps[index];
    const LaunchArgs args =
        Arguments(worker, index, errors_[index], reply_ ? reply_->data() : nullptr);
    Launched launched = {step.planned.get()};
    if (step.autotuning) {
      KS_ASSIGN_OR_RETURN(launched, Autotune(worker, *step.problem, *step.autotuning, args));
    }
    const PlannedKernel& planned = *launched.planned;
    const auto enqueue = [&] {
      KS_RETURN_IF_ERROR(PackWeights(index, planned, args));
      return planned.plan.launch(args).WithContext(planned.kernel->name);
    };
    KS_RETURN_IF_ERROR(plan().profile ? profile_.Observe(worker, last_event_, enqueue) : enqueue());
    KS_ASSIGN_OR_RETURN(launched.interval, EndInterval(worker));
    launched_.push_back(launched);
    return {};
  }

  // An earlier step or request may have autotuned the same problem since this one was planned.
  Result<Launched> Autotune(StreamWorker& worker, const Problem& problem,
                            const Autotuning& autotuning, const LaunchArgs& args) {
    const std::vector<PlannedKernel>& candidates = autotuning.candidates;
    if (const std::optional<std::string> known = context().autotuned.Find(autotuning.key)) {
      const auto winner = std::ranges::find(candidates, *known, NameOf);
      return Launched{winner == candidates.end() ? candidates.data() : &*winner};
    }
    const std::span eviction(scratch() + autotuning.eviction.begin,
                             scratch() + autotuning.eviction.end);
    KS_ASSIGN_OR_RETURN(const size_t winner, FindFastest(worker, candidates, args, eviction));
    KS_RETURN_IF_ERROR(ErrorWordStatus(problem, *args.error));
    context().autotuned.Insert(autotuning.key, NameOf(candidates[winner]));
    KS_ASSIGN_OR_RETURN(last_event_, worker.RecordEvent());
    return Launched{&candidates[winner], static_cast<int>(candidates.size())};
  }

  Status Download(StreamWorker& worker) {
    for (const SharedValue& shared : plan().shared) {
      const Value& value = plan().values[shared.value];
      if (!shared.is_output || value.in_region != nullptr) continue;
      KS_RETURN_IF_ERROR(
          shared.region->CopyOut(worker, shared.offset, value.address(scratch()), value.bytes));
    }
    for (const StepPlan& step : plan().steps) {
      for (const DeliveredOutput& output : step.delivered) {
        const Value& value = plan().values[step.outputs[output.index]];
        if (!IsCopiedToReply(step, output)) continue;
        KS_RETURN_IF_ERROR(worker.stream().CopyToHost(reply_->data() + output.reply_offset,
                                                      value.address(scratch()), value.bytes));
      }
    }
    return {};
  }

  // Only the first error counts: later steps saw unwritten inputs, and might quote them.
  Status CheckErrorWords(size_t end) {
    for (; checked_ < end; ++checked_) {
      const Status status = ErrorWordStatus(*plan().steps[checked_].problem, errors_[checked_]);
      KS_RETURN_IF_ERROR(plan().InStep(checked_, status));
    }
    return {};
  }

  Status CollectTimes(StreamWorker& worker) {
    KS_ASSIGN_OR_RETURN(result_.timing.upload_us, upload_.Micros());
    KS_ASSIGN_OR_RETURN(result_.timing.download_us, download_.Micros());
    for (size_t i = 0; i < plan().steps.size(); ++i) {
      const auto& [planned, candidates_timed, interval] = launched_[i];
      KS_ASSIGN_OR_RETURN(const double micros, interval.Micros());
      result_.steps.push_back({.kernel = planned->kernel,
                               .config = planned->plan.config,
                               .cost = plan().steps[i].problem->cost,
                               .kernel_us = micros,
                               .candidates_timed = candidates_timed});
      if (plan().profile) {
        KS_RETURN_IF_ERROR(profile_.Collect(worker, i, interval, result_.steps.back()));
      }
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
    const std::string& name = step.problem->op->outputs[output.index].name;
    const Value& value = plan().values[step.outputs[output.index]];
    if (value.tensor) return {name, value.tensor->info()};
    if (output.shared != kAbsent) {
      const SharedValue& shared = plan().shared[output.shared];
      return {name, SharedTensor{step.problem->output(output.index), shared.region->info().name,
                                 static_cast<uint64_t>(shared.offset)}};
    }
    PinnedBytes data;
    if (value.bytes > 0)
      data = {BytePiece(reply_->data() + output.reply_offset, value.bytes), reply_};
    return {name, InlineOutput{step.problem->output(output.index), std::move(data)}};
  }

  Callback<RunResult> done_;
  std::shared_ptr<Buffer> reply_;
  std::span<ErrorWord> errors_;
  size_t checked_ = 0;  // Steps whose error words are known to be clean.
  Event* last_event_ = nullptr;
  Interval upload_;
  std::vector<Launched> launched_;
  LaunchProfile profile_;
  Interval download_;
  RunResult result_;
};

}  // namespace

Result<std::unique_ptr<Job>> MakeRunJob(const Context& context, Caller caller, RunRequest request,
                                        Callback<RunResult> done) {
  KS_ASSIGN_OR_RETURN(RequestPlan plan, BindRequest(context, caller, request));
  KS_RETURN_IF_ERROR(PlaceRequest(context, *caller.session, request.max_inline_bytes, plan));
  KS_ASSIGN_OR_RETURN(Reservation host,
                      context.memory.ReserveHost(
                          HostBytesOf(request) + BlockBytes(plan.reply_bytes), caller.client));
  // Other work would disturb the timings of autotuning.
  const bool alone = std::ranges::any_of(
      plan.steps, [](const StepPlan& step) { return step.autotuning.has_value(); });
  return std::make_unique<RunJob>(alone ? JobKind::kExclusive : JobKind::kCompute, context,
                                  std::move(caller), std::move(plan), std::move(host),
                                  std::move(done));
}

}  // namespace kernelserve::engine
