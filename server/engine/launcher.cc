#include "server/engine/launcher.h"

#include <algorithm>
#include <bit>

namespace kernelserve::engine {
namespace {

constexpr int kWatchedWords = 1 << 18;
// Below these, letting other threads in would cost a call more than it gives them.
constexpr double kBriefSeconds = 5e-6;
constexpr size_t kFewSteps = 8;

int SizeClass(int words) { return std::bit_width(static_cast<unsigned>(words - 1)); }

bool AnySet(const ProgramPlan& plan, const ErrorWord* words) {
  return std::any_of(words, words + plan.words.spare(),
                     [](const volatile ErrorWord& word) { return word.code != 0; });
}

// Only the first error counts, since later steps saw unwritten inputs. It clears the words.
Status TakeError(const ProgramPlan& plan, ErrorWord* words) {
  Status status;
  for (int i = 0; i < plan.words.spare() && status.ok(); ++i) {
    if (words[i].code == 0) continue;
    const int step = plan.words.steps[i];
    status = plan.InStep(step, ErrorWordStatus(*plan.steps[step].problem, words[i]));
  }
  std::fill_n(words, plan.words.count(), ErrorWord());
  return status;
}

ProgramPlan OnlyProblems(const ProgramPlan& plan) {
  ProgramPlan copy = {.words = plan.words};
  for (const StepPlan& step : plan.steps) {
    copy.steps.push_back({.cached = step.cached, .problem = step.problem, .label = step.label});
  }
  return copy;
}

const std::shared_ptr<Tensor>& TensorOf(const Value& value, const Bindings& bindings) {
  return value.place == Place::kInput ? bindings.inputs[value.index].tensor : value.tensor;
}

std::optional<Contents> ContentsOfValue(const Value& value, const Bindings& bindings,
                                        Framework& framework) {
  if (value.changed()) return std::nullopt;
  if (const std::shared_ptr<Tensor>& tensor = TensorOf(value, bindings)) {
    return Contents{tensor->id(), tensor->version(), tensor};
  }
  return value.place == Place::kInput ? framework.ContentsOf(value.index) : std::nullopt;
}

}  // namespace

Result<ProgramPlan> PlanInPlace(const Context& context, const Program& program,
                                std::span<const Binding> inputs, std::span<const int> outputs) {
  std::vector<ChosenOutput> chosen;
  for (const int index : outputs) chosen.push_back({index, Delivery::kResident});
  KS_ASSIGN_OR_RETURN(ProgramPlan plan, CheckProgram(context, program, inputs, chosen));
  plan.is_stored = false;  // It will have no graph of ours, so nothing need pass through scratch.
  const Bindings bindings = {{inputs.begin(), inputs.end()}, std::vector<Binding>(outputs.size())};
  KS_RETURN_IF_ERROR(PlacePlan(context, bindings, 0, plan));
  return plan;
}

bool RunsWithoutHost(const ProgramPlan& plan) {
  const size_t first_fallible = plan.words.steps.empty() ? plan.steps.size() : plan.words.steps[0];
  const size_t safe = std::min(first_fallible + 1, plan.steps.size());
  return !plan.autotunes && std::ranges::none_of(std::span(plan.steps).subspan(safe), WaitsForHost);
}

Result<std::unique_ptr<Launcher>> Launcher::Create(Device& device, bool is_immediate) {
  std::unique_ptr<Launcher> launcher(new Launcher(device, is_immediate));
  KS_ASSIGN_OR_RETURN(launcher->words_, device.AllocatePinned(kWatchedWords * sizeof(ErrorWord)));
  new (launcher->words_.get()) ErrorWord;
  return launcher;
}

Status Launcher::Launch(const std::shared_ptr<const ProgramPlan>& plan, const Bindings& bindings,
                        Framework& framework, std::vector<double>& micros) {
  KS_RETURN_IF_ERROR(Check(framework));
  Pending call = {plan};
  bool has_tensors = std::ranges::any_of(plan->values, [](const Value& v) { return !!v.tensor; });
  for (const Binding& input : bindings.inputs) {
    if (input.tensor) call.tensors.push_back(input.tensor);
  }
  has_tensors |= !call.tensors.empty();
  const bool may_fail = !plan->words.steps.empty();
  const bool outlasts_call = !is_immediate_ && (may_fail || has_tensors);
  const bool is_captured = outlasts_call && framework.IsCapturing();

  const Memory scratch =
      plan->scratch_bytes > 0 ? framework.Allocate(plan->scratch_bytes) : nullptr;
  std::vector<StepPacking> packings = FindPackings(*plan, bindings, framework);
  Stream& stream = framework.stream();
  auto* words = static_cast<ErrorWord*>(words_.get());
  if (may_fail) {
    KS_ASSIGN_OR_RETURN(words, WordsFor(call, is_captured, framework));
  }
  void* const block = scratch ? scratch.get() : words_.get();  // A workspace is never null.
  const Addresses addresses = {*plan, bindings, static_cast<std::byte*>(block),
                               reinterpret_cast<std::byte*>(words)};
  const auto enqueue = [&] { return Enqueue(addresses, packings, stream, micros); };
  const bool is_long =
      is_immediate_ ? plan->estimated_seconds > kBriefSeconds : plan->steps.size() > kFewSteps;
  const Status launched = is_long ? framework.Unlocked(enqueue) : enqueue();

  for (const auto& [step, value] : plan->changes) {
    TensorOf(plan->values[value], bindings)->MarkChanged();
  }
  for (StepPacking& packing : packings) {
    if (!packing.is_filled) ++packings_made_;
    if (!launched.ok() || !packing.slot) continue;
    packed_[*std::move(packing.slot)] = std::move(packing.packed);
  }
  Status ended;
  if (is_immediate_)
    ended = Retire(std::move(call));
  else if (outlasts_call && !is_captured)
    ended = Watch(std::move(call), stream);
  return launched.ok() ? ended : launched;
}

Result<ErrorWord*> Launcher::WordsFor(Pending& call, bool is_captured, Framework& framework) {
  if (is_captured) {
    for (const Captured& known : captured_) {
      if (known.plan.lock() == call.plan) return known.words;
    }
  }
  if (!is_immediate_) call.name = framework.NameCall();
  const int count = call.plan->words.count();
  call.words = TakeWords(count);
  if (call.words == nullptr && !is_captured) {
    framework.Synchronize();
    KS_RETURN_IF_ERROR(Check(framework));
    call.words = TakeWords(count);
  }
  if (call.words == nullptr) {
    return ResourceExhausted("this call has ", count - 1, " steps that check values, and only ",
                             kWatchedWords, " can be watched, those in captured graphs included");
  }
  if (is_captured)
    captured_.push_back({call.plan, OnlyProblems(*call.plan), call.words, call.name});
  return call.words;
}

ErrorWord* Launcher::TakeWords(int count) {
  if (std::vector<ErrorWord*>& free = free_words_.at(SizeClass(count)); !free.empty()) {
    ErrorWord* const words = free.back();
    free.pop_back();
    return words;
  }
  const int size = 1 << SizeClass(count);
  if (size > kWatchedWords - words_used_) return nullptr;
  ErrorWord* const words = static_cast<ErrorWord*>(words_.get()) + words_used_;
  std::uninitialized_fill_n(words, size, ErrorWord());
  words_used_ += size;
  return words;
}

// A graph packs for itself, since its replays must see the weights as they are then.
std::vector<Launcher::StepPacking> Launcher::FindPackings(const ProgramPlan& plan,
                                                          const Bindings& bindings,
                                                          Framework& framework) {
  std::vector<StepPacking> packings;
  std::optional<bool> is_captured;
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const StepPlan& step = plan.steps[index];
    const std::optional<Packing>& packing = step.planned->plan.packing;
    if (!packing) continue;
    if (!is_captured) is_captured = framework.IsCapturing();
    StepPacking& made = packings.emplace_back(StepPacking{index});
    PackedSlot slot = {&framework.stream(), {step.planned->kernel, packing->key, packing->bytes}};
    bool is_known = !*is_captured;
    for (const int input : packing->inputs) {
      if (!is_known || step.inputs[input] == kAbsent) continue;
      const auto contents = ContentsOfValue(plan.values[step.inputs[input]], bindings, framework);
      is_known = contents.has_value();
      if (!contents) continue;
      slot.second.sources.push_back({input, contents->id});
      made.packed.sources.push_back(*contents);
    }
    if (is_known && !made.packed.sources.empty()) {
      const auto found = packed_.find(slot);
      if (found != packed_.end() &&
          std::ranges::equal(found->second.sources, made.packed.sources, {}, &Contents::version,
                             &Contents::version)) {
        made.packed.memory = found->second.memory;
        made.is_filled = true;
        continue;
      }
      made.slot = std::move(slot);
    }
    if (made.slot || !step.packed_offset) made.packed.memory = framework.Allocate(packing->bytes);
  }
  if (std::ranges::any_of(packings, [](const StepPacking& each) { return !!each.slot; })) {
    DropDeadPackings();
  }
  return packings;
}

