// Times one step while nothing else runs on the device.
#include <algorithm>

#include "server/engine/plan/launch_timing.h"
#include "server/engine/plan/planned_job.h"

namespace kernelserve::engine {
namespace {

// Between batches of runs the job notices errors and cancellation.
constexpr int64_t kBatch = 16;

struct Schedule {
  int64_t warmups = 0;
  int64_t samples = 0;
  ByteRange eviction;  // In scratch. Writing it pushes the inputs out of the device's cache.
};

class BenchmarkJob final : public PlannedJob {
 public:
  BenchmarkJob(const Context& context, Caller caller, PlannedCall call, Reservation host,
               const Schedule& schedule, Callback<BenchmarkResult> done)
      : PlannedJob(JobKind::kExclusive, context, std::move(caller), std::move(call),
                   std::move(host)),
        schedule_(schedule),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& worker) override {
    const StepPlan& step = plan().steps[0];
    KS_ASSIGN_OR_RETURN(words_, context().memory.AllocatePinned(host(), plan().reply_bytes));
    KS_RETURN_IF_ERROR(Upload(worker).status());
    const LaunchArgs args = Arguments(worker, 0, words_.data());
    const ErrorWord& error = *std::construct_at(args.error);
    KS_RETURN_IF_ERROR(PackWeights(0, *step.planned, args));
    const std::span eviction(scratch() + schedule_.eviction.begin,
                             scratch() + schedule_.eviction.end);
    result_ = {step.planned->kernel, step.planned->plan.config, step.problem->cost,
               step.planned->plan.workspace_bytes};
    std::vector<double>& times = result_.samples_us;
    const int64_t runs = schedule_.warmups + schedule_.samples;
    while (std::ssize(times) < runs) {
      KS_RETURN_IF_ERROR(TimeRuns(worker, *step.planned, args, eviction,
                                  std::min(kBatch, runs - std::ssize(times)), times));
      KS_RETURN_IF_ERROR(ErrorWordStatus(*step.problem, error));
      KS_RETURN_IF_ERROR(caller().StillWaiting());
    }
    times.erase(times.begin(), times.begin() + schedule_.warmups);
    result_.median_us = Median(times);
    CachePackedWeights();
    return {};
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::move(result_)); }

 private:
  const Schedule schedule_;
  Callback<BenchmarkResult> done_;
  Buffer words_;
  BenchmarkResult result_;
};

Status CheckRuns(std::string_view name, int64_t runs, int least, int most) {
  if (runs >= least && runs <= most) return {};
  return InvalidArgument(name, " is ", runs, "; expected ", least, " to ", most);
}

}  // namespace

Result<std::unique_ptr<Job>> MakeBenchmarkJob(const Context& context, Caller caller,
                                              BenchmarkRequest request,
                                              Callback<BenchmarkResult> done) {
  KS_RETURN_IF_ERROR(CheckRuns("warmups", request.warmups, 0, context.limits.benchmark_runs));
  KS_RETURN_IF_ERROR(CheckRuns("samples", request.samples, 1, context.limits.benchmark_runs));
  RunRequest run = {.steps = {std::move(request.step)},
                    .payloads = std::move(request.payloads),
                    .overhead_bytes = request.overhead_bytes};
  std::vector<OutputRequest>& outputs = run.steps[0].outputs;
  outputs.emplace_back();
  for (OutputRequest& output : outputs) output.delivery = Delivery::kDiscard;
  PlannedCall call;
  KS_ASSIGN_OR_RETURN(ProgramPlan plan, CheckRequest(context, caller, run, call.bindings));
  // It times the kernel, even where a request would need none.
  for (const int value : plan.steps[0].outputs) {
    if (value != kAbsent) plan.values[value].is_output = true;
  }
  KS_RETURN_IF_ERROR(PlacePlan(context, call.bindings, 0, plan));

  const int64_t eviction_bytes = request.warm_cache ? 0 : EvictionBytes(context.device);
  const Schedule schedule = {
      request.warmups, request.samples, {plan.scratch_bytes, plan.scratch_bytes + eviction_bytes}};
  plan.scratch_bytes += eviction_bytes;
  if (!request.warm_cache) plan.estimated_seconds += EvictionSeconds(context.device);
  plan.estimated_seconds *= static_cast<double>(request.warmups + request.samples);
  plan.estimated_seconds += plan.fill_seconds;
  KS_RETURN_IF_ERROR(CheckEstimate(context.limits, plan.estimated_seconds));
  KS_ASSIGN_OR_RETURN(
      Reservation host,
      context.memory.ReserveHost(HostBytesOf(run) + BlockBytes(plan.reply_bytes), caller.client));
  call.plan = std::make_shared<const ProgramPlan>(std::move(plan));
  return std::make_unique<BenchmarkJob>(context, std::move(caller), std::move(call),
                                        std::move(host), schedule, std::move(done));
}

}  // namespace kernelserve::engine
