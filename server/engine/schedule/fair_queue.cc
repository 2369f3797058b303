#include "server/engine/schedule/fair_queue.h"

#include <algorithm>
#include <utility>

namespace kernelserve::engine {
namespace {

double WeightedSeconds(const Job& job) {
  // Even the smallest job holds a stream worker this long.
  constexpr double kOverheadSeconds = 20e-6;
  constexpr std::array kWeights = {1.0 / 16, 1.0, 16.0};
  return (kOverheadSeconds + job.estimated_seconds()) /
         kWeights[static_cast<size_t>(job.caller().priority)];
}

void Count(const Job& job, int sign, FairQueue::Load& load) {
  load.jobs += sign;
  load.seconds = load.jobs == 0 ? 0 : load.seconds + (sign * job.estimated_seconds());
}

}  // namespace

FairQueue::Load FairQueue::LoadOf(const std::string& client) const {
  const auto found = clients_.find(client);
  return found == clients_.end() ? Load() : found->second.load;
}

void FairQueue::Push(QueuedJob entry) {
  const Job& job = *entry.job;
  const uint64_t id = entry.id;
  Client& client = clients_[job.caller().client];
  Flow& flow = client.FlowOf(job);
  if (flow.jobs.empty()) flow.clock = clock_;
  flow.jobs.emplace_hint(flow.jobs.end(), id, std::move(entry));
  Count(job, 1, client.load);
  Count(job, 1, total_);
}

const QueuedJob* FairQueue::Next(const Filter& may_start) {
  const QueuedJob* best = nullptr;
  std::pair<double, uint64_t> best_rank;
  for (auto& [name, client] : clients_) {
    for (Flow& flow : client.flows) {
      const auto head =
          std::ranges::find_if(flow.jobs, [&](const auto& job) { return may_start(job.second); });
      if (head == flow.jobs.end()) {
        flow.clock = std::max(flow.clock, clock_);
        continue;
      }
      const std::pair rank(flow.clock + WeightedSeconds(*head->second.job), head->first);
      if (best != nullptr && rank >= best_rank) continue;
      best = &head->second;
      best_rank = rank;
    }
  }
  return best;
}

std::vector<const QueuedJob*> FairQueue::InOrder(const Filter& wanted) const {
  std::map<std::pair<double, uint64_t>, const QueuedJob*> by_rank;
  for (const auto& [name, client] : clients_) {
    for (const Flow& flow : client.flows) {
      double clock = flow.clock;
      for (const auto& [id, entry] : flow.jobs) {
        if (!wanted(entry)) continue;
        clock += WeightedSeconds(*entry.job);
        by_rank[{clock, id}] = &entry;
      }
    }
  }
  std::vector<const QueuedJob*> ordered;
  ordered.reserve(by_rank.size());
  for (const auto& [rank, entry] : by_rank) ordered.push_back(entry);
  return ordered;
}

QueuedJob FairQueue::Start(const QueuedJob& entry) {
  Flow& flow = clients_.at(entry.job->caller().client).FlowOf(*entry.job);
  flow.clock += WeightedSeconds(*entry.job);
  clock_ = std::max(clock_, flow.clock);
  return Extract(entry);
}

std::vector<QueuedJob> FairQueue::Remove(const Filter& unwanted) {
  std::vector<const QueuedJob*> found;
  for (const auto& [name, client] : clients_) {
    for (const Flow& flow : client.flows) {
      for (const auto& [id, entry] : flow.jobs) {
        if (unwanted(entry)) found.push_back(&entry);
      }
    }
  }
  std::vector<QueuedJob> removed;
  removed.reserve(found.size());
  for (const QueuedJob* entry : found) removed.push_back(Extract(*entry));
  return removed;
}

QueuedJob FairQueue::Extract(const QueuedJob& entry) {
  const Job& job = *entry.job;
  const auto client = clients_.find(job.caller().client);
  QueuedJob taken = std::move(client->second.FlowOf(job).jobs.extract(entry.id).mapped());
  Count(job, -1, client->second.load);
  Count(job, -1, total_);
  if (client->second.load.jobs == 0) clients_.erase(client);
  if (empty()) clock_ = 0;  // So that months of work do not cost the clocks their precision.
  return taken;
}

}  // namespace kernelserve::engine
