// A limit on an amount that many threads share.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "kernelserve/status.h"

namespace kernelserve::engine {

// A part of a Budget, given back when this dies. It may outlive the budget.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept {
    GiveBack();
    used_ = std::move(other.used_);
    also_ = std::move(other.also_);
    amount_ = std::exchange(other.amount_, 0);
    return *this;
  }
  ~Reservation() { GiveBack(); }

  int64_t amount() const { return amount_; }

  // Moves `amount`, which it must hold, to a new reservation.
  Reservation Split(int64_t amount) {
    amount_ -= amount;
    Reservation part(used_, amount);
    part.also_ = also_;
    return part;
  }

  // Takes over a reservation of the same amount from a second budget.
  void Join(Reservation other) { also_ = std::move(other.used_); }

 private:
  friend class Budget;
  using Counter = std::shared_ptr<std::atomic<int64_t>>;

  Reservation(Counter used, int64_t amount) : used_(std::move(used)), amount_(amount) {}

  void GiveBack() {
    if (used_) *used_ -= amount_;
    if (also_) *also_ -= amount_;
  }

  Counter used_;
  Counter also_;
  int64_t amount_ = 0;
};

class Budget {
 public:
  explicit Budget(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return *used_; }
  int64_t left() const { return limit_ - used(); }

  bool Granted(const Reservation& reservation) const { return reservation.used_ == used_; }

  // All or nothing. Never waits.
  std::optional<Reservation> TryReserve(int64_t amount) {
    int64_t used = *used_;
    while (amount <= limit_ - used) {
      if (used_->compare_exchange_weak(used, used + amount)) return Reservation(used_, amount);
    }
    return std::nullopt;
  }

  // The same with an error, in which `units` follows the amount.
  Result<Reservation> Reserve(int64_t amount, std::string_view units) {
    if (std::optional<Reservation> reserved = TryReserve(amount)) return *std::move(reserved);
    return ResourceExhausted("this needs ", amount, " ", units, ", but only ", left(),
                             " of the server's ", limit_, " are free");
  }

 private:
  int64_t limit_;
  Reservation::Counter used_ = std::make_shared<std::atomic<int64_t>>(0);
};

}  // namespace kernelserve::engine
