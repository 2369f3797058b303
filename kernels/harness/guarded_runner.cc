#include "kernels/harness/guarded_runner.h"

#include <algorithm>
#include <array>

namespace kernelserve {
namespace {

constexpr int64_t kGuardBytes = 16384;
constexpr int kMaxResults = kMaxOutputs + kMaxInputs;

// 0xFF is NaN in every floating dtype, and -1 as an integer. 0x7F is NaN or close to the maximum.
constexpr uint8_t kNaNBytes = 0xFF;
uint8_t PoisonOf(int run) { return run % 2 == 0 ? kNaNBytes : 0x7F; }

}  // namespace

struct GuardedRunner::Findings {
  Difference inputs;
  Difference packed;
  std::array<Difference, kMaxResults> results;
  std::array<Difference, kMaxResults + 3> guards;  // Before each scratch buffer, and at the end.
};

void GuardedRunner::Arena::Clear() {
  buffers.clear();
  bytes = kGuardBytes;
}

void GuardedRunner::Arena::Add(std::string name, int64_t size) {
  buffers.push_back({std::move(name), bytes, size});
  // No more alignment than kernels are promised, so that one that assumes more is caught.
  bytes += RoundUp(size, kAlignment) + kGuardBytes + kAlignment;
}

Status GuardedRunner::Arena::Reserve(Device& device, int64_t copy_bytes) {
  const int64_t needed = bytes + copy_bytes;
  if (needed <= capacity) return {};
  memory.reset();
  capacity = 0;
  const int64_t rounded = RoundUp(needed, int64_t{16} << 20);
  KS_ASSIGN_OR_RETURN(const int64_t free, device.FreeBytes());
  if (rounded > free) {
    return ResourceExhausted("needs ", rounded >> 20, " MiB more on ", device.info().id,
                             ", which has ", free >> 20, " MiB free");
  }
  KS_ASSIGN_OR_RETURN(memory, device.Allocate(rounded));
  capacity = rounded;
  return {};
}

std::string GuardedRunner::Arena::Locate(int64_t offset) const {
  for (const Buffer& buffer : buffers) {
    const int64_t past = offset - buffer.offset - buffer.bytes;
    if (offset < buffer.offset) {
      return StrCat("the guard ", buffer.offset - offset, " bytes before ", buffer.name);
    }
    if (past < 0) return StrCat("byte ", offset - buffer.offset, " of ", buffer.name);
    if (past < kGuardBytes / 2 || &buffer == &buffers.back()) {
      return StrCat("the guard ", past, " bytes past the end of ", buffer.name);
    }
  }
  return "the guard";
}

Result<std::unique_ptr<GuardedRunner>> GuardedRunner::Create(Device& device) {
  std::unique_ptr<GuardedRunner> runner(new GuardedRunner(device));
  KS_ASSIGN_OR_RETURN(runner->findings_, device.Allocate(sizeof(Findings)));
  KS_ASSIGN_OR_RETURN(runner->error_word_, device.AllocatePinned(sizeof(ErrorWord)));
  KS_ASSIGN_OR_RETURN(runner->stream_, device.CreateStream());
  return runner;
}

Status GuardedRunner::Load(const HostCall& call) {
  problem_ = call.problem;
  results_ = ResultsOf(problem_);
  inputs_.Clear();
  input_offsets_.assign(problem_.inputs.size(), 0);
  for (int i = 0; i < std::ssize(problem_.inputs); ++i) {
    if (!problem_.has_input(i)) continue;
    inputs_.Add(StrCat("input '", problem_.op->inputs[i].name, "'"), problem_.input(i).bytes());
    input_offsets_[i] = inputs_.buffers.back().offset;
  }
  KS_RETURN_IF_ERROR(inputs_.Reserve(device_, inputs_.bytes));
  KS_RETURN_IF_ERROR(stream_->FillBytes(inputs_.copy_at(0), kNaNBytes, inputs_.bytes));
  for (int i = 0; i < std::ssize(problem_.inputs); ++i) {
    if (!problem_.has_input(i)) continue;
    KS_RETURN_IF_ERROR(stream_->CopyToDevice(inputs_.copy_at(input_offsets_[i]), call.inputs[i],
                                             problem_.input(i).bytes()));
  }
  return stream_->Synchronize();
}

Status GuardedRunner::LayOutScratch(const Plan& plan) {
  scratch_.Clear();
  for (const ResultDef& result : results_) {
    scratch_.Add(StrCat("'", result.name, "'"), result.spec.bytes());
  }
  scratch_.Add("the packed weights", plan.packing ? plan.packing->bytes : 0);
  scratch_.Add("the workspace", plan.workspace_bytes);
  return scratch_.Reserve(device_, workspace().offset);
}

LaunchArgs GuardedRunner::Arguments() const {
  LaunchArgs args = {.stream = stream_.get(),
                     .workspace = scratch_.at(workspace().offset),
                     .packed = scratch_.at(packed().offset),
                     .error = static_cast<ErrorWord*>(error_word_.get())};
  for (int i = 0; i < std::ssize(problem_.inputs); ++i) {
    if (problem_.has_input(i)) args.inputs[i] = inputs_.at(input_offsets_[i]);
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    const ResultDef& result = results_[i];
    void*& pointer = result.in_place ? args.inputs[result.index] : args.outputs[result.index];
    pointer = scratch_.at(scratch_.buffers[i].offset);
  }
  return args;
}

// Gives `pack` only what it has declared, and keeps a copy: a launch may not change the result.
Status GuardedRunner::Pack(const Packing& packing, const LaunchArgs& args) {
  LaunchArgs declared = {.stream = args.stream, .packed = args.packed, .error = args.error};
  for (const int input : packing.inputs) declared.inputs.at(input) = args.inputs.at(input);
  KS_RETURN_IF_ERROR(packing.pack(declared).WithContext("packing"));
  return stream_->CopyOnDevice(scratch_.copy_at(packed().offset), args.packed, packing.bytes);
}

Status GuardedRunner::RestoreChanged(const LaunchArgs& args) {
  for (const ResultDef& result : results_) {
    if (!result.in_place) continue;
    KS_RETURN_IF_ERROR(stream_->CopyOnDevice(args.inputs[result.index],
                                             inputs_.copy_at(input_offsets_[result.index]),
                                             result.spec.bytes()));
  }
  return {};
}

// Launches once more, as if an earlier step had failed.
Status GuardedRunner::CheckSkip(const Plan& plan, RunReport& report) {
  struct Found {
    ErrorWord earlier = {.code = 1};
    ErrorWord own = {};
    Difference changed = {};
  } found;
  if (!skip_findings_) {
    KS_ASSIGN_OR_RETURN(skip_findings_, device_.Allocate(sizeof(found)));
  }
  auto* const on_device = static_cast<Found*>(skip_findings_.get());
  LaunchArgs args = Arguments();
  args.earlier = {&on_device->earlier, 1};
  args.error = &on_device->own;
  const auto enqueue = [&] {
    KS_RETURN_IF_ERROR(stream_->CopyToDevice(on_device, &found, sizeof(found)));
    KS_RETURN_IF_ERROR(RestoreChanged(args));
    KS_RETURN_IF_ERROR(plan.launch(args));
    for (const ResultDef& result : results_) {
      if (!result.in_place) continue;
      KS_RETURN_IF_ERROR(
          Compare(device_.info().backend, *stream_,
                  {static_cast<std::byte*>(args.inputs[result.index]), result.spec.bytes(),
                   inputs_.copy_at(input_offsets_[result.index]), 0, &on_device->changed}));
    }
    return stream_->CopyToHost(&found, on_device, sizeof(found));
  };
  const Status enqueued = enqueue();
  KS_RETURN_IF_ERROR(stream_->Synchronize());
  KS_RETURN_IF_ERROR(enqueued);
  if (found.changed.bytes != 0 || found.own.code != kSkipped) {
    report.faults.emplace_back("did not skip its work and say so after an earlier step's error");
  }
  return {};
}

Status GuardedRunner::RunOnce(const Plan& plan, int run) {
  const LaunchArgs args = Arguments();
  KS_RETURN_IF_ERROR(stream_->FillBytes(scratch_.at(0), PoisonOf(run), scratch_.bytes));
  KS_RETURN_IF_ERROR(RestoreChanged(args));
  if (plan.packing) KS_RETURN_IF_ERROR(Pack(*plan.packing, args));
  KS_RETURN_IF_ERROR(plan.launch(args));
  if (run == 0) {
    KS_RETURN_IF_ERROR(stream_->CopyOnDevice(scratch_.copy_at(0), scratch_.at(0), packed().offset));
  }
  return CompareAfter(run);
}

Status GuardedRunner::CompareAfter(int run) {
  const auto compare = [&](const Comparison& comparison) {
    return comparison.bytes == 0 ? Status() : Compare(device_.info().backend, *stream_, comparison);
  };
  const auto compare_with_copy = [&](const Buffer& buffer, Difference& difference) {
    return compare({scratch_.at(buffer.offset), buffer.bytes, scratch_.copy_at(buffer.offset), 0,
                    &difference});
  };
  const std::vector<Buffer>& buffers = scratch_.buffers;
  int64_t guard = 0;
  for (size_t i = 0; i <= buffers.size(); ++i) {
    const int64_t end = i < buffers.size() ? buffers[i].offset : scratch_.bytes;
    KS_RETURN_IF_ERROR(
        compare({scratch_.at(guard), end - guard, nullptr, PoisonOf(run), &findings()->guards[i]}));
    if (i < buffers.size()) guard = end + buffers[i].bytes;
  }
  for (size_t i = 0; run > 0 && i < results_.size(); ++i) {
    if (varying_.contains(results_[i].name)) continue;
    KS_RETURN_IF_ERROR(compare_with_copy(buffers[i], findings()->results[i]));
  }
  KS_RETURN_IF_ERROR(compare_with_copy(packed(), findings()->packed));
  return compare({inputs_.at(0), inputs_.bytes, inputs_.copy_at(0), 0, &findings()->inputs});
}

Result<std::string> GuardedRunner::DescribeUnstable(int result, const Difference& difference,
                                                    int last_run) {
  const ResultDef& def = results_[result];
  const int64_t offset = scratch_.buffers[result].offset + difference.first();
  uint8_t first = 0;
  uint8_t last = 0;
  KS_RETURN_IF_ERROR(stream_->CopyToHost(&first, scratch_.copy_at(offset), 1));
  KS_RETURN_IF_ERROR(stream_->CopyToHost(&last, scratch_.at(offset), 1));
  KS_RETURN_IF_ERROR(stream_->Synchronize());
  const bool unwritten = last_run == 1 && first == PoisonOf(0) && last == PoisonOf(1);
  return StrCat(ElementName(def, difference.first() / SizeOf(def.spec.dtype)),
                unwritten ? " is not written" : " differs between runs", " (the first of ",
                difference.bytes, " differing bytes in ", last_run + 1, " runs)");
}

Status GuardedRunner::RunRange(const Plan& plan, int first, int end, RunReport& report) {
  Status launched;
  for (int run = first; run < end && launched.ok(); ++run) launched = RunOnce(plan, run);
  Findings found = {};
  KS_RETURN_IF_ERROR(stream_->CopyToHost(&found, findings(), sizeof(found)));
  KS_RETURN_IF_ERROR(stream_->Synchronize());
  KS_RETURN_IF_ERROR(launched);

  const auto note = [&](const Difference& difference, const Arena& arena, int64_t base) {
    if (difference.bytes == 0) return;
    report.faults.push_back(StrCat("overwrote ", difference.bytes, " bytes, starting at ",
                                   arena.Locate(base + difference.first())));
  };
  note(found.inputs, inputs_, 0);
  note(found.packed, scratch_, packed().offset);
  note(found.guards[0], scratch_, 0);
  for (size_t i = 0; i < scratch_.buffers.size(); ++i) {
    note(found.guards[i + 1], scratch_, scratch_.buffers[i].offset + scratch_.buffers[i].bytes);
  }
  for (int i = 0; i < std::ssize(results_); ++i) {
    if (found.results[i].bytes == 0) continue;
    KS_ASSIGN_OR_RETURN(std::string fault, DescribeUnstable(i, found.results[i], end - 1));
    report.faults.push_back(std::move(fault));
  }
  report.reported = ErrorWordStatus(problem_, *static_cast<ErrorWord*>(error_word_.get()));
  return {};
}

Result<RunReport> GuardedRunner::Run(const Plan& plan, int repeats, std::set<std::string> varying) {
  varying_ = std::move(varying);
  KS_RETURN_IF_ERROR(LayOutScratch(plan));
  *static_cast<ErrorWord*>(error_word_.get()) = {};
  KS_RETURN_IF_ERROR(stream_->FillBytes(findings(), 0, sizeof(Findings)));
  KS_RETURN_IF_ERROR(stream_->CopyOnDevice(inputs_.at(0), inputs_.copy_at(0), inputs_.bytes));
  RunReport report;
  int done = 0;
  // The first run shows a reported error, and the second an unwritten byte. The rest need no wait.
  for (const int end : {1, std::min(repeats, 2), repeats}) {
    if (end <= done || !report.faults.empty() || !report.reported.ok()) continue;
    KS_RETURN_IF_ERROR(RunRange(plan, done, end, report));
    done = end;
  }
  const auto is_empty = [](const auto& input) { return input && input->elements() == 0; };
  if (plan.skips_after_error && std::ranges::any_of(results_, &ResultDef::in_place) &&
      std::ranges::none_of(problem_.inputs, is_empty)) {
    KS_RETURN_IF_ERROR(CheckSkip(plan, report));
  }
  return report;
}

Status GuardedRunner::FetchRows(int result, std::span<const int64_t> rows, std::byte* host) {
  const TensorSpec& spec = results_[result].spec;
  const int64_t row_bytes = RowLength(spec) * SizeOf(spec.dtype);
  const std::byte* source = scratch_.copy_at(scratch_.buffers[result].offset);
  for (int64_t begin = 0, end = 0; begin < std::ssize(rows); begin = end) {
    while (end < std::ssize(rows) && rows[end] - rows[begin] == end - begin) ++end;
    KS_RETURN_IF_ERROR(stream_->CopyToHost(
        host + begin * row_bytes, source + rows[begin] * row_bytes, (end - begin) * row_bytes));
  }
  return stream_->Synchronize();
}

}  // namespace kernelserve
