// The operator vector_add: its schema, shape rule, reference and cases, and the list of its
// kernels.
#include <inttypes.h>

#include "kernels.h"

static int Infer(const KsCall* call, KsCost* cost) {
  const KsTensor* a = call->inputs[0];
  const KsTensor* b = call->inputs[1];
  if (a->rank != 1 || b->rank != 1) return KsFail(call, "a and b must be vectors");
  if (a->elements != b->elements) {
    return KsFail(call, "a has %" PRId64 " elements, and b has %" PRId64, a->elements, b->elements);
  }
  KsTensor* out = call->outputs[0];
  out->dtype = KS_F32;
  out->rank = 1;
  out->shape[0] = a->elements;
  cost->flops = 2.0 * (double)a->elements;
  return KS_OK;
}

// Unless the caller named a block size: the largest that leaves each processor several blocks.
static int Plan(const KsCall* call, KsPlan* plan) {
  if (plan->config >= 0) return KS_OK;
  const int64_t share = call->outputs[0]->elements / (8 * plan->device->processors);
  plan->config = 3;
  while (plan->config > 0 && BlockSize(plan->config) > share) --plan->config;
  return KS_OK;
}

// A vector is one row.
static void Reference(const KsCall* call, const KsRow* row) {
  const double alpha = call->attrs[0]->float_value;
  for (int64_t i = 0; i < row->length; ++i) {
    const double b = row->load(call->inputs[1], i);
    const double term = row->plain ? row->round_to(KS_F32, (float)alpha * b) : alpha * b;
    row->values[i] = row->load(call->inputs[0], i) + term;
  }
}

static const KsInputDef kInputs[] = {
    {sizeof(KsInputDef), .name = "a", .doc = "[N].", .dtypes = KS_DTYPE_BIT(KS_F32)},
    {sizeof(KsInputDef), .name = "b", .doc = "[N].", .dtypes = KS_DTYPE_BIT(KS_F32)},
};
static const KsOutputDef kOutputs[] = {{sizeof(KsOutputDef), .name = "out", .doc = "[N]."}};
static const KsAttrDef kAttrs[] = {
    {sizeof(KsAttrDef), .name = "alpha", .doc = "Scales b.", .type = KS_ATTR_FLOAT,
     .default_value = "1"},
};

static const KsOp kOps[] = {
    {sizeof(KsOp), .name = "vector_add", .doc = "out = a + alpha * b, on vectors.",
     .inputs = kInputs, .input_count = KS_COUNT(kInputs), .outputs = kOutputs,
     .output_count = KS_COUNT(kOutputs), .attrs = kAttrs, .attr_count = KS_COUNT(kAttrs),
     .infer = Infer, .reference = Reference},
};

static const KsKernel kKernels[] = {
    {sizeof(KsKernel), .op = "vector_add", .family = "cpu", .doc = "A task for each block.",
     .backend = KS_BACKEND_CPU, .configs = BLOCK_SIZES, .plan = Plan, .compute = AddOnCpu},
#ifdef VECTOR_ADD_CUDA
    {sizeof(KsKernel), .op = "vector_add", .family = "cuda", .doc = "256 threads for each block.",
     .backend = KS_BACKEND_CUDA, .configs = BLOCK_SIZES, .plan = Plan, .enqueue = AddOnCuda},
#endif
};

static const KsCase kCases[] = {
    {sizeof(KsCase), .op = "vector_add", .name = "empty", .inputs = "a=f32[0] b=f32[0]"},
    {sizeof(KsCase), .op = "vector_add", .name = "one", .inputs = "a=f32[1] b=f32[1]"},
    {sizeof(KsCase), .op = "vector_add", .name = "whole_blocks",
     .inputs = "a=f32[32768] b=f32[32768]"},
    {sizeof(KsCase), .op = "vector_add", .name = "masked_tail",
     .inputs = "a=f32[98431] b=f32[98431]", .attrs = "alpha=-0.3"},
    {sizeof(KsCase), .op = "vector_add", .name = "many_waves",
     .inputs = "a=f32[30000001] b=f32[30000001]", .tier = KS_TIER_MEDIUM},
    {sizeof(KsCase), .op = "vector_add", .name = "unequal", .inputs = "a=f32[3] b=f32[4]",
     .error = "b has 4"},
};

const KsPlugin* KernelservePlugin(void) {
  static const KsPlugin plugin = {.struct_size = sizeof(KsPlugin),
                                  .version = KS_PLUGIN_VERSION,
                                  .ops = kOps,
                                  .op_count = KS_COUNT(kOps),
                                  .kernels = kKernels,
                                  .kernel_count = KS_COUNT(kKernels),
                                  .cases = kCases,
                                  .case_count = KS_COUNT(kCases)};
  return &plugin;
}
