// The single track's attention with its bias, mask and gate, in one launch between the two gemms.
//
// It has so little arithmetic that latency bounds it. A block takes 64 queries of one head, 16 for
// each warp, and reads q, k, v and the gate where the first gemm left them. Tiles of 64 keys arrive
// by asynchronous copies, several at a time.
#include <cfloat>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/pairformer/gpu_lanes.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/attention_pair_bias/composition.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

using attention::fmha::RowOf;
using gpu::BFloat16;
using pairformer::GatedHeads;

constexpr int kSide = 64;  // Of a tile, in queries and in keys.
constexpr int kHeadThreads = 2 * kSide;
constexpr int kWidestHead = 32;  // Smaller heads are padded with zeros.
constexpr int kKeyStages = 4;
constexpr float kVisible = 1;

// Rows are padded, so that eight of them lie in different banks.
struct KeyTile {
  BFloat16 k[kSide][kWidestHead + 8];
  BFloat16 v[kSide][kWidestHead + 8];
  BFloat16 bias[kSide][kSide + 8];
  float forced[kSide];  // kVisible, or the logit that the key has for every query.
};

class HeadBlock {
 public:
  __device__ explicit HeadBlock(const GatedHeads& args)
      : args_(args),
        n_(static_cast<int>(args.tokens)),
        size_(static_cast<int>(args.head_size)),
        width_(static_cast<int>(args.heads) * size_) {
    const uint32_t tiles = CeilDiv(n_, kSide);
    const uint32_t plane = blockIdx.x / tiles;
    const auto heads = static_cast<uint32_t>(args.heads);
    first_query_ = static_cast<int>(blockIdx.x % tiles) * kSide;
    first_token_ = int64_t{plane / heads} * n_;
    first_feature_ = static_cast<int>(plane % heads) * size_;
    bias_ = static_cast<const BFloat16*>(args.bias) + int64_t{plane} * n_ * n_;
  }

  __device__ void Run() {
    for (int tile = 0; tile < kKeyStages - 1; ++tile) Request(tile);
    uint32_t queries[2][4];
    uint32_t gates[2][4];
    LoadOwn(queries, 0);
    LoadOwn(gates, 3);
    bool sees = false;
    for (int key = threadIdx.x; key < n_ && !sees; key += kHeadThreads) sees = Mask(key) != 0;
    const float if_hidden = __syncthreads_or(sees) != 0 ? -INFINITY
                            : args_.unmask_empty        ? kVisible
                                                        : 0;
    // A thread reads a key's mask one tile ahead.
    const auto mask_of = [&](int key) { return Mask(min(key, n_ - 1)); };
    float mask = mask_of(threadIdx.x);
    for (int tile = 0; tile * kSide < n_; ++tile) {
      if (const int key = tile * kSide + threadIdx.x; threadIdx.x < kSide) {
        Stage(tile).forced[threadIdx.x] = key >= n_ ? -INFINITY : mask != 0 ? kVisible : if_hidden;
        mask = mask_of(key + kSide);
      }
      sm90::WaitCopies<kKeyStages - 2>();
      __syncthreads();
      Request(tile + kKeyStages - 1);
      Attend(Stage(tile), queries);
    }
    Store(gates);
  }

 private:
  __device__ static KeyTile& Stage(int tile) {
    return sm90::DynamicShared<KeyTile[kKeyStages]>()[tile % kKeyStages];
  }

  __device__ float Mask(int key) const {
    const TensorRef mask = args_.mask;
    return mask.data == nullptr ? 1 : gpu::LoadFloat(mask.data, mask.dtype, first_token_ + key);
  }

  // The head in a token's q, k, v or gate. Tokens past the end repeat the last.
  __device__ const BFloat16* Head(int token, int tensor) const {
    return static_cast<const BFloat16*>(args_.projected) +
           ((first_token_ + min(token, n_ - 1)) * 4 + tensor) * width_ + first_feature_;
  }

  __device__ int OwnQuery(int half) const {
    return first_query_ + threadIdx.x / 32 * 16 + sm90::LaneIndex() / 4 + 8 * half;
  }

