// Which waiting jobs may run as one, and whether they should start yet.
#pragma once

#include <absl/container/node_hash_map.h>

#include <string>

#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

// The jobs that have one MergeTerms::key.
struct MergeGroup {
  const std::string* key = nullptr;
  int waiting = 0;
  double waiting_share = 0;
  int running = 0;  // A batch counts once.

  // With several stream workers, calls would each start at once, and never meet. So they gather
  // behind the run of their own kind that has the device, until it ends or they overfill a batch.
  bool gathers() const { return running > 0 && waiting_share <= 1; }
};

// A group lasts while any of its jobs waits or runs. Not thread-safe.
class MergeGroups {
 public:
  MergeGroup* AddWaiting(const MergeTerms& terms) {
    auto& [key, group] = *groups_.try_emplace(terms.key).first;
    group.key = &key;
    ++group.waiting;
    group.waiting_share += terms.share;
    return &group;
  }

  void RemoveWaiting(MergeGroup& group, const MergeTerms& terms) {
    group.waiting_share = --group.waiting == 0 ? 0 : group.waiting_share - terms.share;
    ForgetIfIdle(group);
  }

  void EndRun(MergeGroup& group) {
    --group.running;
    ForgetIfIdle(group);
  }

 private:
  void ForgetIfIdle(const MergeGroup& group) {
    if (group.waiting + group.running == 0) groups_.erase(groups_.find(*group.key));
  }

  absl::node_hash_map<std::string, MergeGroup> groups_;
};

}  // namespace kernelserve::engine
