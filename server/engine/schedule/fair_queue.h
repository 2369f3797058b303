// Waiting jobs, in the order that shares the device's time fairly between their clients.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

struct MergeGroup;

struct QueuedJob {
  uint64_t id = 0;  // Rises in the order of admission.
  std::unique_ptr<Job> job;
  Clock::time_point admitted;
  bool starved = false;          // It found too little memory once.
  MergeGroup* merges = nullptr;  // Null for a job that is to run alone.
};

// Self-clocked fair queueing. A client has one flow for each priority, which is first in, first
// out. A flow's clock advances by the estimate of each job that it starts, divided by its weight,
// and the job that would end first on its flow's clock goes next. A job that leaves without running
// costs nothing, and a flow that is idle, or waits for its tensors, saves nothing up. Not
// thread-safe.
class FairQueue {
 public:
  using Filter = std::function<bool(const QueuedJob&)>;

  struct Load {
    int jobs = 0;
    double seconds = 0;
  };

  bool empty() const { return total_.jobs == 0; }
  const Load& load() const { return total_; }
  Load LoadOf(const std::string& client) const;

  void Push(QueuedJob entry);
  // The job that is due, among those that pass; null when none does.
  const QueuedJob* Next(const Filter& may_start);
  // All that pass, in the order in which they would be due.
  std::vector<const QueuedJob*> InOrder(const Filter& wanted) const;
  // Takes out one that Next or InOrder gave, and charges its flow.
  QueuedJob Start(const QueuedJob& entry);
  // Takes out those that pass, each flow's in order.
  std::vector<QueuedJob> Remove(const Filter& unwanted);

 private:
  struct Flow {
    std::map<uint64_t, QueuedJob> jobs;
    double clock = 0;
  };

  struct Client {
    std::array<Flow, 3> flows;  // By priority.
    Load load;

    Flow& FlowOf(const Job& job) { return flows[static_cast<size_t>(job.caller().priority)]; }
  };

  QueuedJob Extract(const QueuedJob& entry);

  std::map<std::string, Client> clients_;
  Load total_;
  double clock_ = 0;
};

}  // namespace kernelserve::engine
