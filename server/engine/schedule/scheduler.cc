#include "server/engine/schedule/scheduler.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "server/engine/common/catch_exceptions.h"
#include "server/engine/schedule/nvtx_range.h"

namespace kernelserve::engine {
namespace {

// The reaper wakes this often by itself, so that only a near deadline costs its job a wake-up.
constexpr auto kReapInterval = std::chrono::milliseconds(250);

// Beside a longer job, the wake-up that running inline saves is not worth a network thread's time.
// Estimates are several times too long, so this is about a large model's prefill.
constexpr double kBriefSeconds = 0.25;

bool TakesMemory(JobKind kind) { return kind != JobKind::kCopy; }

bool Gathers(const MergeGroup* merges) { return merges != nullptr && merges->gathers(); }

void Deliver(const Job::Reply& reply, const JobOutcome& outcome) {
  const Status status = CatchExceptions([&] {
    reply(outcome);
    return Status();
  });
  if (!status.ok()) std::cerr << StrCat("kernelserve: a reply was lost: ", status, "\n");
}

}  // namespace

Scheduler::Group::Group(Workers own) : workers(std::move(own)) {
  for (const std::unique_ptr<StreamWorker>& worker : workers) free_workers.push_back(worker.get());
}

Scheduler::Scheduler(Workers compute, Workers transfer, const Limits& limits, FaultHandler on_fault)
    : limits_(limits),
      on_fault_(std::move(on_fault)),
      compute_(std::move(compute)),
      transfer_(std::move(transfer)),
      watchdog_(limits.watchdog_seconds, [this](const Status& hang) { Fault(hang); }) {
  for (Group* group : {&compute_, &transfer_}) {
    for (size_t i = 0; i < group->workers.size(); ++i) {
      threads_.emplace_back([this, group] { Work(*group); });
    }
  }
  threads_.emplace_back([this] { Reap(); });
}

Status Scheduler::Submit(std::unique_ptr<Job> job) {
  const bool computes = job->kind() == JobKind::kCompute || job->kind() == JobKind::kExclusive;
  const Clock::time_point now = Clock::now();
  KS_RETURN_IF_ERROR(job->caller().StillWaiting(now));

  absl::ReleasableMutexLock lock(&mutex_);
  KS_RETURN_IF_ERROR(refusal_);
  Group& group = computes ? compute_ : transfer_;
  KS_RETURN_IF_ERROR(CheckRoom(group, *job).WithRetryAfterMs(kLeastRetryMs));
  const uint64_t id = next_id_++;
  if (!job->accesses_.empty()) {
    order_.Add(id, job->accesses_);
    job->turn_ = {nullptr, [this, id, accesses = job->accesses_](void*) { EndTurn(id, accesses); }};
  }
  if (job->caller().deadline < next_reaping_) wake_reaper_.Signal();
  const MergeTerms* const terms = job->merge_terms();
  MergeGroup* const merges = terms != nullptr ? merge_groups_.AddWaiting(*terms) : nullptr;
  const bool wakes = !job->caller().runs_inline && !group.free_workers.empty() && !Gathers(merges);
  group.queue.Push({.id = id, .job = std::move(job), .admitted = now, .merges = merges});
  lock.Release();
  if (wakes) group.wake.Signal();
  return {};
}

void Scheduler::RunInline() {
  absl::ReleasableMutexLock lock(&mutex_);
  std::optional<Started> started = Take(compute_, kBriefSeconds);
  WakeWorkers();
  lock.Release();
  if (started) Run(*std::move(started));
}

void Scheduler::Fail(const Status& cause) {
  Fault(cause);
  watchdog_.GiveUpOnRunning(cause);
}

void Scheduler::NoticeCancellation() {
  const absl::MutexLock lock(&mutex_);
  wake_reaper_.Signal();
}

void Scheduler::StopAdmitting() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (refusal_.ok()) refusal_ = NotRun(Unavailable("the server is shutting down"));
  std::vector<std::pair<QueuedJob, Status>> unwanted = TakeUnwanted();
  lock.Release();
  Dismiss(std::move(unwanted));
}

