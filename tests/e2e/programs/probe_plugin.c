// A plug-in that uses all of the interface. PROBE_FLAW in the environment gives it one defect.
#include <inttypes.h>
#include <kernelserve/plugin.h>
#include <signal.h>
#include <stdlib.h>
#include <threads.h>
#include <unistd.h>

// pick: out[i] = scale * x[index[i]], negated if `sign` is "minus"; `taken` is x[index[i]] itself.
static int InferPick(const KsCall* call, KsCost* cost) {
  for (size_t i = 0; i < call->output_count; ++i) {
    call->outputs[i]->dtype = (int32_t)KsFindAttr(call, "out_dtype")->int_value;
    call->outputs[i]->rank = (int32_t)KsFindAttr(call, "rank")->int_value;
    call->outputs[i]->shape[0] = call->inputs[1]->elements;
  }
  cost->flops = (double)call->inputs[1]->elements;
  return KS_OK;
}

static int DescribePick(const KsCall* call, const KsErrorWord* word) {
  return KsFail(call, "index[%" PRId64 "] is %" PRId64, word->position, word->value);
}

static double Factor(const KsCall* call) {
  const KsTensor* scale = KsFindTensor(call, "scale");
  const KsAttr* sign = KsFindAttr(call, "sign");
  return (scale ? *(const float*)scale->data : 1.0) * (sign && sign->text[0] == 'm' ? -1 : 1);
}

static void PickReference(const KsCall* call, const KsRow* row) {
  for (int64_t i = 0; i < row->length; ++i) {
    const double x = row->load(call->inputs[0], (int64_t)row->load(call->inputs[1], i));
    row->values[i] = strcmp(row->result, "out") == 0 ? Factor(call) * x : x;
  }
}

static int PlanPick(const KsCall* call, KsPlan* plan) {
  plan->workspace_bytes = call->inputs[1]->elements * (int64_t)sizeof(float);
  return KS_OK;
}

static void Pick(const KsCall* call, const KsLaunch* launch) {
  const int64_t* index = call->inputs[1]->data;
  float* taken = call->outputs[1] ? call->outputs[1]->data : launch->workspace;
  for (int64_t i = 0; i < call->inputs[1]->elements; ++i) {
    if (index[i] < 0 || index[i] >= call->inputs[0]->elements) {
      *launch->error = (KsErrorWord){1, i, index[i]};
      return;
    }
    taken[i] = ((const float*)call->inputs[0]->data)[index[i]];
    ((float*)call->outputs[0]->data)[i] = (float)(Factor(call) * taken[i]);
  }
}

static double FillPick(const char* input, int64_t element, double normal) {
  return strcmp(input, "index") == 0 ? (double)(element * 3 % 7) : normal;
}

// Kernels for the server's own `add`. The user data is an error to put into each sum.
static int PlanAdd(const KsCall* call, KsPlan* plan) {
  (void)plan;
  const KsTensor* a = KsFindTensor(call, "a");
  const KsTensor* b = KsFindTensor(call, "b");
  const KsTensor* out = KsFindTensor(call, "out");
  const KsAttr* alpha = KsFindAttr(call, "alpha");
  const int plain = a->dtype == KS_F32 && b->dtype == KS_F32 && out->dtype == KS_F32 &&
                    a->elements == out->elements && b->elements == out->elements &&
                    (!alpha || alpha->float_value == 1);
  return plain ? KS_OK : KsFail(call, "it needs f32 of one shape");
}

static void Add(const KsCall* call, const KsLaunch* launch) {
  (void)launch;
  const float* a = KsFindTensor(call, "a")->data;
  const float* b = KsFindTensor(call, "b")->data;
  const KsTensor* out = KsFindTensor(call, "out");
  for (int64_t i = 0; i < out->elements; ++i) {
    const float sum = a[i] + b[i];
    ((float*)out->data)[i] = call->user_data ? sum + *(const float*)call->user_data : sum;
  }
}

// It waits while the file that PROBE_HOLD names is there.
static void Crash(const KsCall* call, const KsLaunch* launch) {
  (void)call, (void)launch;
  const char* hold = getenv("PROBE_HOLD");  // NOLINT(concurrency-mt-unsafe): nothing sets one.
  while (hold && access(hold, F_OK) == 0) thrd_yield();
  fputs("last \x1b[31m\xff \"words\"", stderr);
  raise(SIGABRT);
}

static float error_in_sum = 0.5F;

