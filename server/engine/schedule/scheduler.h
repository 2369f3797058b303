// Decides when each job runs, and on which stream worker.
#pragma once

#include <absl/synchronization/mutex.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "server/engine/schedule/access_order.h"
#include "server/engine/schedule/fair_queue.h"
#include "server/engine/schedule/job.h"
#include "server/engine/schedule/merge_groups.h"
#include "server/engine/schedule/stream_worker.h"
#include "server/engine/schedule/watchdog.h"

namespace kernelserve::engine {

struct QueueUsage {
  int queued_requests = 0;
  int running_requests = 0;
  int running_transfers = 0;
  double queued_seconds = 0;
  int64_t failed_batches = 0;  // Ever.
};

// There is a thread for each stream worker. It takes the next job whose turn it is and a free
// stream worker, enqueues the work, waits for its event and replies. A job starts only after those
// it must follow have ended, so streams never wait for each other. It takes along the waiting jobs
// that can merge with it. One more thread fails queued jobs that are no longer wanted.
class Scheduler {
 public:
  using Workers = std::vector<std::unique_ptr<StreamWorker>>;
  // Called once, before any caller hears of the fault.
  using FaultHandler = std::function<void(const Status&)>;

  Scheduler(Workers compute, Workers transfer, const Limits& limits, FaultHandler on_fault);
  ~Scheduler() { Stop(); }

  // Never waits. After an error the job is gone, and there is no reply.
  Status Submit(std::unique_ptr<Job> job);
  // Engine describes these two.
  void RunInline();
  void Fail(const Status& cause);
  // Call after setting a Caller's cancellation flag.
  void NoticeCancellation();

  // Fails queued jobs with UNAVAILABLE, on this thread, and refuses new ones.
  void StopAdmitting();
  // Does the same, and waits for the running ones.
  void Stop();

  // UNAVAILABLE after a fault or Stop.
  Status health() const;
  QueueUsage usage() const;
  // Some job waits, or the scheduler takes no more. A job that could go on for long should then
  // end.
  bool is_contended() const;

 private:
  struct Group;

  struct Started {
    QueuedJob entry;
    Group* group = nullptr;
    StreamWorker* worker = nullptr;
    uint64_t number = 0;
    bool beside_others = false;
    MergeGroup* merges = nullptr;
    std::vector<QueuedJob> companions = {};  // They run as one with `entry`.
  };

  // The workers that compute, or those that transfer, with the jobs that wait for them.
  struct Group {
    explicit Group(Workers own);

    Workers workers;
    std::vector<StreamWorker*> free_workers;  // The last one was used last.
    FairQueue queue;
    absl::CondVar wake;
    int running = 0;
  };

  void Work(Group& group);
  void Run(Started started);
  void Requeue(Started started);
  void RunMerged(Started started);
  Result<bool> TryAsOne(std::span<const QueuedJob> entries, StreamWorker& worker);
  Status CheckForFault(StreamWorker& worker, Status failure);
  void Fault(const Status& cause);
  void Reap();
  static void Dismiss(std::vector<std::pair<QueuedJob, Status>> unwanted);
  void EndTurn(uint64_t id, const Accesses& accesses);

  Status CheckRoom(const Group& group, const Job& job) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Started> Take(Group& group, double most_seconds)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MayStart(const QueuedJob& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeCompanions(Started& started) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LeaveMergeGroup(QueuedJob& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CountEnd(const Started& started, JobKind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<std::pair<QueuedJob, Status>> TakeUnwanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeWorkers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int running() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return compute_.running + transfer_.running;
  }

  const Limits limits_;
  const FaultHandler on_fault_;
  std::once_flag fault_once_;

  mutable absl::Mutex mutex_;
  Group compute_ ABSL_GUARDED_BY(mutex_);
  Group transfer_ ABSL_GUARDED_BY(mutex_);
  AccessOrder order_ ABSL_GUARDED_BY(mutex_);
  MergeGroups merge_groups_ ABSL_GUARDED_BY(mutex_);
  int64_t failed_batches_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t next_id_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t starts_ ABSL_GUARDED_BY(mutex_) = 0;
  int holding_memory_ ABSL_GUARDED_BY(mutex_) = 0;
  // Jobs that found too little memory. While one waits, no other job takes memory, so that a run of
  // small jobs cannot keep it out.
  int starved_ ABSL_GUARDED_BY(mutex_) = 0;
  bool exclusive_waiting_ ABSL_GUARDED_BY(mutex_) = false;
  bool exclusive_running_ ABSL_GUARDED_BY(mutex_) = false;
  Status refusal_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::CondVar wake_reaper_;
  Clock::time_point next_reaping_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::max();

  Watchdog watchdog_;
  std::vector<std::thread> threads_;
};

}  // namespace kernelserve::engine
