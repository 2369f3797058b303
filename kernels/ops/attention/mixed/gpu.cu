// attention.mixed: a packed batch of long chunks and single tokens, as two calls. A prefill kernel
// takes a view of the batch in which the single tokens have no keys. They are gathered into a dense
// batch for the device's best decode kernel, whose results then replace those zeros.
#ifndef __HIP__

#include "kernels/core/registry.h"
#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::mixed {
namespace {

// Only Hopper has a decode kernel to gain from. The emulator runs both calls on attention.sm80.
#ifdef KS_EMULATOR
constexpr const char* kMixedArch = "wave32";
#else
constexpr const char* kMixedArch = "sm_90";
#endif

// The rows of a prefill kernel's tile.
constexpr int64_t kTileQueries = 128;

// The two calls' own inputs and outputs, in the workspace.
struct Views {
  int64_t* chunk_offsets;
  int64_t* chunk_keys;
  int64_t* token_keys;
  void* token_q;
  void* token_out;
  float* token_lse;  // Null unless asked for.
};

__device__ bool IsToken(const Params& p, int64_t sequence) {
  return PackedRange(p.cu_seqlens_q, sequence, p.q_tokens).size() == 1;
}

// A sequence without keys still costs the prefill kernel a tile for each head. So among
// neighbouring single tokens, one sequence takes the queries of up to a tile of them, and the
// others are empty.
__device__ int64_t ChunkOffset(const Params& p, int64_t index) {
  const int64_t most = Clamp(p.max_queries, 1, kTileQueries);
  const int64_t end = Clamp(RoundUp(index, most), 0, p.batch);
  // A few sequences at a time, so that their loads are in flight together.
  constexpr int kRun = 16;
  for (bool joined = index < end && IsToken(p, index - 1); joined && index < end;) {
    const int64_t first = index;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      joined &= IsToken(p, std::min(first + i, end - 1)) & (first + i < end);
      index += joined ? 1 : 0;
    }
  }
  return p.cu_seqlens_q[index];
}

// Calls body(sequence, column, count) for each pack of a row of `width`, and for each sequence.
template <typename Body>
__device__ void ForEachPack(const Params& p, int64_t width, Share share, const Body& body) {
  const int64_t packs = CeilDiv(width, gpu::kPack);
  for (int64_t i = share.first; i < p.batch * packs; i += share.step) {
    const int64_t column = i % packs * gpu::kPack;
    body(ResolveSequence(p, i / packs), column, gpu::PackCount(width - column));
  }
}

// Each job is a chain of loads, so each has blocks of its own.
constexpr int kSplitJobs = 3;

// It checks the call's own index inputs, so that an error never describes a view.
__global__ void SplitBatch(const Params p, const Views views) {
  gpu::PdlLaunchDependents();
  const int job = static_cast<int>(blockIdx.x % kSplitJobs);
  const Share share = {int64_t{blockIdx.x / kSplitJobs} * blockDim.x + threadIdx.x,
                       gpu::GridThreads() / kSplitJobs};
  if (job == 0) return CheckAndPad(p, {}, share);
  for (int64_t i = share.first; job == 1 && i <= p.batch; i += share.step) {
    views.chunk_offsets[i] = ChunkOffset(p, i);
    if (i == p.batch) break;
    const int64_t keys = ResolveSequence(p, i).keys;
    views.token_keys[i] = IsToken(p, i) ? keys : 0;
    views.chunk_keys[i] = IsToken(p, i) ? 0 : keys;
  }
  if (job == 1) return;
  const int64_t width = p.q_strides.token;
  ForEachPack(p, width, share, [&](const Sequence& s, int64_t column, int count) {
    const gpu::Pack q =
        gpu::LoadPack(p.q, p.dtype, s.q_start * width + column, IsToken(p, s.index) ? count : 0);
    gpu::StorePack(views.token_q, p.dtype, s.index * width + column, count, q);
  });
}

