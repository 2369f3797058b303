// The whole interface between kernelserve and a plug-in, in C11 or C++. A plug-in is a shared
// library that defines KernelservePlugin and links to nothing of ours. docs/plugins.md is the
// guide.
//
// Every struct but KsErrorWord, which never changes, starts with its own size, and only ever grows
// at its end. So a plug-in works with any server of its KS_PLUGIN_VERSION: a field that the
// plug-in's header lacked counts as zero, and one that the server lacks must be zero. Before
// reading a field that was added later, check the struct_size that the server gave.
//
// Callbacks are called from many threads at once, and must not throw. What the server passes to one
// is valid until it returns.
#pragma once

// NOLINTBEGIN(modernize-use-using, modernize-use-nullptr): this is also C.
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

// Changes only when old plug-ins would no longer work.
#define KS_PLUGIN_VERSION 1
#define KS_MAX_RANK 8

// Dtypes, with the protocol's numbers.
#define KS_F32 1
#define KS_F16 2
#define KS_BF16 3
#define KS_E4M3 4
#define KS_E8M0 5
#define KS_I32 6
#define KS_I64 7
#define KS_U8 8
#define KS_BOOL 9
#define KS_DTYPE_BIT(dtype) (1U << (dtype))

#define KS_ATTR_BOOL 1
#define KS_ATTR_INT 2
#define KS_ATTR_FLOAT 3
#define KS_ATTR_STRING 4
#define KS_ATTR_DTYPE 5

#define KS_BACKEND_CPU 1
#define KS_BACKEND_CUDA 2
#define KS_BACKEND_HIP 3

// Of the kernels that take a problem, the highest runs. Of equals, the server's own does.
#define KS_PRIORITY_FALLBACK (-10)  // Runs when it is asked for by name, or all others decline.
#define KS_PRIORITY_PORTABLE 0      // The selftest fails a kernel of this priority that declines.
#define KS_PRIORITY_PREFERRED 30    // Above every kernel of the server's.

#define KS_TIER_SMALL 0
#define KS_TIER_MEDIUM 1
#define KS_TIER_LARGE 2

// What a callback returns for success. For anything else, it returns KsFail(...).
#define KS_OK 0

// ---- What the server passes ----

// Dense and row-major.
typedef struct KsTensor {
  size_t struct_size;
  const char* name;
  int32_t dtype;
  int32_t rank;
  int64_t shape[KS_MAX_RANK];
  int64_t elements;
  // Null in `infer` and `plan`. For a kernel it is on the device, and aligned to 256 bytes.
  void* data;
} KsTensor;

typedef struct KsAttr {
  size_t struct_size;
  const char* name;
  int64_t int_value;  // Of an int, a bool or a dtype.
  double float_value;
  const char* text;  // Of a string or a dtype.
} KsAttr;

// One call of an operator. The lists are in the schema's order, with null for what is absent.
typedef struct KsCall {
  size_t struct_size;
  const KsTensor* const* inputs;
  size_t input_count;
  KsTensor* const* outputs;
  size_t output_count;
  const KsAttr* const* attrs;
  size_t attr_count;
  void* user_data;  // Of the KsOp or the KsKernel whose callback this is.
  char* message;    // For KsFail.
  size_t message_size;
} KsCall;

typedef struct KsCost {
  size_t struct_size;
  double flops;
  double bytes;  // Left at 0, it is every input and output once.
} KsCost;

typedef struct KsDevice {
  size_t struct_size;
  const char* id;               // "cpu" or "cuda:0".
  const char* arch;             // "x86_64", "sm_90" or "gfx942".
  int64_t processors;           // Multiprocessors, or CPU threads.
  int64_t shared_memory_bytes;  // The most that one block can have.
} KsDevice;

typedef struct KsPlan {
  size_t struct_size;
  const KsDevice* device;
  int64_t workspace_limit;
  // An index into KsKernel.configs. It comes as -1 if the kernel may choose; left so, it is 0.
  int32_t config;
  int64_t workspace_bytes;
  // For admission and the watchdog, so err long. It comes as a guess from the operator's cost.
  double estimated_seconds;
} KsPlan;

// How a kernel reports a bad index or offset in its inputs, in place of trapping. It starts zeroed.
// Set `code` with an atomic compare-and-swap from 0, and the rest only if that succeeds.
typedef struct KsErrorWord {
  uint32_t code;
  int64_t position;
  int64_t value;
} KsErrorWord;

// Outputs and the workspace start with arbitrary bytes, and overlap nothing. A kernel must write
// every byte of each output: what it leaves could be another client's data.
typedef struct KsLaunch {
  size_t struct_size;
  const KsDevice* device;
  int32_t config;
  void* workspace;
  KsErrorWord* error;
  void* stream;  // On a GPU: the cudaStream_t or hipStream_t, whose device is current.
  // On the CPU: runs body(context, task) for each task below `tasks` on the server's threads.
  void (*parallel_for)(int64_t tasks, void (*body)(const void* context, int64_t task),
                       const void* context);
} KsLaunch;

