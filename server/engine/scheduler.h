// Decides when each job runs, and on which lane.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "server/engine/access_order.h"
#include "server/engine/fair_queue.h"
#include "server/engine/job.h"
#include "server/engine/lane.h"
#include "server/engine/watchdog.h"

namespace kernelserve::engine {

struct QueueUsage {
  int queued_requests = 0;
  int running_requests = 0;
  int running_transfers = 0;
  double queued_seconds = 0;
};

// There is a thread for each lane. It takes the next job whose turn it is and a free lane, enqueues
// the work, waits for its event and replies. A job starts only after those it must follow have
// ended, so streams never wait for each other. One more thread fails queued jobs that are no longer
// wanted.
class Scheduler {
 public:
  using Lanes = std::vector<std::unique_ptr<Lane>>;
  // Called once, before any caller hears of the fault.
  using FaultHandler = std::function<void(const Status&)>;

  Scheduler(Lanes compute, Lanes transfer, const Limits& limits, FaultHandler on_fault);
  ~Scheduler() { Stop(); }

  // Never waits. After an error the job is gone, and there is no reply.
  Status Submit(std::unique_ptr<Job> job);
  // As Engine's.
  void Help();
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

 private:
  struct Started {
    QueuedJob entry;
    Lane* lane = nullptr;
    uint64_t number = 0;
    bool beside_others = false;
  };

  struct Group {
    Lanes lanes;
    std::vector<Lane*> free_lanes = {};  // The last one was used last.
    FairQueue queue = {};
    std::condition_variable wake = {};
    int running = 0;
  };

  void Work(Group& group);
  void Run(Group& group, Started started);
  void Requeue(Group& group, Started started);
  Status CheckForFault(Lane& lane, Status failure);
  void Fault(const Status& cause);
  void Reap();
  static void Dismiss(std::vector<std::pair<QueuedJob, Status>> unwanted);
  void EndTurn(uint64_t id, const std::vector<Access>& accesses);

  // These need the mutex.
  Status CheckRoom(const Group& group, const Job& job) const;
  std::optional<Started> Take(Group& group, double most_seconds);
  bool MayStart(const QueuedJob& entry) const;
  void CountEnd(Group& group, JobKind kind, Lane& lane);
  std::vector<std::pair<QueuedJob, Status>> TakeUnwanted();
  void WakeLanes();
  int running() const { return compute_.running + transfer_.running; }

  const Limits limits_;
  const FaultHandler on_fault_;
  std::once_flag fault_once_;

  mutable std::mutex mutex_;
  Group compute_;
  Group transfer_;
  AccessOrder order_;
  uint64_t next_id_ = 0;
  uint64_t starts_ = 0;
  int holding_memory_ = 0;
  // While a job is starved, no other takes memory: a stream of small jobs cannot keep it out.
  int starved_ = 0;
  bool exclusive_waiting_ = false;
  bool exclusive_running_ = false;
  Status refusal_;
  bool stopping_ = false;
  std::condition_variable wake_reaper_;
  Clock::time_point next_reaping_ = Clock::time_point::max();

  Watchdog watchdog_;
  std::vector<std::thread> threads_;
};

}  // namespace kernelserve::engine