void Scheduler::Stop() {
  StopAdmitting();
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    compute_.wake.SignalAll();
    transfer_.wake.SignalAll();
    wake_reaper_.Signal();
  }
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

Status Scheduler::health() const {
  const absl::MutexLock lock(&mutex_);
  return refusal_;
}

QueueUsage Scheduler::usage() const {
  const absl::MutexLock lock(&mutex_);
  const FairQueue::Load& queued = compute_.queue.load();
  return {queued.jobs, compute_.running, transfer_.running, queued.seconds, failed_batches_};
}

bool Scheduler::is_contended() const {
  const absl::MutexLock lock(&mutex_);
  return !refusal_.ok() || !compute_.queue.empty() || !transfer_.queue.empty();
}

void Scheduler::Work(Group& group) {
  const absl::MutexLock lock(&mutex_);
  while (!stopping_) {
    std::optional<Started> started = Take(group, HUGE_VAL);
    if (!started) {
      group.wake.Wait(&mutex_);
      continue;
    }
    WakeWorkers();  // One wake-up may stand for several jobs.
    mutex_.Unlock();
    Run(*std::move(started));
    mutex_.Lock();
  }
}

void Scheduler::Run(Started started) {
  if (!started.companions.empty()) {
    RunMerged(std::move(started));
    return;
  }
  StreamWorker& worker = *started.worker;
  QueuedJob& entry = started.entry;
  const JobKind kind = entry.job->kind();
  JobOutcome outcome = {.queued = Clock::now() - entry.admitted};
  {
    const NvtxRange range(*entry.job);
    std::optional<Watchdog::Watch> watch(std::in_place, watchdog_, *entry.job);
    outcome.status = NotRun(CatchExceptions([&] { return entry.job->Acquire(); }));
    if (outcome.status.code() == StatusCode::kResourceExhausted && !entry.starved) {
      watch.reset();  // Once it is back in the queue, the job may die at any time.
      Requeue(std::move(started));
      return;
    }
    if (outcome.status.ok()) {
      worker.Reset();
      outcome.status = CatchExceptions([&] { return entry.job->Execute(worker); });
    }
    if (!outcome.status.ok()) outcome.status = CheckForFault(worker, outcome.status);
  }

  const Job::Reply reply = entry.job->TakeReply();
  entry.job.reset();
  {
    const absl::MutexLock lock(&mutex_);
    outcome.overlapped = started.beside_others || starts_ != started.number;
    if (entry.starved) --starved_;
    CountEnd(started, kind);
  }
  Deliver(reply, outcome);
}

void Scheduler::Requeue(Started started) {
  QueuedJob& entry = started.entry;
  const JobKind kind = entry.job->kind();
  entry.starved = true;
  const absl::MutexLock lock(&mutex_);
  ++starved_;
  started.group->queue.Push(std::move(entry));
  CountEnd(started, kind);
  wake_reaper_.Signal();
}

void Scheduler::RunMerged(Started started) {
  std::vector<QueuedJob>& entries = started.companions;
  entries.insert(entries.begin(), std::move(started.entry));
  const Clock::time_point start = Clock::now();
  const Result<bool> succeeded = TryAsOne(entries, *started.worker);

  absl::ReleasableMutexLock lock(&mutex_);
  const bool overlapped = started.beside_others || starts_ != started.number;
  // Whatever the cause, and whoever is to blame, each then gets what it would have had alone.
  if (succeeded.ok() && !*succeeded) {
    ++failed_batches_;
    for (QueuedJob& entry : std::exchange(entries, {})) started.group->queue.Push(std::move(entry));
    wake_reaper_.Signal();
  }
  // First, so that the next batch has the device while these replies are written.
  CountEnd(started, JobKind::kCompute);
  lock.Release();
  for (QueuedJob& entry : entries) {
    const Job::Reply reply = entry.job->TakeReply();
    entry.job.reset();
    Deliver(reply, {succeeded.status(), start - entry.admitted, overlapped});
  }
}