static KsInputDef inputs[] = {
    {sizeof(KsInputDef), .name = "x", .dtypes = KS_DTYPE_BIT(KS_F32)},
    {sizeof(KsInputDef), .name = "index", .dtypes = KS_DTYPE_BIT(KS_I64)},
    {sizeof(KsInputDef), .name = "scale", .dtypes = KS_DTYPE_BIT(KS_F32), .optional = 1},
};
static KsOutputDef outputs[] = {
    {sizeof(KsOutputDef), .name = "out"},
    {sizeof(KsOutputDef), .name = "taken", .on_request = 1},
};
static KsAttrDef attrs[] = {
    {sizeof(KsAttrDef), .name = "sign", .type = KS_ATTR_STRING, .choices = "plus minus"},
    {sizeof(KsAttrDef), .name = "rank", .type = KS_ATTR_INT, .default_value = "1"},
    {sizeof(KsAttrDef), .name = "out_dtype", .type = KS_ATTR_DTYPE, .default_value = "float32",
     .choices = "f32"},
};

// As a later header would have it.
static struct {
  KsOp known;
  int64_t added;
} newer = {.known = {sizeof(newer), .name = "pick", .inputs = inputs,
                     .input_count = KS_COUNT(inputs), .outputs = outputs,
                     .output_count = KS_COUNT(outputs), .attrs = attrs,
                     .attr_count = KS_COUNT(attrs), .infer = InferPick,
                     .describe_error = DescribePick, .reference = PickReference}};

#define CPU_KERNEL sizeof(KsKernel), .backend = KS_BACKEND_CPU
#define ADD_KERNEL CPU_KERNEL, .op = "add", .plan = PlanAdd
static KsKernel kernels[] = {
    {CPU_KERNEL, .op = "pick", .family = "cpu", .plan = PlanPick, .compute = Pick},
    {ADD_KERNEL, .family = "right", .priority = KS_PRIORITY_PREFERRED, .configs = "one two",
     .compute = Add},
    {ADD_KERNEL, .family = "wrong", .priority = KS_PRIORITY_FALLBACK, .compute = Add,
     .user_data = &error_in_sum},
    {ADD_KERNEL, .family = "crash", .priority = KS_PRIORITY_FALLBACK, .compute = Crash},
};

static KsCase cases[] = {
    {sizeof(KsCase), .op = "pick", .name = "scaled", .inputs = "x=f32[7] index=i64[20] scale=f32[]",
     .attrs = "sign=minus", .outputs = "taken", .fill = FillPick},
    {sizeof(KsCase), .op = "pick", .name = "outside", .inputs = "x=f32[5] index=i64[20]",
     .fill = FillPick, .error = "index[2] is 6"},
    {sizeof(KsCase), .op = "add", .name = "from_the_plugin", .inputs = "a=f32[3,5] b=f32[3,5]"},
};

const KsPlugin* KernelservePlugin(void) {
  static KsPlugin plugin = {sizeof(KsPlugin), KS_PLUGIN_VERSION, &newer.known, 1,
                            kernels,          KS_COUNT(kernels), cases,        KS_COUNT(cases)};
  const char* flaw = getenv("PROBE_FLAW");  // NOLINT(concurrency-mt-unsafe)
#define IF_FLAW(name) if (flaw && strcmp(flaw, name) == 0)
  IF_FLAW("version") plugin.version = KS_PLUGIN_VERSION + 1;
  IF_FLAW("older") plugin.struct_size = offsetof(KsPlugin, cases);
  IF_FLAW("newer") newer.added = 1;
  IF_FLAW("size") kernels[1].struct_size = 0;
  IF_FLAW("null") plugin.kernels = NULL;
  IF_FLAW("taken_op") newer.known.name = "gemm";
  IF_FLAW("taken_kernel") kernels[1].family = "cpu";
  IF_FLAW("name") newer.known.name = "pick\"} 1\n";
  IF_FLAW("twice") inputs[1].name = "x";
  IF_FLAW("dtypes") inputs[0].dtypes = KS_F32;
  IF_FLAW("default") attrs[1].default_value = "many";
  IF_FLAW("infer") newer.known.infer = NULL;
  IF_FLAW("unknown_op") kernels[1].op = "ad";
  IF_FLAW("compute") kernels[0].compute = NULL;
  IF_FLAW("reference") newer.known.reference = NULL;
  IF_FLAW("case") cases[0].inputs = "x=f32[7;2]";
  return &plugin;
}
