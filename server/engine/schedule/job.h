// A unit of work for the scheduler.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "server/engine/schedule/access_order.h"
#include "server/engine/schedule/caller.h"
#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {

enum class JobKind : uint8_t {
  kCompute,
  kExclusive,  // Computes while nothing else runs.
  // These two have stream workers of their own, so that transfers go on beside long kernels.
  kAllocate,
  kCopy,  // The only kind that takes no device memory.
};

// How a job went, as the scheduler saw it.
struct JobOutcome {
  Status status;
  Clock::duration queued = {};
  bool overlapped = false;
};

// Waiting jobs with equal keys may run as one, while their shares add up to at most 1.
struct MergeTerms {
  std::string key;
  double share = 0;
};

// A job owns every buffer that its work touches, and is destroyed only once its stream is idle,
// whatever happens to its caller.
class Job {
 public:
  using Reply = std::function<void(const JobOutcome&)>;
  // Answers the caller of a job that will never end, in place of its reply. Any thread may call
  // it, even after the job is gone.
  using GiveUp = std::function<void(const Status&)>;

  Job(JobKind kind, Caller caller, Accesses accesses = {})
      : kind_(kind), caller_(std::move(caller)), accesses_(std::move(accesses)) {}
  virtual ~Job() = default;

  JobKind kind() const { return kind_; }
  const Caller& caller() const { return caller_; }
  const Accesses& accesses() const { return accesses_; }
  const GiveUp& give_up() const { return give_up_; }
  void set_give_up(GiveUp give_up) { give_up_ = std::move(give_up); }

  // It never changes, and any thread may ask.
  virtual double estimated_seconds() const { return 0; }
  // Null for a job that always runs alone. It never changes either.
  virtual const MergeTerms* merge_terms() const { return nullptr; }
  // A job that does the work of `jobs`, which have this one's key and outlive the result. If that
  // succeeds, each has its reply. If it fails, it has had no effect, and each may yet run alone.
  virtual Result<std::unique_ptr<Job>> Merge(std::span<Job* const> /*jobs*/) const {
    return Internal("this job cannot merge");
  }

  // Takes its device memory, all or nothing. After RESOURCE_EXHAUSTED it gets a second try, when
  // no other job holds any.
  virtual Status Acquire() { return {}; }
  // Does the work, and on success has waited for it.
  virtual Status Execute(StreamWorker& worker) = 0;
  // Called once for every admitted job, whether it ran or not. The job is destroyed before the
  // reply is called, so a caller who has the answer also has the memory back.
  virtual Reply TakeReply() = 0;

  // For the log, after a device fault. Any thread may ask.
  virtual std::string Describe() const { return "a transfer"; }

 protected:
  // Its place in the order of the tensors that it uses. Later jobs wait while any copy lives.
  const std::shared_ptr<void>& turn() const { return turn_; }

 private:
  friend class Scheduler;

  const JobKind kind_;
  const Caller caller_;
  const Accesses accesses_;
  std::shared_ptr<void> turn_;
  GiveUp give_up_;
};

// The reply of a job that has nothing to add to `result` once it has run.
template <typename T>
Job::Reply ReplyWith(Callback<T> done, T result) {
  return [done = std::move(done), result = std::move(result)](const JobOutcome& outcome) mutable {
    done(outcome.status.ok() ? Result<T>(std::move(result)) : Result<T>(outcome.status));
  };
}

}  // namespace kernelserve::engine
