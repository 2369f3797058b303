#include "kernels.h"

typedef struct Work {
  const float* a;
  const float* b;
  float* out;
  float alpha;
  int64_t elements;
  int64_t block_size;
} Work;

static void AddBlock(const void* context, int64_t block) {
  const Work work = *(const Work*)context;
  const int64_t begin = block * work.block_size;
  const int64_t left = work.elements - begin;
  const int64_t end = begin + (left < work.block_size ? left : work.block_size);
  for (int64_t i = begin; i < end; ++i) work.out[i] = work.a[i] + work.alpha * work.b[i];
}

void AddOnCpu(const KsCall* call, const KsLaunch* launch) {
  const Work work = {.a = call->inputs[0]->data,
                     .b = call->inputs[1]->data,
                     .out = call->outputs[0]->data,
                     .alpha = (float)call->attrs[0]->float_value,
                     .elements = call->outputs[0]->elements,
                     .block_size = BlockSize(launch->config)};
  launch->parallel_for((work.elements + work.block_size - 1) / work.block_size, AddBlock, &work);
}
