// Runs several calls of one program as one. Their inputs are laid end to end in scratch, and each
// call's rows of the outputs are copied to where it asked for them.
#include <algorithm>
#include <bit>
#include <utility>

#include "server/engine/common/catch_exceptions.h"
#include "server/engine/plan/run_job.h"

namespace kernelserve::engine {
namespace {

// Four sizes for each doubling, so that a few dozen plans and graphs serve every total.
int64_t PaddedRows(int64_t rows) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows)) / 4);
  return RoundUp(rows, std::max<int64_t>(step, 1));
}

void AppendFirstBytes(const HostBytes& from, int64_t bytes, HostBytes& to) {
  for (const BytePiece piece : from.pieces) {
    bytes -= std::ssize(to.pieces.emplace_back(piece.first(std::min(bytes, std::ssize(piece)))));
  }
}

int64_t OutputBytes(const ProgramPlan& plan, size_t output) {
  return plan.values[plan.outputs[output].value].bytes;
}

class MergedJob final : public PlannedJob {
 public:
  MergedJob(std::vector<RunJob*> calls, int64_t rows, PlannedCall merged, Reservation host)
      : PlannedJob(JobKind::kCompute, calls[0]->context(), calls[0]->caller(), std::move(merged),
                   std::move(host)),
        calls_(std::move(calls)),
        rows_(rows) {}
  MergedJob(const MergedJob&) = delete;
  MergedJob& operator=(const MergedJob&) = delete;

  // After a failure the calls wait again, and a waiting job holds no device memory.
  ~MergedJob() override {
    if (succeeded_) return;
    for (RunJob* const each : calls_) each->DropNewTensors();
  }

  Status Acquire() override {
    for (RunJob* const each : calls_) {
      KS_RETURN_IF_ERROR(each->AcquireBindings());
      KS_RETURN_IF_ERROR(each->AllocateReply());
    }
    return PlannedJob::Acquire();
  }

  Status Execute(StreamWorker& worker) override {
    CaptureIfDue(worker);
    Round& round = round_.emplace(*this, worker);
    round.Enqueue(host(), true);
    KS_RETURN_IF_ERROR(round.Finish());
    CachePackedWeights();
    const auto lists_steps = [](const RunJob* each) { return each->call().list_steps; };
    KS_ASSIGN_OR_RETURN(RunResult whole, round.Collect(std::ranges::any_of(calls_, lists_steps)));
    KS_ASSIGN_OR_RETURN(const std::vector<Status> shared, WriteSharedOutputs(worker, whole.timing));
    whole.timing.batch_calls = std::ssize(calls_);
    whole.timing.batch_rows = rows_;
    succeeded_ = true;
    for (size_t i = 0; i < calls_.size(); ++i) {
      RunJob& each = *calls_[i];
      each.Fail(shared[i].ok() ? CatchExceptions([&] { return each.Complete(PartOf(whole, each)); })
                               : shared[i]);
    }
    return {};
  }

  Reply TakeReply() override { return nullptr; }  // Each call gives its own.

  Status DownloadMore(StreamWorker& worker) override {
    return ForEachOutput([&](size_t call, size_t index, const std::byte* from, int64_t bytes) {
      const RunJob& each = *calls_[call];
      const PlanOutput& output = each.plan().outputs[index];
      if (output.delivery == Delivery::kInline) {
        return worker.GatherDownload({each.reply()->data() + output.reply_offset, from, bytes});
      }
      if (output.delivery != Delivery::kResident) return Status();
      return worker.Gather({each.call().bindings.outputs[index].tensor->data(), from, bytes});
    });
  }

 private:
  // The padding repeats the first calls' rows. Zeros might be bad values, as a divisor's are.
  Status UploadInput(StreamWorker& worker, size_t index, std::byte* to) override {
    if (!call().program->info.inputs[index].batched) {
      return PlannedJob::UploadInput(worker, index, to);
    }
    std::byte* const end = to + call().bindings.inputs[index].spec.bytes();
    HostBytes neighbours;  // Inline inputs that lie side by side, and go in one copy.
    const auto send_neighbours = [&] {
      const HostBytes bytes = std::exchange(neighbours, {});
      return worker.GatherUpload(to - bytes.size(), bytes);
    };
    for (size_t i = 0; to < end; ++i) {
      const Binding& input = calls_[i % calls_.size()]->call().bindings.inputs[index];
      const int64_t bytes = std::min(input.spec.bytes(), end - to);
      if (input.bytes) {
        AppendFirstBytes(*input.bytes, bytes, neighbours);
      } else {
        KS_RETURN_IF_ERROR(send_neighbours());
        KS_RETURN_IF_ERROR(input.CopyIn(worker, to, bytes));
      }
      to += bytes;
    }
    return send_neighbours();
  }