__global__ void ScatterTokens(const Params p, const Views views) {
  gpu::PdlWait();
  const int64_t width = p.out_strides.token;
  const Share share = {gpu::GlobalThread(), gpu::GridThreads()};
  ForEachPack(p, width, share, [&](const Sequence& s, int64_t column, int count) {
    if (!IsToken(p, s.index)) return;
    gpu::StorePack(p.out, p.dtype, s.q_start * width + column, count,
                   gpu::LoadPack(views.token_out, p.dtype, s.index * width + column, count));
  });
  if (p.lse == nullptr) return;
  for (int64_t i = share.first; i < p.batch * p.q_heads; i += share.step) {
    const Sequence s = ResolveSequence(p, i / p.q_heads);
    if (!IsToken(p, s.index)) continue;
    p.lse[s.QueryOffset(p.lse_strides, 0, i % p.q_heads)] = views.token_lse[i];
  }
}

// The call with its own lengths of keys, and with packed queries or one for each sequence.
Result<Problem> ViewOf(const Problem& problem, const Params& p, bool of_tokens) {
  NamedSpecs inputs;
  for (int i = 0; i < std::ssize(problem.inputs); ++i) {
    if (problem.has_input(i)) inputs[problem.op->inputs[i].name] = problem.input(i);
  }
  inputs["kv_lens"] = {DType::kI64, {p.batch}};
  inputs["cu_seqlens_q"].dtype = DType::kI64;
  if (of_tokens) {
    inputs.erase("cu_seqlens_q");
    inputs["q"].shape = problem.GetString("layout") == "bhsd"
                            ? Shape{p.batch, p.q_heads, 1, p.head_dim}
                            : Shape{p.batch, 1, p.q_heads, p.head_dim};
  }
  Attrs attrs = problem.attrs;
  attrs["max_seqlen_k"] = p.max_keys;  // Dense keys ignore it, but not beside kv_lens.
  std::vector<std::string> outputs = {"out"};
  if (problem.has_output(kLse)) outputs.emplace_back("lse");
  return MakeProblem(*problem.op, inputs, attrs, outputs);
}

// By name, as the registry goes by the mean length, and could choose a decode kernel or this one.
Result<PlannedKernel> PlanChunks(const Problem& chunks, const DeviceInfo& device, int64_t limit) {
  for (const char* name : {"sm90", "sm90_unaligned", "sm80"}) {
    Result<PlannedKernel> planned = Registry::Global().Select(chunks, device, name, limit);
    if (planned.ok()) return planned;
  }
  return Decline("no prefill kernel on the tensor cores takes its chunks");
}

struct MixedLauncher {
  Params params;
  int64_t offsets_at, chunk_keys_at, token_keys_at, q_at, out_at, lse_at;
  int64_t inner_at;  // The two calls run in turn, and share the rest of the workspace.
  bool pdl;
  LaunchFn chunks = nullptr;
  LaunchFn tokens = nullptr;

  Status operator()(const LaunchArgs& args) const {
    const Params p = Bind(params, args);
    const Views views = {args.workspace_at<int64_t>(offsets_at),
                         args.workspace_at<int64_t>(chunk_keys_at),
                         args.workspace_at<int64_t>(token_keys_at),
                         args.workspace_at<void>(q_at),
                         args.workspace_at<void>(out_at),
                         p.lse != nullptr ? args.workspace_at<float>(lse_at) : nullptr};
    gpu::Grid grid = gpu::StridingGrid(
        1 + p.batch * p.q_heads * CeilDiv(std::max(p.head_dim, p.value_dim), gpu::kPack));
    KS_RETURN_IF_ERROR(
        gpu::Launch(SplitBatch, {kSplitJobs * grid.blocks, grid.threads}, args.stream, p, views));

    LaunchArgs inner = args;
    inner.constant_inputs = 0;  // The views have only just been written.
    inner.workspace = args.workspace_at<void>(inner_at);
    inner.inputs[kCuSeqlensQ] = views.chunk_offsets;
    inner.inputs[kKvLens] = views.chunk_keys;
    KS_RETURN_IF_ERROR(chunks(inner));

    inner.inputs[kQ] = views.token_q;
    inner.inputs[kCuSeqlensQ] = nullptr;
    inner.inputs[kKvLens] = views.token_keys;
    inner.outputs = {views.token_out, views.token_lse};
    KS_RETURN_IF_ERROR(tokens(inner));
    grid.pdl = pdl;
    return gpu::Launch(ScatterTokens, grid, args.stream, p, views);
  }
};

