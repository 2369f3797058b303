// kv_append.portable. No token may be copied before every slot is known to be good, and of the
// tokens with one slot only the last is copied.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/kv_append/op.h"

namespace kernelserve::kv_append {
namespace {

constexpr int kThreads = 256;
// Up to this many tokens, as in a decode step, each block reads every slot: one launch does all.
constexpr int64_t kFewTokens = 1024;

struct Tensors {
  const void* k;
  const void* v;
  void* k_cache;
  void* v_cache;
};

// For many tokens.
struct Claims {
  uint32_t* failed;
  int64_t* slots;  // A private copy, since slots in shared memory could change after their check.
  // For each slot of the cache, the last token that names it. Other slots' entries are not set.
  unsigned long long* owners;
};

template <typename Word>
__device__ void CopyWords(const Params& p, const void* from, void* to, int64_t row_bytes,
                          int64_t token, int64_t slot) {
  const int64_t words = row_bytes / sizeof(Word);
  for (int64_t i = threadIdx.x; i < p.heads * words; i += kThreads) {
    const int64_t head = i / words;
    const int64_t word = i - head * words;
    static_cast<Word*>(to)[p.cache.At(slot, head) * words + word] =
        static_cast<const Word*>(from)[p.source.At(token, head) * words + word];
  }
}

// By the whole block.
__device__ void CopyToken(const Params& p, const Tensors& t, int64_t token, int64_t slot) {
  const auto copy = [&](const void* from, void* to, int64_t row_bytes) {
    if (row_bytes % sizeof(uint4) == 0) {
      CopyWords<uint4>(p, from, to, row_bytes, token, slot);
    } else {
      CopyWords<uint16_t>(p, from, to, row_bytes, token, slot);
    }
  };
  copy(t.k, t.k_cache, p.k_row_bytes);
  copy(t.v, t.v_cache, p.v_row_bytes);
}

__global__ void __launch_bounds__(kThreads)
    AppendFew(Params p, Tensors t, EarlierErrors earlier, ErrorWord* error) {
  if (earlier.Skip(error)) return;
  const int64_t token = blockIdx.x;
  const int64_t slot = p.slots[token];
  bool skip = slot == kSkippedSlot || !p.IsLegal(slot);
  for (int64_t other = threadIdx.x; other < p.tokens; other += kThreads) {
    const int64_t other_slot = p.slots[other];
    skip = skip || !p.IsLegal(other_slot) || (other > token && other_slot == slot);
  }
  if (threadIdx.x == 0 && !p.IsLegal(slot)) gpu::ReportError(error, kBadSlot, token, slot);
  if (__syncthreads_or(skip) == 0) CopyToken(p, t, token, slot);
}

__global__ void CheckSlots(Params p, Claims claims, EarlierErrors earlier, ErrorWord* error) {
  if (earlier.Skip(error)) {
    *claims.failed = 1;
    return;
  }
  for (int64_t token = gpu::GlobalThread(); token < p.tokens; token += gpu::GridThreads()) {
    const int64_t slot = claims.slots[token] = p.slots[token];
    if (!p.IsLegal(slot)) {
      if (atomicExch(claims.failed, 1U) == 0) gpu::ReportError(error, kBadSlot, token, slot);
    } else if (slot != kSkippedSlot) {
      claims.owners[slot] = 0;
    }
  }
}

__global__ void ClaimSlots(Params p, Claims claims) {
  if (*claims.failed != 0) return;
  for (int64_t token = gpu::GlobalThread(); token < p.tokens; token += gpu::GridThreads()) {
    const int64_t slot = claims.slots[token];
    if (slot != kSkippedSlot) atomicMax(&claims.owners[slot], token);
  }
}

__global__ void __launch_bounds__(kThreads, 4) AppendClaimed(Params p, Tensors t, Claims claims) {
  if (*claims.failed != 0) return;
  for (int64_t token = blockIdx.x; token < p.tokens; token += gridDim.x) {
    const int64_t slot = claims.slots[token];
    if (slot != kSkippedSlot && static_cast<int64_t>(claims.owners[slot]) == token) {
      CopyToken(p, t, token, slot);
    }
  }
}

Status AppendMany(const Params& p, const Tensors& tensors, const Claims& claims,
                  const LaunchArgs& args) {
  const gpu::Grid thread_each = gpu::StridingGrid(p.tokens);
  const gpu::Grid block_each = gpu::StridingGrid(p.tokens * kThreads, kThreads);
  KS_RETURN_IF_ERROR(args.stream->FillBytes(claims.failed, 0, sizeof(*claims.failed)));
  KS_RETURN_IF_ERROR(
      gpu::Launch(CheckSlots, thread_each, args.stream, p, claims, args.earlier, args.error));
  KS_RETURN_IF_ERROR(gpu::Launch(ClaimSlots, thread_each, args.stream, p, claims));
  return gpu::Launch(AppendClaimed, block_each, args.stream, p, tensors, claims);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Params params = ParamsOf(problem);
  const bool few = params.tokens <= kFewTokens;
  BufferLayout layout;
  const int64_t failed = layout.Add(sizeof(uint32_t));
  const int64_t slots = layout.Add(params.tokens * sizeof(int64_t));
  const int64_t owners = layout.Add(params.capacity * sizeof(int64_t));
  const auto launch = [=](const LaunchArgs& args) {
    Params p = params;
    p.slots.data = args.inputs[kSlots];
    const Tensors tensors = {args.inputs[kK], args.inputs[kV], args.inputs[kKCache],
                             args.inputs[kVCache]};
    if (few)
      return gpu::Launch(AppendFew, {p.tokens, kThreads}, args.stream, p, tensors, args.earlier,
                         args.error);
    const Claims claims = {args.workspace_at<uint32_t>(failed), args.workspace_at<int64_t>(slots),
                           args.workspace_at<unsigned long long>(owners)};
    return AppendMany(p, tensors, claims, args);
  };
  // One block copies a token, so few tokens use only part of the device.
  const auto busy = static_cast<double>(std::clamp<int64_t>(params.tokens, 1, device.processors));
  return Plan{
      .workspace_bytes = few ? 0 : layout.bytes(),
      .estimated_seconds = EstimateSeconds(problem.cost, device, 1) * device.processors / busy,
      .launch = launch,
      .skips_after_error = true};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "kv_append", "Checks every slot, then copies each token with one block.", PlanPortable);

}  // namespace
}  // namespace kernelserve::kv_append