  // Gives `visit` each call's part of each output, unless it is empty.
  template <typename Visit>
  Status ForEachOutput(const Visit& visit) const {
    for (size_t index = 0; index < plan().outputs.size(); ++index) {
      const std::byte* from = AddressOf(plan().outputs[index].value);
      for (size_t call = 0; call < calls_.size(); ++call) {
        const int64_t bytes = OutputBytes(calls_[call]->plan(), index);
        if (bytes > 0) KS_RETURN_IF_ERROR(visit(call, index, from, bytes));
        from += bytes;
      }
    }
    return {};
  }

  // Clients see this memory at once, so it is written only when the steps are known to have
  // succeeded. Returns each call's own status, since a region may have shrunk.
  Result<std::vector<Status>> WriteSharedOutputs(StreamWorker& worker, Timing& timing) const {
    std::vector<Status> statuses(calls_.size());
    Interval interval;
    KS_RETURN_IF_ERROR(ForEachOutput(
        [&](size_t call, size_t index, const std::byte* from, int64_t bytes) -> Status {
          const Binding& output = calls_[call]->call().bindings.outputs[index];
          if (!output.region || !statuses[call].ok()) return {};
          if (interval.begin == nullptr) {
            KS_ASSIGN_OR_RETURN(interval.begin, worker.RecordEvent());
          }
          statuses[call] =
              output.region->CopyOut(worker, static_cast<int64_t>(output.offset), from, bytes);
          return {};
        }));
    if (interval.begin == nullptr) return statuses;
    KS_ASSIGN_OR_RETURN(interval.end, worker.RecordEvent());
    KS_RETURN_IF_ERROR(interval.end->Wait());
    KS_ASSIGN_OR_RETURN(const double micros, interval.Micros());
    timing.download_us += micros;
    return statuses;
  }

  static RunResult PartOf(const RunResult& whole, const RunJob& each) {
    RunResult part = {.timing = whole.timing, .replayed = whole.replayed};
    if (each.call().list_steps) part.steps = whole.steps;
    each.AddOutputs(each.reply(), part);
    return part;
  }

  const std::vector<RunJob*> calls_;
  const int64_t rows_;  // Without the padding.
  std::optional<Round> round_;
  bool succeeded_ = false;
};

// The row rules promise this, but a caller's bytes should not rest on a promise alone.
Status CheckOutputsDivide(const ProgramPlan& merged, const ProgramPlan& own) {
  for (size_t i = 0; i < merged.outputs.size(); ++i) {
    if (OutputBytes(merged, i) * own.batch_rows == OutputBytes(own, i) * merged.batch_rows)
      continue;
    return Internal("output ", Quote(own.outputs[i].name), " does not grow with the batch");
  }
  return {};
}

}  // namespace

Result<std::unique_ptr<Job>> MakeMergedJob(std::vector<RunJob*> calls) {
  const Context& context = calls[0]->context();
  int64_t rows = 0;
  for (const RunJob* each : calls) rows += each->plan().batch_rows;
  KS_ASSIGN_OR_RETURN(PlannedCall merged, PlanMerged(context, calls[0]->call(), PaddedRows(rows)));
  for (const RunJob* each : calls)
    KS_RETURN_IF_ERROR(CheckOutputsDivide(*merged.plan, each->plan()));
  KS_ASSIGN_OR_RETURN(
      Reservation host,
      context.memory.ReserveHost(merged.host_bytes + BlockBytes(merged.plan->reply_bytes), {}));
  return std::make_unique<MergedJob>(std::move(calls), rows, std::move(merged), std::move(host));
}

}  // namespace kernelserve::engine
