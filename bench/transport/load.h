// What the long loads share.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdio>
#include <map>
#include <mutex>

#include "bench/transport/cases.h"
#include "kernels/core/random.h"

namespace kernelserve::bench {

inline constexpr int kCases = 100;
// Far above any call here, so reaching it is a hang.
inline constexpr Seconds kHang(120);

class Rng {
 public:
  explicit Rng(uint64_t seed) : seed_(seed) {}

  int64_t Below(int64_t limit) { return static_cast<int64_t>(RandomBits(seed_, ++draws_) % limit); }
  // From 1 to `most`, with each doubling equally likely.
  int64_t Size(int64_t most) {
    const double share = static_cast<double>(Below(1001)) / 1000;
    return std::clamp<int64_t>(std::llround(std::pow(most, share)), 1, most);
  }
  template <typename T>
  const T& Pick(const std::vector<T>& items) {
    return items[Below(std::ssize(items))];
  }
  // So many bytes of `whole`, from anywhere in it.
  Tensor Part(const Tensor& whole, int64_t bytes) {
    std::byte* const first = BytesOf(whole).data() + Below(whole.spec().bytes() - bytes + 1);
    return *Tensor::Share({DType::kU8, {bytes}}, std::shared_ptr<void>(whole.memory(), first));
  }

 private:
  uint64_t seed_;
  int64_t draws_ = 0;
};

// Outcomes by name, from any thread.
class Outcomes {
 public:
  void Count(const std::string& name, const Status& status = {}) {
    const std::scoped_lock lock(mutex_);
    ++total_;
    if (status.ok()) {
      ++counts_[name];
      return;
    }
    ++(status.code() == StatusCode::kDataLoss ? wrong_ : failed_);
    if (first_error_.ok()) first_error_ = status.WithContext(name);
  }

  int64_t total() const { return total_; }

  // Prints the counts, and returns the first error.
  Status Report() const {
    for (const auto& [name, count] : counts_) std::printf("%10ld  %s\n", count, name.c_str());
    std::printf("%10ld  wrong results\n%10ld  failed calls\n", wrong_, failed_);
    return first_error_;
  }

 private:
  std::mutex mutex_;
  std::atomic<int64_t> total_ = 0;
  std::map<std::string, int64_t> counts_;
  int64_t wrong_ = 0;
  int64_t failed_ = 0;
  Status first_error_;
};

// Calls `work` again and again on each client's thread, until `watch` returns.
Status UnderLoad(int64_t clients, const std::function<void(int64_t, Rng&)>& work,
                 const std::function<Status()>& watch);

// Waits for one of `parts` equal parts of the load, by time if there is one and else by count.
void AwaitPart(const Options& options, const Outcomes& outcomes, int parts);

// Sends it in one of three ways, fetches it, and compares.
Status RoundTrip(const Client& client, const Tensor& tensor, Rng& rng);

}  // namespace kernelserve::bench