// Returns whether they have their replies. An error means that the device has failed.
Result<bool> Scheduler::TryAsOne(std::span<const QueuedJob> entries, StreamWorker& worker) {
  std::unique_ptr<Job> merged;
  const Status made = CatchExceptions([&]() -> Status {
    std::vector<Job*> jobs;
    std::vector<Job::GiveUp> callers;
    for (const QueuedJob& entry : entries) {
      callers.push_back(jobs.emplace_back(entry.job.get())->give_up());
    }
    KS_ASSIGN_OR_RETURN(merged, jobs.front()->Merge(jobs));
    merged->set_give_up([callers = std::move(callers)](const Status& answer) {
      for (const Job::GiveUp& give_up : callers) give_up(answer);
    });
    return {};
  });
  if (!made.ok()) return false;
  const NvtxRange range(*merged);
  const Watchdog::Watch watch(watchdog_, *merged);
  const Status status = CatchExceptions([&] {
    KS_RETURN_IF_ERROR(merged->Acquire());
    worker.Reset();
    return merged->Execute(worker);
  });
  if (!status.ok()) KS_RETURN_IF_ERROR(CheckForFault(worker, {}));
  return status.ok();
}

// A failed job may have left work in the stream. Waiting for it makes its buffers safe to free,
// and tells a job's own failure from the device's.
Status Scheduler::CheckForFault(StreamWorker& worker, Status failure) {
  const Status device = worker.stream().Synchronize();
  if (device.ok()) return failure;
  Fault(device);
  return Internal("the device failed: ", device.message());
}

void Scheduler::Fault(const Status& cause) {
  std::call_once(fault_once_, [&] {
    {
      const absl::MutexLock lock(&mutex_);
      refusal_ = NotRun(Unavailable("the device has failed, so the server is restarting"));
      wake_reaper_.Signal();
    }
    if (on_fault_) on_fault_(cause.WithContext("while running " + watchdog_.DescribeRunning()));
  });
}

void Scheduler::Reap() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    std::vector<std::pair<QueuedJob, Status>> unwanted = TakeUnwanted();
    if (unwanted.empty()) {
      if (stopping_ && running() == 0) return;  // A running job may yet be queued again.
      wake_reaper_.WaitWithTimeout(&mutex_, absl::FromChrono(next_reaping_ - Clock::now()));
      continue;
    }
    exclusive_waiting_ = false;  // The next look at the queue sets it again if it still holds.
    WakeWorkers();
    mutex_.Unlock();
    Dismiss(std::move(unwanted));
    mutex_.Lock();
  }
}

void Scheduler::Dismiss(std::vector<std::pair<QueuedJob, Status>> unwanted) {
  for (auto& [entry, status] : unwanted) {
    const Job::Reply reply = entry.job->TakeReply();
    entry.job.reset();
    Deliver(reply, {status});
  }
}

void Scheduler::EndTurn(uint64_t id, const Accesses& accesses) {
  const absl::MutexLock lock(&mutex_);
  order_.Remove(id, accesses);
  WakeWorkers();
}

Status Scheduler::CheckRoom(const Group& group, const Job& job) const {
  if (group.queue.load().jobs >= limits_.queued_jobs) {
    return ResourceExhausted("the server's queue is at its limit of ", limits_.queued_jobs,
                             " requests");
  }
  const int own = group.queue.LoadOf(job.caller().client).jobs;
  if (job.caller().client.empty() || own == 0 || own < ClientShare(limits_.queued_jobs)) return {};
  return ResourceExhausted("this client's ", own, " waiting requests fill its share of the queue");
}

