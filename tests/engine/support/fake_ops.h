// Small operators on i32 vectors, in a registry of their own.
//
//   iota    n                  out = 0, 1, ..., n - 1
//   copy    x                  out = x and, on request, negated = -x
//   check   x                  out = x, or an error word for a negative element
//   append  state, digits?     state = 10 * state + digit (+ digits), in place
//   mul     x, w               out = x * packed, where packed = 2 * w
//   tail    x, start           out = x[start:], which may be a view
//   reached x, limit           out = x >= limit, as bools
//
// Each also takes these attributes:
//
//   hold       the kernel waits, holding its stream, until FakeOps::Open
//   workspace  bytes to ask for, which the kernel overwrites; -1 asks for the plan's limit
//   plain      the kernel does not skip after an error, like a plug-in's
//   seconds    the time estimate
//   fail       plan_throws, launch_throws, launch_fails (after enqueuing) or device_fault
#pragma once

#include <atomic>

#include "kernels/core/registry.h"
#include "tests/engine/support/fake_device.h"

namespace kernelserve::testing {

class FakeOps {
 public:
  explicit FakeOps(FakeDevice& device);

  Registry& registry() { return registry_; }

  // Lets held kernels go on, now and from now on.
  void Open() {
    open_ = true;
    open_.notify_all();
  }

  std::atomic<int> started = 0;  // Kernels, counted on the device before they wait.
  std::atomic<int> packed = 0;
  std::atomic<uint32_t> constant_inputs = 0;  // Of the latest kernel.

 private:
  using Body = std::function<void(const LaunchArgs&, const Problem&)>;

  void Add(OpDef op, const Body& body);
  LaunchFn Launch(const Problem& problem, int64_t workspace_bytes, const Body& body);
  Packing PackWeights(const Problem& problem);

  FakeDevice& device_;
  Registry registry_;
  std::atomic<bool> open_ = false;
};

}  // namespace kernelserve::testing