// No input counts as constant, since the stream's earlier launches may still be writing any.
Status Launcher::Enqueue(const Addresses& addresses, std::span<const StepPacking> packings,
                         Stream& stream, std::vector<double>& micros) const {
  const ProgramPlan& plan = addresses.plan;
  // Words that steps read lie on the device. They start as the host's, so that a replay keeps the
  // error of the one before it.
  const int64_t word_bytes = plan.words.offset ? plan.words.count() * sizeof(ErrorWord) : 0;
  const auto copy = [&](void* to, const void* from) {
    return word_bytes > 0 ? stream.CopySmall(std::array{SmallCopy{to, from, word_bytes}})
                          : Status();
  };
  KS_RETURN_IF_ERROR(copy(addresses.ErrorWords(), addresses.reply));
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const Clock::time_point start = is_immediate_ ? Clock::now() : Clock::time_point();
    const auto& [kernel, step] = *plan.steps[index].planned;
    LaunchArgs args = addresses.Arguments(stream, index);
    Status status;
    if (step.packing) {
      const StepPacking& packing = packings.front();
      packings = packings.subspan(1);
      if (packing.packed.memory) args.packed = packing.packed.memory.get();
      if (!packing.is_filled) status = step.packing->pack(args);
    }
    if (status.ok()) status = step.launch(args);
    if (!status.ok()) return plan.InStep(index, status.WithContext(kernel->name));
    if (is_immediate_) micros.push_back(ToMicros(Clock::now() - start));
  }
  return copy(addresses.reply, addresses.ErrorWords());
}

