// Runs plans on a device, and watches for everything that can go wrong apart from wrong values:
// stray writes, changed inputs, unwritten outputs and runs that disagree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "kernels/backends/compare.h"
#include "kernels/core/kernel.h"
#include "kernels/harness/host_call.h"

namespace kernelserve {

struct RunReport {
  std::vector<std::string> faults;
  Status reported;  // What the kernel said through its error word.
};

// Every buffer lies between guard bytes. Those of inputs are NaN, so reading past an input shows
// in the result. Runs alternate between two poisons in all that a kernel may write, so a byte
// that is unwritten, or depends on stale memory, differs between them.
class GuardedRunner {
 public:
  // The device must outlive the runner.
  static Result<std::unique_ptr<GuardedRunner>> Create(Device& device);

  // Copies the inputs to the device, for any number of Run calls.
  Status Load(const HostCall& call);
  // Packs and launches `repeats` times. Stops early at a fault or a reported error.
  // The `varying` results need not agree between runs.
  Result<RunReport> Run(const Plan& plan, int repeats, std::set<std::string> varying = {});
  // Rows of ResultsOf(problem)[result] from the first of the latest runs, one after another.
  Status FetchRows(int result, std::span<const int64_t> rows, std::byte* host);

  // False once the device has had a fault, which nothing in this process can clear.
  bool DeviceWorks() { return stream_->Synchronize().ok(); }

 private:
  struct Buffer {
    std::string name;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  // Guarded buffers in one allocation, followed by a copy of its start to compare with. It only
  // ever grows, because allocating on a GPU takes longer than most cases.
  struct Arena {
    std::vector<Buffer> buffers;
    int64_t bytes = 0;
    Memory memory;
    int64_t capacity = 0;

    void Clear();
    void Add(std::string name, int64_t size);
    Status Reserve(Device& device, int64_t copy_bytes);
    std::byte* at(int64_t offset) const { return static_cast<std::byte*>(memory.get()) + offset; }
    std::byte* copy_at(int64_t offset) const { return at(bytes + offset); }
    // "'out'", or "the guard bytes 3 past the end of 'out'".
    std::string Locate(int64_t offset) const;
  };

  struct Findings;

  explicit GuardedRunner(Device& device) : device_(device) {}

  Status LayOutScratch(const Plan& plan);
  LaunchArgs Arguments() const;
  Status Pack(const Packing& packing, const LaunchArgs& args);
  Status RunOnce(const Plan& plan, int run);
  Status CompareAfter(int run);
  Status RestoreChanged(const LaunchArgs& args);
  Status CheckSkip(const Plan& plan, RunReport& report);
  Status RunRange(const Plan& plan, int first, int end, RunReport& report);
  Result<std::string> DescribeUnstable(int result, const Difference& difference, int last_run);
  Findings* findings() const { return static_cast<Findings*>(findings_.get()); }
  const Buffer& packed() const { return scratch_.buffers[results_.size()]; }
  const Buffer& workspace() const { return scratch_.buffers.back(); }

  Device& device_;
  Problem problem_;
  std::vector<ResultDef> results_;
  std::set<std::string> varying_;
  std::vector<int64_t> input_offsets_;  // In schema order.
  Arena inputs_;
  Arena scratch_;  // The results, then the packed weights, then the workspace.
  Memory findings_;
  Memory error_word_;
  Memory skip_findings_;
  std::unique_ptr<Stream> stream_;  // Last, so that it drains before the memory goes.
};

}  // namespace kernelserve