  __device__ void LoadOwn(uint32_t (&fragments)[2][4], int tensor) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const BFloat16* at = Head(OwnQuery(i % 2), tensor) + i / 2 * 8 + threadIdx.x % 4 * 2;
      fragments[i / 4][i % 4] =
          i / 2 * 8 < size_ ? __ldcg(reinterpret_cast<const uint32_t*>(at)) : 0;
    }
  }

  __device__ void Request(int tile) const {
    const int first_key = tile * kSide;
    KeyTile& stage = Stage(tile);
    if (first_key < n_) {
      const int feature = threadIdx.x % 4 * 8;
      const int bytes = feature < size_ ? 16 : 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int key = i * kSide / 2 + threadIdx.x / 4;
        const BFloat16* k = Head(first_key + key, 1) + min(feature, size_ - 8);
        sm90::CopyAsync(sm90::SharedAddress(&stage.k[key][feature]), k, bytes);
        sm90::CopyAsync(sm90::SharedAddress(&stage.v[key][feature]), k + width_, bytes);
      }
      RequestBias(stage, first_key);
    }
    sm90::CommitCopies();
  }

  __device__ void RequestBias(KeyTile& stage, int first_key) const {
    const auto line = [&](int query) {
      return bias_ + int64_t{min(first_query_ + query, n_ - 1)} * n_;
    };
    if (n_ % 8 == 0) {
      const int key = threadIdx.x % 8 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = i * kSide / 4 + threadIdx.x / 8;
        sm90::CopyAsync(sm90::SharedAddress(&stage.bias[query][key]),
                        line(query) + min(first_key + key, n_ - 8), 16);
      }
      return;
    }
    // The lines are not aligned for the copies.
    const int key = threadIdx.x % kSide;
    const int first = threadIdx.x / kSide;
    BFloat16 values[kSide / 2];
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i)
      values[i] = line(first + 2 * i)[min(first_key + key, n_ - 1)];
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) stage.bias[first + 2 * i][key] = values[i];
  }

  __device__ void Score(float (&logits)[kSide / 2], const KeyTile& stage,
                        const uint32_t (&queries)[2][4]) const {
    const int lane = sm90::LaneIndex();
    const float scale = rsqrtf(static_cast<float>(size_));
    uint32_t biases[4];
#pragma unroll
    for (int group = 0; group < kSide / 8; ++group) {
      uint32_t keys[4];
      sm90::LoadMatrices(keys, sm90::SharedAddress(&stage.k[8 * group + lane % 8][lane / 8 * 8]));
      float scores[4] = {};
      sm80::WarpMma<BFloat16>(scores, queries[0], keys[0], keys[1]);
      sm80::WarpMma<BFloat16>(scores, queries[1], keys[2], keys[3]);
      if (group % 2 == 0) {
        sm90::LoadMatrices(
            biases, sm90::SharedAddress(
                        &stage.bias[threadIdx.x / 32 * 16 + lane % 16][8 * (group + lane / 16)]));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 bias = gpu::Unpack2<BFloat16>(biases[group % 2 * 2 + i / 2]);
        const float forced = stage.forced[8 * group + lane % 4 * 2 + i % 2];
        logits[4 * group + i] =
            forced == kVisible ? fmaf(scores[i], scale, i % 2 == 0 ? bias.x : bias.y) : forced;
      }
    }
  }

  // One step of the online softmax.
  __device__ void Attend(const KeyTile& stage, const uint32_t (&queries)[2][4]) {
    float logits[kSide / 2];
    Score(logits, stage, queries);
    float top[2] = {top_[0], top_[1]};
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) top[RowOf(i)] = fmaxf(top[RowOf(i)], logits[i]);
    const auto exp = [](float x) { return sm90::FastExp2(x * sm90::kLog2OfE); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = attention::fmha::QuadMax(top[half]);
      const float factor = exp(top_[half] - top[half]);
      top_[half] = top[half];
      sums_[half] *= factor;
#pragma unroll
      for (int i = 0; i < 8; ++i) out_[i / 2][2 * half + i % 2] *= factor;
    }
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      logits[i] = exp(logits[i] - top[RowOf(i)]);
      sums_[RowOf(i)] += logits[i];
    }
    const int lane = sm90::LaneIndex();