Status Launcher::Watch(Pending call, Stream& stream) {
  if (free_events_.empty()) {
    KS_ASSIGN_OR_RETURN(call.end, device_.CreateEvent());
  } else {
    call.end = std::move(free_events_.back());
    free_events_.pop_back();
  }
  return stream.Record(*pending_.emplace_back(std::move(call)).end);
}

Status Launcher::Retire(Pending call) {
  if (call.end) free_events_.push_back(std::move(call.end));
  if (call.words == nullptr) return {};
  free_words_.at(SizeClass(call.plan->words.count())).push_back(call.words);
  Status status = TakeError(*call.plan, call.words);
  if (is_immediate_ || status.ok()) return status;
  return status.WithContext(StrCat("the earlier call at ", call.name));
}

Status Launcher::Check(Framework& framework) {
  // A capture forbids even the question whether an event is done.
  if ((pending_.empty() && captured_.empty()) || framework.IsCapturing()) return {};
  while (!pending_.empty()) {
    KS_ASSIGN_OR_RETURN(const bool is_done, pending_.front().end->Done());
    if (!is_done) break;
    Pending call = std::move(pending_.front());
    pending_.pop_front();
    KS_RETURN_IF_ERROR(Retire(std::move(call)));
  }
  const auto failed = std::ranges::find_if(
      captured_, [](const Captured& call) { return AnySet(call.steps, call.words); });
  if (failed == captured_.end()) return {};
  const Captured& call = *failed;
  framework.Synchronize();  // Its kernel may have written only part of the word.
  return TakeError(call.steps, call.words)
      .WithContext(StrCat("a replay of the call that was captured at ", call.name));
}

void Launcher::DropDeadPackings() {
  std::vector<Packed> dead;  // Freeing may let another thread in, so it comes last.
  for (auto next = packed_.begin(); next != packed_.end();) {
    const auto entry = next++;
    const auto is_gone = [](const Contents& source) { return source.lifetime.expired(); };
    if (std::ranges::none_of(entry->second.sources, is_gone)) continue;
    dead.push_back(std::move(packed_.extract(entry).mapped()));
  }
}

}  // namespace kernelserve::engine
