#include "server/engine/scheduler.h"

#include <algorithm>
#include <iostream>

#include "server/engine/guarded.h"

namespace kernelserve::engine {
namespace {

// The reaper wakes this often by itself, so that only a near deadline costs its job a wake-up.
constexpr auto kReapInterval = std::chrono::milliseconds(250);

bool TakesMemory(JobKind kind) { return kind != JobKind::kCopy; }

void Deliver(const Job::Reply& reply, const JobOutcome& outcome) {
  const Status status = Guarded([&] {
    reply(outcome);
    return Status();
  });
  if (!status.ok()) std::cerr << StrCat("kernelserve: a reply was lost: ", status, "\n");
}

}  // namespace

Scheduler::Scheduler(Lanes compute, Lanes transfer, int max_queued, FaultHandler on_fault)
    : max_queued_(max_queued),
      on_fault_(std::move(on_fault)),
      compute_{std::move(compute)},
      transfer_{std::move(transfer)} {
  for (Group* group : {&compute_, &transfer_}) {
    for (const std::unique_ptr<Lane>& lane : group->lanes) {
      threads_.emplace_back([this, group, &lane] { Work(*group, *lane); });
    }
  }
  threads_.emplace_back([this] { Reap(); });
}

Status Scheduler::Submit(std::unique_ptr<Job> job) {
  const bool computes = job->kind() == JobKind::kCompute || job->kind() == JobKind::kExclusive;
  Group& group = computes ? compute_ : transfer_;
  const Clock::time_point now = Clock::now();
  KS_RETURN_IF_ERROR(job->caller().StillWaiting(now));

  std::unique_lock lock(mutex_);
  KS_RETURN_IF_ERROR(refusal_);
  if (std::ssize(group.queue) >= max_queued_) {
    return ResourceExhausted("the server's queue is at its limit of ", max_queued_, " requests");
  }
  const uint64_t id = next_id_++;
  if (!job->accesses_.empty()) {
    order_.Add(id, job->accesses_);
    job->turn_ = {nullptr, [this, id, accesses = job->accesses_](void*) { EndTurn(id, accesses); }};
  }
  if (job->caller().deadline < next_reaping_) wake_reaper_.notify_one();
  group.queue.emplace_hint(group.queue.end(), id, Entry{id, std::move(job), now});
  lock.unlock();
  group.wake.notify_one();
  return {};
}

void Scheduler::NoticeCancellation() {
  const std::scoped_lock lock(mutex_);
  wake_reaper_.notify_one();
}

void Scheduler::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (refusal_.ok()) refusal_ = Unavailable("the server is shutting down");
    stopping_ = true;
  }
  compute_.wake.notify_all();
  transfer_.wake.notify_all();
  wake_reaper_.notify_one();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

Status Scheduler::health() const {
  const std::scoped_lock lock(mutex_);
  return refusal_;
}

QueueUsage Scheduler::usage() const {
  const std::scoped_lock lock(mutex_);
  return {static_cast<int>(compute_.queue.size()), compute_.running, transfer_.running};
}

void Scheduler::Work(Group& group, Lane& lane) {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    std::optional<Entry> entry = Take(group);
    if (!entry) {
      group.wake.wait(lock);
      continue;
    }
    WakeLanes();  // One wake-up may stand for several jobs.
    lock.unlock();
    Run(group, lane, *std::move(entry));
    lock.lock();
  }
}

void Scheduler::Run(Group& group, Lane& lane, Entry entry) {
  Job& job = *entry.job;
  const JobKind kind = job.kind();
  JobOutcome outcome = {.queued = Clock::now() - entry.admitted};
  outcome.status = Guarded([&] { return job.Acquire(); });
  if (outcome.status.code() == StatusCode::kResourceExhausted && Requeue(group, entry)) return;
  if (outcome.status.ok()) {
    lane.Reset();
    outcome.status = Guarded([&] { return job.Execute(lane); });
  }
  if (!outcome.status.ok()) outcome.status = CheckForFault(lane, job, outcome.status);

  const Job::Reply reply = job.TakeReply();
  entry.job.reset();
  {
    const std::scoped_lock lock(mutex_);
    outcome.overlapped = entry.started_beside_others || starts_ != entry.start_number;
    if (entry.starved) --starved_;
    CountEnd(group, kind);
  }
  Deliver(reply, outcome);
}