#pragma unroll
    for (int step = 0; step < kSide / 16; ++step) {
      uint32_t probs[4];
      sm90::PackFragment<BFloat16>(probs, logits, step);
#pragma unroll
      for (int group = 0; group < kWidestHead / 8; group += 2) {
        uint32_t values[4];
        sm90::LoadMatrices<true>(
            values, sm90::SharedAddress(&stage.v[16 * step + lane % 16][8 * (group + lane / 16)]));
        sm80::WarpMma<BFloat16>(out_[group], probs, values[0], values[1]);
        sm80::WarpMma<BFloat16>(out_[group + 1], probs, values[2], values[3]);
      }
    }
  }

  __device__ void Store(const uint32_t (&gates)[2][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = 1 / attention::fmha::QuadSum(sums_[half]);
      BFloat16* head = static_cast<BFloat16*>(args_.gated) +
                       (first_token_ + OwnQuery(half)) * width_ + first_feature_;
#pragma unroll
      for (int group = 0; group < kWidestHead / 8; ++group) {
        if (OwnQuery(half) >= n_ || 8 * group >= size_) continue;
        const float2 logits = gpu::Unpack2<BFloat16>(gates[group / 2][group % 2 * 2 + half]);
        const auto gated = [&](int i, float logit) {
          return sm90::TimesSigmoid(out_[group][2 * half + i] * factor, -sm90::kLog2OfE * logit);
        };
        reinterpret_cast<uint32_t*>(head + 8 * group)[threadIdx.x % 4] =
            gpu::Pack2<BFloat16>(gated(0, logits.x), gated(1, logits.y));
      }
    }
  }

  const GatedHeads& args_;
  int n_, size_, width_;
  int first_query_ = 0;
  int first_feature_ = 0;
  int64_t first_token_ = 0;
  const BFloat16* bias_ = nullptr;
  float top_[2] = {-FLT_MAX, -FLT_MAX};
  float sums_[2] = {};  // Of the thread's own keys.
  float out_[kWidestHead / 8][4] = {};
};

__global__ void __launch_bounds__(kHeadThreads)
    AttendAndGate(const __grid_constant__ GatedHeads args) {
  HeadBlock block(args);
  gpu::PdlBegin();
  block.Run();
}

Status LaunchHeads(Stream* stream, const GatedHeads& args) {
  return gpu::Launch(AttendAndGate,
                     {.blocks = args.batch * args.heads * CeilDiv(args.tokens, kSide),
                      .threads = kHeadThreads,
                      .shared_bytes = kKeyStages * sizeof(KeyTile),
                      .pdl = true},
                     stream, args);
}

Result<Plan> PlanHeads(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const pairformer::GatedAttention layer = LayerOf(problem);
  const int64_t heads = HeadsOf(layer, problem);
  const int64_t width = problem.input(kQWeight).dim(0);
  if (pairformer::OptionsOf(problem).product != DType::kBF16) {
    return Decline("it multiplies in bf16");
  }
  if (layer.z < 0 && problem.input(kBiasWeight).dtype != DType::kBF16) {
    return Decline("it needs a bias in bf16");
  }
  if (width / heads > kWidestHead || width / heads % 8 != 0) {
    return Decline("it needs heads of 8, 16, 24 or 32");
  }
  if (layer.batch * layer.tokens > INT32_MAX / width) {
    return Decline("it needs fewer than 2^31 values of q");
  }
  const auto run = [](const LaunchArgs& args, const pairformer::Step& step) {
    return pairformer::LaunchStep(step, true, args.stream);
  };
  return PlanGatedAttention(layer, run, problem, device, options, LaunchHeads);
}

const bool kHeadsRegistered =
    gpu::RegisterSm90Kernel("attention_pair_bias", "pair_bias, and one launch between two gemms.",
                            PlanHeads) &&
    gpu::RegisterSm90Kernel("gated_attention", "One launch between two gemms.", PlanHeads);

}  // namespace
}  // namespace kernelserve::attention_pair_bias