Result<Plan> PlanMixed(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  if (!p.packed_q()) return Decline("it is for packed queries");
  if (p.mask.present) return Decline("it takes no mask");
  KS_ASSIGN_OR_RETURN(const Problem of_chunks, ViewOf(problem, p, false));
  KS_ASSIGN_OR_RETURN(const Problem of_tokens, ViewOf(problem, p, true));
  BufferLayout layout;
  const int64_t index_bytes = (p.batch + 1) * int64_t{sizeof(int64_t)};
  MixedLauncher launcher = {.params = p,
                            .offsets_at = layout.Add(index_bytes),
                            .chunk_keys_at = layout.Add(index_bytes),
                            .token_keys_at = layout.Add(index_bytes),
                            .q_at = layout.Add(of_tokens.input(kQ).bytes()),
                            .out_at = layout.Add(of_tokens.output(kOut).bytes()),
                            .lse_at = layout.Add(p.batch * p.q_heads * int64_t{sizeof(float)}),
                            .inner_at = layout.bytes(),
                            .pdl = gpu::SupportsPdl(device)};
  const int64_t limit = std::max<int64_t>(options.workspace_limit - layout.bytes(), 0);
  KS_ASSIGN_OR_RETURN(const PlannedKernel chunks, PlanChunks(of_chunks, device, limit));
  KS_ASSIGN_OR_RETURN(const PlannedKernel tokens,
                      Registry::Global().Select(of_tokens, device, {}, limit));
  launcher.chunks = chunks.plan.launch;
  launcher.tokens = tokens.plan.launch;
  return Plan{.config = StrCat(chunks.kernel->name, "+", tokens.kernel->name),
              .workspace_bytes = layout.bytes() +
                                 std::max(chunks.plan.workspace_bytes, tokens.plan.workspace_bytes),
              .estimated_seconds = chunks.plan.estimated_seconds + tokens.plan.estimated_seconds,
              .launch = launcher};
}

// The host cannot see the lengths. A paged batch with room for a long chunk and for a single token
// is what a server of language models sends. With few queries in the mean, it may as well hold
// several for each sequence, and the decode kernel takes either kind. That kernel also splits long
// keys, which the few tiles of a short chunk would each walk alone.
int PriorityOfMixed(const Problem& problem, const DeviceInfo& device) {
  constexpr int64_t kDecodeRows = 64;
  constexpr int64_t kLongKeys = 8192;
  const Params p = ParamsOf(problem);
  const int64_t chunk_tiles = CeilDiv(p.q_tokens, kTileQueries) * p.q_heads;
  if (p.max_keys >= kLongKeys && 4 * chunk_tiles < device.processors) return kPortablePriority - 1;
  const bool may_mix = p.paged() && p.batch > 1 && p.max_queries >= kTileQueries &&
                       p.q_tokens <= (p.batch - 1) * p.max_queries + 1 &&
                       p.q_tokens * p.group > kDecodeRows * p.batch;
  return may_mix ? kTunedPriority + 3 : kPortablePriority - 1;
}

const bool kMixedRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.mixed",
    .doc =
        "Packed chunks on a prefill kernel, and the single tokens among them on a decode kernel.",
    .backend = gpu::kBackend,
    .arch = kMixedArch,
    .priority = kTunedPriority,
    .plan = PlanMixed,
    .priority_for = PriorityOfMixed,
});

}  // namespace
}  // namespace kernelserve::attention::mixed

#endif