bool Scheduler::Requeue(Group& group, Entry& entry) {
  const std::scoped_lock lock(mutex_);
  if (entry.starved || !refusal_.ok()) return false;
  const JobKind kind = entry.job->kind();
  const uint64_t id = entry.id;
  entry.starved = true;
  ++starved_;
  group.queue.emplace(id, std::move(entry));
  CountEnd(group, kind);
  wake_reaper_.notify_one();
  return true;
}

// A failed job may have left work in the stream. Waiting for it makes its buffers safe to free,
// and tells a job's own failure from the device's.
Status Scheduler::CheckForFault(Lane& lane, const Job& job, Status failure) {
  const Status device = lane.stream().Synchronize();
  if (device.ok()) return failure;
  std::call_once(fault_once_, [&] {
    {
      const std::scoped_lock lock(mutex_);
      refusal_ = Unavailable("the device has failed, and the server must be restarted");
      wake_reaper_.notify_one();
    }
    if (on_fault_) on_fault_(device.WithContext(StrCat("while running ", job.Describe())));
  });
  return Internal("the device failed: ", device.message());
}

void Scheduler::Reap() {
  std::unique_lock lock(mutex_);
  while (true) {
    std::vector<std::pair<Entry, Status>> unwanted = TakeUnwanted();
    if (unwanted.empty()) {
      if (stopping_) return;
      wake_reaper_.wait_until(lock, next_reaping_);
      continue;
    }
    exclusive_waiting_ = false;  // The next look at the queue sets it again if it still holds.
    WakeLanes();
    lock.unlock();
    for (auto& [entry, status] : unwanted) {
      const Job::Reply reply = entry.job->TakeReply();
      entry.job.reset();
      Deliver(reply, {status});
    }
    lock.lock();
  }
}

void Scheduler::EndTurn(uint64_t id, const std::vector<Access>& accesses) {
  const std::scoped_lock lock(mutex_);
  order_.Remove(id, accesses);
  WakeLanes();
}

std::optional<Scheduler::Entry> Scheduler::Take(Group& group) {
  if (!refusal_.ok() || exclusive_running_ || group.queue.empty()) return std::nullopt;
  if (&group == &compute_ && std::exchange(exclusive_waiting_, false)) transfer_.wake.notify_one();
  if (exclusive_waiting_) return std::nullopt;
  const Clock::time_point now = Clock::now();
  for (auto& [id, entry] : group.queue) {
    if (!MayStart(entry) || !entry.job->caller().StillWaiting(now).ok()) continue;
    if (entry.job->kind() == JobKind::kExclusive && running() > 0) {
      exclusive_waiting_ = true;
      return std::nullopt;
    }
    CountStart(group, entry);
    return std::move(group.queue.extract(uint64_t{id}).mapped());
  }
  return std::nullopt;
}

bool Scheduler::MayStart(const Entry& entry) const {
  if (TakesMemory(entry.job->kind()) && (entry.starved ? holding_memory_ : starved_) > 0) {
    return false;
  }
  return order_.IsTurnOf(entry.id, entry.job->accesses_);
}

void Scheduler::CountStart(Group& group, Entry& entry) {
  entry.started_beside_others = running() > 0;
  entry.start_number = ++starts_;
  ++group.running;
  if (TakesMemory(entry.job->kind())) ++holding_memory_;
  exclusive_running_ = entry.job->kind() == JobKind::kExclusive;
}

void Scheduler::CountEnd(Group& group, JobKind kind) {
  --group.running;
  if (TakesMemory(kind)) --holding_memory_;
  exclusive_running_ = false;
  WakeLanes();
}

// Also works out when to look again.
std::vector<std::pair<Scheduler::Entry, Status>> Scheduler::TakeUnwanted() {
  std::vector<std::pair<Entry, Status>> unwanted;
  const Clock::time_point now = Clock::now();
  next_reaping_ = now + kReapInterval;
  for (Group* group : {&compute_, &transfer_}) {
    for (auto position = group->queue.begin(); position != group->queue.end();) {
      Entry& entry = position->second;
      const Caller& caller = entry.job->caller();
      Status status = refusal_.ok() ? caller.StillWaiting(now) : refusal_;
      if (status.ok()) {
        next_reaping_ = std::min(next_reaping_, caller.deadline);
        ++position;
        continue;
      }
      if (entry.starved) --starved_;
      unwanted.emplace_back(std::move(entry), std::move(status));
      position = group->queue.erase(position);
    }
  }
  return unwanted;
}

// If one idle lane of a group finds nothing to take, none would.
void Scheduler::WakeLanes() {
  for (Group* group : {&compute_, &transfer_}) {
    if (!group->queue.empty()) group->wake.notify_one();
  }
}

}  // namespace kernelserve::engine
