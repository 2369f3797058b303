// One pool of threads for all CPU kernels and references.
#pragma once

#include <cstdint>
#include <functional>

namespace kernelserve {

// The CPUs that this process may run on, or KERNELSERVE_CPU_THREADS if that is set.
int ThreadCount();

// Runs body(task, worker) for every task in [0, tasks), and returns when all are done. Among
// the tasks of one call that run at once, `worker` differs and is below ThreadCount(), so it can
// index scratch memory. Calls may nest, and may come from several threads.
void ParallelFor(int64_t tasks, const std::function<void(int64_t task, int worker)>& body);

// Runs body(begin, end) over [0, count) in pieces of `grain`.
void ParallelRanges(int64_t count, int64_t grain,
                    const std::function<void(int64_t begin, int64_t end)>& body);

}  // namespace kernelserve
