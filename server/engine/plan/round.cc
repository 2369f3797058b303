#include "server/engine/plan/round.h"

#include <algorithm>
#include <utility>

#include "server/engine/plan/autotune.h"

namespace kernelserve::engine {
namespace {

constexpr int64_t kWordBytes = sizeof(ErrorWord);

}  // namespace

void Round::Enqueue(Reservation& host, bool uploads, const Round* ahead_of) {
  status_ = CatchExceptions([&] { return EnqueueAll(host, uploads, ahead_of); });
}

Status Round::EnqueueAll(Reservation& host, bool uploads, const Round* ahead_of) {
  if (!reply_) {
    KS_ASSIGN_OR_RETURN(Buffer reply,
                        job_.context().memory.AllocatePinned(host, plan_.reply_bytes));
    reply_ = std::make_shared<Buffer>(std::move(reply));
  }
  if (!plan_.words.offset)
    std::uninitialized_fill_n(host_words(), plan_.words.count(), ErrorWord());
  if (ahead_of != nullptr) {
    last_event_ = ahead_of->last_event_;
  } else {
    KS_ASSIGN_OR_RETURN(last_event_, worker_.RecordEvent());
  }
  if (uploads) {
    KS_ASSIGN_OR_RETURN(const bool uploaded, job_.Upload(worker_));
    if (uploaded) {
      KS_ASSIGN_OR_RETURN(upload_, EndInterval());
    }
  }
  kernels_.begin = last_event_;
  KS_RETURN_IF_ERROR(LaunchSteps());
  // Each event leaves the device idle for a moment, so a loop's round has one only.
  if (!times_steps() && !plan_.loop) KS_RETURN_IF_ERROR(EndInterval().status());
  kernels_.end = last_event_;
  KS_ASSIGN_OR_RETURN(const bool downloaded, Download());
  if (!downloaded) return {};
  KS_ASSIGN_OR_RETURN(download_, EndInterval());
  if (plan_.loop) kernels_.end = std::exchange(download_, {}).end;
  return {};
}

Result<Interval> Round::EndInterval() {
  KS_ASSIGN_OR_RETURN(Event* const end, worker_.RecordEvent());
  return Interval{std::exchange(last_event_, end), end};
}

Status Round::LaunchSteps() {
  if (Graph* const graph = job_.graph()) {
    steps_begun_ = plan_.steps.size();
    return graph->Launch(worker_.stream());
  }
  launched_.reserve(plan_.steps.size());
  for (size_t i = 0; i < plan_.steps.size(); ++i) KS_RETURN_IF_ERROR(LaunchStep(i));
  return {};
}

Status Round::LaunchStep(size_t index) {
  const StepPlan& step = plan_.steps[index];
  if (WaitsForHost(step)) KS_RETURN_IF_ERROR(AwaitChecks(index));
  steps_begun_ = index + 1;
  const LaunchArgs args = job_.Arguments(worker_, index, reply());
  Launched launched = {step.planned.get()};
  if (step.autotuning) {
    KS_ASSIGN_OR_RETURN(launched, Autotune(index, *step.autotuning, args));
  }
  const auto enqueue = [&] { return job_.Launch(index, *launched.planned, args); };
  KS_RETURN_IF_ERROR(plan_.InStep(
      index, plan_.profile ? profile_.Observe(worker_, last_event_, enqueue) : enqueue()));
  if (times_steps() && !step.is_view) {
    KS_ASSIGN_OR_RETURN(launched.interval, EndInterval());
  }
  launched_.push_back(launched);
  return {};
}

// An earlier step or request may have autotuned the same problem since this one was planned.
Result<Round::Launched> Round::Autotune(size_t index, const Autotuning& autotuning,
                                        const LaunchArgs& args) {
  const std::vector<PlannedKernel>& candidates = autotuning.candidates;
  AutotuneCache& winners = job_.context().autotuned;
  if (const std::optional<std::string> known = winners.Find(autotuning.key)) {
    const auto winner = std::ranges::find(candidates, *known, NameOf);
    return Launched{winner == candidates.end() ? candidates.data() : &*winner};
  }
  const std::span eviction(job_.scratch() + autotuning.eviction.begin,
                           job_.scratch() + autotuning.eviction.end);
  const Result<size_t> winner = FindFastest(worker_, candidates, args, eviction);
  KS_RETURN_IF_ERROR(plan_.InStep(index, winner.status()));
  KS_RETURN_IF_ERROR(AwaitChecks(index + 1));
  winners.Insert(autotuning.key, NameOf(candidates[*winner]));
  KS_ASSIGN_OR_RETURN(last_event_, worker_.RecordEvent());
  return Launched{&candidates[*winner], static_cast<int>(candidates.size())};
}

// Returns whether there was anything to do.
Result<bool> Round::Download() {
  bool any = plan_.words.offset.has_value();
  for (size_t i = 0; i < plan_.outputs.size(); ++i) {
    const PlanOutput& output = plan_.outputs[i];
    const Binding& binding = job_.call().bindings.outputs[i];
    const Value& value = plan_.values[output.value];
    if (value.place != Place::kScratch || value.bytes == 0) continue;
    any = true;
    const std::byte* const from = job_.scratch() + value.offset;
    if (output.delivery == Delivery::kInline) {
      KS_RETURN_IF_ERROR(
          worker_.GatherDownload({reply() + output.reply_offset, from, value.bytes}));
    } else if (output.delivery == Delivery::kResident) {
      KS_RETURN_IF_ERROR(worker_.Gather({binding.tensor->data(), from, value.bytes}));
    } else if (output.delivery == Delivery::kShared) {
      KS_RETURN_IF_ERROR(AwaitChecks(plan_.steps.size()));
      KS_RETURN_IF_ERROR(binding.region->CopyOut(worker_, static_cast<int64_t>(binding.offset),
                                                 from, value.bytes));
    }
  }
  KS_RETURN_IF_ERROR(job_.DownloadMore(worker_));
  if (plan_.loop) KS_RETURN_IF_ERROR(PrepareNextRound(*plan_.loop));
  KS_RETURN_IF_ERROR(FetchWords(plan_.words.count()));
  return any;
}

// The error words need no clearing, since a round that leaves one set is the last.
Status Round::PrepareNextRound(const LoopPlan& loop) {
  for (const auto& [input, from] : loop.carries) {
    KS_RETURN_IF_ERROR(worker_.Gather(
        {job_.AddressOf(plan_.inputs[input]), job_.AddressOf(from), plan_.values[from].bytes}));
  }
  const ErrorWords& words = plan_.words;
  ErrorWord* const first = job_.ErrorWordsFor(reply());
  KS_RETURN_IF_ERROR(worker_.Gather(
      {first - words.gates, first + words.spare() - words.tail, words.tail * kWordBytes}));
  if (loop.stop == kAbsent) return {};
  const std::byte* const flags = job_.AddressOf(loop.stop);
  if (words.gates > 0) KS_RETURN_IF_ERROR(worker_.Gather({&first[-1].code, flags, 1}));
  return worker_.GatherDownload(
      {reply() + loop.stop_reply_offset, flags, plan_.values[loop.stop].bytes});
}

// Enqueues what has been gathered, with the copy of the unchecked words before `end`.
Status Round::FetchWords(size_t end) {
  if (plan_.words.offset) {
    KS_RETURN_IF_ERROR(worker_.GatherDownload(
        {host_words() + checked_words_, job_.ErrorWordsFor(reply()) + checked_words_,
         static_cast<int64_t>(end - checked_words_) * kWordBytes}));
  }
  return worker_.Flush();
}

// Most steps after a failed one write only bytes that are then thrown away, or skip their work by
// themselves. This comes before anything else that would last, or that the client could see.
Status Round::AwaitChecks(size_t end_step) {
  const std::vector<int>& steps = plan_.words.steps;
  const auto unchecked = steps.begin() + static_cast<ptrdiff_t>(checked_words_);
  const auto end = std::lower_bound(unchecked, steps.end(), static_cast<int>(end_step));
  if (unchecked == end) return {};
  KS_RETURN_IF_ERROR(FetchWords(end - steps.begin()));
  KS_RETURN_IF_ERROR(worker_.Synchronize());
  KS_RETURN_IF_ERROR(CheckWords(end - steps.begin()));
  KS_ASSIGN_OR_RETURN(last_event_, worker_.RecordEvent());
  return {};
}

// Only the first error counts: later steps saw unwritten inputs, and might quote them.
Status Round::CheckWords(size_t end) {
  for (; checked_words_ < end; ++checked_words_) {
    const ErrorWord& word = host_words()[checked_words_];
    if (word.code == 0) continue;
    if (checked_words_ == plan_.words.steps.size()) {
      return Internal("a kernel reported error ", word.code, ", but its operator describes none");
    }
    const int step = plan_.words.steps[checked_words_];
    steps_begun_ = step + 1;
    return plan_.InStep(step, ErrorWordStatus(*plan_.steps[step].problem, word));
  }
  return {};
}

Status Round::Finish() {
  if (status_.ok()) {
    status_ = CatchExceptions([&] {
      KS_RETURN_IF_ERROR(last_event_->Wait());
      return CheckWords(plan_.words.count());
    });
  }
  for (const auto& [step, index] : plan_.changes) {
    if (std::cmp_greater_equal(step, steps_begun_)) break;
    const Value& value = plan_.values[index];
    (value.tensor ? value.tensor : job_.call().bindings.inputs[value.index].tensor)->MarkChanged();
  }
  return status_;
}

bool Round::stops_loop() const {
  if (!plan_.loop || plan_.loop->stop == kAbsent) return false;
  const std::span flags(reply() + plan_.loop->stop_reply_offset,
                        plan_.values[plan_.loop->stop].bytes);
  return std::ranges::find(flags, std::byte{0}) == flags.end();
}

Result<RunResult> Round::Collect(bool list_steps) {
  RunResult result = {.replayed = job_.graph() != nullptr};
  KS_ASSIGN_OR_RETURN(result.timing.upload_us, upload_.Micros());
  KS_ASSIGN_OR_RETURN(result.timing.download_us, download_.Micros());
  if (!times_steps()) {
    KS_ASSIGN_OR_RETURN(result.timing.kernel_us, kernels_.Micros());
  }
  if (times_steps() || list_steps) KS_RETURN_IF_ERROR(CollectSteps(result));
  job_.AddOutputs(reply_, result);
  return result;
}

Status Round::CollectSteps(RunResult& result) {
  result.steps.reserve(plan_.steps.size());
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const StepPlan& step = plan_.steps[i];
    const auto [planned, candidates_timed, interval] =
        launched_.empty() ? Launched{step.planned.get()} : launched_[i];
    KS_ASSIGN_OR_RETURN(const double micros, interval.Micros());
    result.steps.push_back({.kernel = planned->kernel,
                            .config = planned->plan.config,
                            .cost = step.is_view ? Cost() : step.problem->cost,
                            .kernel_us = micros,
                            .candidates_timed = candidates_timed,
                            .label = step.label});
    if (plan_.profile && !step.is_view) {
      KS_RETURN_IF_ERROR(profile_.Collect(worker_, i, interval, result.steps.back()));
    }
    result.timing.kernel_us += micros;
  }
  return {};
}

}  // namespace kernelserve::engine