std::optional<Scheduler::Started> Scheduler::Take(Group& group, double most_seconds) {
  if (group.free_workers.empty()) return std::nullopt;
  if (!refusal_.ok() || exclusive_running_ || group.queue.empty()) return std::nullopt;
  if (&group == &compute_ && std::exchange(exclusive_waiting_, false)) transfer_.wake.Signal();
  if (exclusive_waiting_) return std::nullopt;
  const Clock::time_point now = Clock::now();
  const QueuedJob* const next =
      group.queue.Next([&](const QueuedJob& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return !Gathers(entry.merges) && MayStart(entry) &&
               entry.job->caller().StillWaiting(now).ok();
      });
  if (next == nullptr) return std::nullopt;
  const JobKind kind = next->job->kind();
  const bool beside_others = running() > 0;
  if (kind == JobKind::kExclusive && beside_others) {
    exclusive_waiting_ = true;
    return std::nullopt;
  }
  const int jobs = next->merges != nullptr ? next->merges->waiting : 1;
  if (jobs * next->job->estimated_seconds() > most_seconds) return std::nullopt;
  StreamWorker* const worker = group.free_workers.back();
  group.free_workers.pop_back();
  ++group.running;
  if (TakesMemory(kind)) ++holding_memory_;
  exclusive_running_ = kind == JobKind::kExclusive;
  Started started = {group.queue.Start(*next), &group, worker, ++starts_, beside_others};
  if (started.entry.merges != nullptr) TakeCompanions(started);
  return started;
}

// Each is charged to its own client, as if it ran alone.
void Scheduler::TakeCompanions(Started& started) {
  started.merges = started.entry.merges;
  ++started.merges->running;
  LeaveMergeGroup(started.entry);
  if (started.merges->waiting == 0) return;
  const Clock::time_point now = Clock::now();
  const auto may_join = [&](const QueuedJob& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return entry.merges == started.merges && MayStart(entry) &&
           entry.job->caller().StillWaiting(now).ok();
  };
  FairQueue& queue = started.group->queue;
  double share = started.entry.job->merge_terms()->share;
  for (const QueuedJob* entry : queue.InOrder(may_join)) {
    share += entry->job->merge_terms()->share;
    if (share > 1) break;
    LeaveMergeGroup(started.companions.emplace_back(queue.Start(*entry)));
  }
}

// If the job is ever queued again, it runs alone.
void Scheduler::LeaveMergeGroup(QueuedJob& entry) {
  if (MergeGroup* const merges = std::exchange(entry.merges, nullptr)) {
    merge_groups_.RemoveWaiting(*merges, *entry.job->merge_terms());
  }
}

bool Scheduler::MayStart(const QueuedJob& entry) const {
  if (TakesMemory(entry.job->kind()) && (entry.starved ? holding_memory_ : starved_) > 0) {
    return false;
  }
  return order_.IsTurnOf(entry.id, entry.job->accesses_);
}

void Scheduler::CountEnd(const Started& started, JobKind kind) {
  started.group->free_workers.push_back(started.worker);
  --started.group->running;
  if (started.merges != nullptr) merge_groups_.EndRun(*started.merges);
  if (TakesMemory(kind)) --holding_memory_;
  exclusive_running_ = false;
  WakeWorkers();
  if (stopping_) wake_reaper_.Signal();
}

// Also works out when to look again.
std::vector<std::pair<QueuedJob, Status>> Scheduler::TakeUnwanted() {
  const Clock::time_point now = Clock::now();
  const auto verdict = [&](const QueuedJob& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return refusal_.ok() ? entry.job->caller().StillWaiting(now) : refusal_;
  };
  next_reaping_ = now + kReapInterval;
  const auto is_unwanted = [&](const QueuedJob& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!verdict(entry).ok()) return true;
    next_reaping_ = std::min(next_reaping_, entry.job->caller().deadline);
    return false;
  };
  std::vector<std::pair<QueuedJob, Status>> unwanted;
  for (Group* group : {&compute_, &transfer_}) {
    for (QueuedJob& entry : group->queue.Remove(is_unwanted)) {
      if (entry.starved) --starved_;
      LeaveMergeGroup(entry);
      Status status = verdict(entry);
      unwanted.emplace_back(std::move(entry), std::move(status));
    }
  }
  return unwanted;
}

// If one idle stream worker of a group finds nothing to take, none would.
void Scheduler::WakeWorkers() {
  for (Group* group : {&compute_, &transfer_}) {
    if (!group->queue.empty() && !group->free_workers.empty()) group->wake.Signal();
  }
}

}  // namespace kernelserve::engine
