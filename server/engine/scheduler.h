// Decides when each job runs, and on which lane.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "server/engine/access_order.h"
#include "server/engine/job.h"
#include "server/engine/lane.h"

namespace kernelserve::engine {

struct QueueUsage {
  int queued_requests = 0;
  int running_requests = 0;
  int running_transfers = 0;
};

// Each lane has a thread, which takes the oldest job whose turn it is, enqueues its work, waits
// for its event and replies. A job starts only after those it must follow have ended, so streams
// never wait for each other. One more thread fails queued jobs that are no longer wanted.
class Scheduler {
 public:
  using Lanes = std::vector<std::unique_ptr<Lane>>;
  // Called once, before any caller hears of the fault.
  using FaultHandler = std::function<void(const Status&)>;

  Scheduler(Lanes compute, Lanes transfer, int max_queued, FaultHandler on_fault);
  ~Scheduler() { Stop(); }

  // Never waits. After an error the job is gone, and there is no reply.
  Status Submit(std::unique_ptr<Job> job);
  // Call after setting a Caller's cancellation flag.
  void NoticeCancellation();

  // Fails queued jobs with UNAVAILABLE, waits for running ones, and refuses new ones.
  void Stop();

  // UNAVAILABLE after a fault or Stop.
  Status health() const;
  QueueUsage usage() const;

 private:
  struct Entry {
    uint64_t id = 0;
    std::unique_ptr<Job> job;
    Clock::time_point admitted;
    bool starved = false;  // It found too little memory once.
    uint64_t start_number = 0;
    bool started_beside_others = false;
  };

  struct Group {
    Lanes lanes;
    std::map<uint64_t, Entry> queue = {};
    std::condition_variable wake = {};
    int running = 0;
  };

  void Work(Group& group, Lane& lane);
  void Run(Group& group, Lane& lane, Entry entry);
  bool Requeue(Group& group, Entry& entry);
  Status CheckForFault(Lane& lane, const Job& job, Status failure);
  void Reap();
  void EndTurn(uint64_t id, const std::vector<Access>& accesses);

  // These need the mutex.
  std::optional<Entry> Take(Group& group);
  bool MayStart(const Entry& entry) const;
  void CountStart(Group& group, Entry& entry);
  void CountEnd(Group& group, JobKind kind);
  std::vector<std::pair<Entry, Status>> TakeUnwanted();
  void WakeLanes();
  int running() const { return compute_.running + transfer_.running; }

  const int max_queued_;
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

  std::vector<std::thread> threads_;
};

}  // namespace kernelserve::engine
