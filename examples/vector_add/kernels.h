// The kernels of out = a + alpha * b. Each block takes a run of elements, and the last block's
// elements beyond the end are masked off.
#pragma once

#include <kernelserve/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

// The configurations are the elements in a block.
#define BLOCK_SIZES "256 1024 4096 16384"
static inline int64_t BlockSize(int32_t config) { return INT64_C(256) << (2 * config); }

void AddOnCpu(const KsCall* call, const KsLaunch* launch);
int AddOnCuda(const KsCall* call, const KsLaunch* launch);

#ifdef __cplusplus
}
#endif