// One row, which is a run along the last axis, for a reference to compute.
typedef struct KsRow {
  size_t struct_size;
  const char* result;  // The name of an output, or of an input that is changed in place.
  int64_t index;
  int64_t length;
  double* values;
  // If 0, compute in double throughout. Otherwise round as a plain implementation would: the
  // difference between the two sets the tolerance.
  int32_t plain;
  double (*load)(const KsTensor* input, int64_t element);
  double (*round_to)(int32_t dtype, double value);
} KsRow;

// ---- What a plug-in declares ----

typedef struct KsInputDef {
  size_t struct_size;
  const char* name;
  const char* doc;
  uint32_t dtypes;  // KS_DTYPE_BIT(KS_F32) | ...
  int32_t optional;
  int32_t in_place;  // The operator changes it, so it must be a resident tensor.
} KsInputDef;

typedef struct KsOutputDef {
  size_t struct_size;
  const char* name;
  const char* doc;
  int32_t on_request;  // Computed only when asked for by name.
} KsOutputDef;

typedef struct KsAttrDef {
  size_t struct_size;
  const char* name;
  const char* doc;
  int32_t type;
  const char* default_value;  // As text. Without one, the attribute may be absent.
  const char* choices;        // For a string or a dtype, with spaces between them. Null allows any.
} KsAttrDef;

typedef struct KsOp {
  size_t struct_size;
  const char* name;
  const char* doc;
  const KsInputDef* inputs;
  size_t input_count;
  const KsOutputDef* outputs;
  size_t output_count;
  const KsAttrDef* attrs;
  size_t attr_count;
  // Checks what the schema cannot, and sets the dtype, rank and shape of every output.
  int (*infer)(const KsCall* call, KsCost* cost);
  // For kernels that use the error word: says what it means, through KsFail.
  int (*describe_error)(const KsCall* call, const KsErrorWord* word);
  // Fills row->values from the inputs, which are on the host. Cases need it.
  void (*reference)(const KsCall* call, const KsRow* row);
  // Unless both are 0, they replace the common accuracy rule.
  double absolute_tolerance;
  double relative_tolerance;
  void* user_data;
} KsOp;

typedef struct KsKernel {
  size_t struct_size;
  const char* op;      // One of this plug-in, of an earlier one, or of the server.
  const char* family;  // The kernel's name is OP.FAMILY.
  const char* doc;
  int32_t backend;
  const char* arch;  // The one architecture that it needs. Null for any.
  int32_t priority;
  const char* configs;  // The names of its variants, with spaces between them. May be null.
  // Failing declines the problem. Without it, the kernel takes every problem. No callback sees one
  // whose outputs are all empty, unless the operator changes an input or has `describe_error`.
  int (*plan)(const KsCall* call, KsPlan* plan);
  // For the CPU: does the work.
  void (*compute)(const KsCall* call, const KsLaunch* launch);
  // For a GPU: only enqueues on launch->stream, with no allocation and no synchronisation.
  int (*enqueue)(const KsCall* call, const KsLaunch* launch);
  void* user_data;
} KsKernel;

// A case for the selftest, of any operator that has a reference.
typedef struct KsCase {
  size_t struct_size;
  const char* op;
  const char* name;
  const char* inputs;   // "a=f32[3,5] b=f32[5]".
  const char* attrs;    // "alpha=2 causal=true". May be null.
  const char* outputs;  // Those that are computed only on request. May be null.
  // An input's element. `normal` is a draw from N(0,1), which is the element if this is null.
  double (*fill)(const char* input, int64_t element, double normal);
  int32_t tier;
  const char* error;  // If set, the call must be refused with this text in its message.
} KsCase;

typedef struct KsPlugin {
  size_t struct_size;
  int32_t version;  // KS_PLUGIN_VERSION. These two fields are the same in every version.
  const KsOp* ops;
  size_t op_count;
  const KsKernel* kernels;
  size_t kernel_count;
  const KsCase* cases;
  size_t case_count;
} KsPlugin;

// Called once, after the device is open. The server copies the declarations.
__attribute__((visibility("default"))) const KsPlugin* KernelservePlugin(void);

// ---- Helpers ----

#define KS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

__attribute__((format(printf, 2, 3))) static inline int KsFail(const KsCall* call,
                                                               const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(call->message, call->message_size, format, arguments);
  va_end(arguments);
  return 1;
}

// By name, or null. Use these for the server's operators, whose schemas may grow.
static inline const KsTensor* KsFindTensor(const KsCall* call, const char* name) {
  for (size_t i = 0; i < call->input_count; ++i) {
    if (call->inputs[i] && strcmp(call->inputs[i]->name, name) == 0) return call->inputs[i];
  }
  for (size_t i = 0; i < call->output_count; ++i) {
    if (call->outputs[i] && strcmp(call->outputs[i]->name, name) == 0) return call->outputs[i];
  }
  return NULL;
}

static inline const KsAttr* KsFindAttr(const KsCall* call, const char* name) {
  for (size_t i = 0; i < call->attr_count; ++i) {
    if (call->attrs[i] && strcmp(call->attrs[i]->name, name) == 0) return call->attrs[i];
  }
  return NULL;
}

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-use-using, modernize-use-nullptr)
