// TriMul on the matrix units of every GPU that has them, with f16 intermediates. Its products are
// the projections, one for each channel's sums, the output gate and to_out.
#include <bit>
#include <numbers>

#include "kernels/lib/mma/planning.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/trimul/mma_norms.cuh"

namespace kernelserve::trimul::on_mma {
namespace {

using Shape = mma::MediumShape;
template <typename Isa>
using Gemm = mma::BlockGemm<Isa, gpu::Half, Shape>;

template <typename Isa>
__device__ __forceinline__ float Sigmoid(float x) {
  return __fdividef(1, 1 + Isa::Exp2(-std::numbers::log2e_v<float> * x));
}

// The tile at (row, column) of a·bᵀ, for a of [m,k] and b of [n,k].
template <typename P>
__device__ __forceinline__ void MultiplyDense(P& product, const gpu::Half* a, const gpu::Half* b,
                                              int m, int n, int k, int row, int column) {
  product.Multiply(typename P::LoaderA(a, int64_t{row} * k, k, m - row, k),
                   typename P::template LoaderB<>(b, int64_t{column} * k, k, n - column, k), k);
}

// z to a and b. Neighbouring blocks share their pairs.
template <typename Isa, typename P = Gemm<Isa>>
__global__ void __launch_bounds__(P::kThreads) ProjectMmaKernel(const Slice s) {
  const int rows = 4 * s.h;
  const int top = blockIdx.x % CeilDiv(rows, Shape::kRows) * Shape::kRows;
  const int first = blockIdx.x / CeilDiv(rows, Shape::kRows) * Shape::kColumns;
  P product(*gpu::DynamicShared<typename P::Storage>());
  MultiplyDense(product, s.weights.sides.weights, s.z, rows, s.positions, s.d, top, first);
#pragma unroll
  for (int n = 0; n < P::kBlocksDown / 2 * Isa::kRows; ++n) {
    const int i = n / Isa::kRows * 2;
    const int r = n % Isa::kRows;
    const int row = min(top + P::WaveRow() + i * mma::kBlock, rows - 2 * mma::kBlock) + Isa::Row(r);
    const float bias = s.weights.sides.biases[row];
    const float gate_bias = s.weights.sides.biases[row + mma::kBlock];
#pragma unroll
    for (int j = 0; j < 4 * P::kBlocksAcross; ++j) {
      float& value = product.accum[i][j / 4].values[r][j % 4];
      value = (value + bias) *
              (Sigmoid<Isa>(product.accum[i + 1][j / 4].values[r][j % 4] + gate_bias) + kLeastGate);
    }
  }
  const int columns = s.positions - first;
  product.ForEachAccumulator(
      [&](float& sum, int j) { sum *= s.masks[first + min(j, columns - 1)]; });
  product.template Write<2>(s.sides + int64_t{top / 2} * s.positions + first, s.positions,
                            (rows - top) / 2, columns);
}

// a and b to t, for each channel of each batch. Incoming, all three are transposed, so the factors
// change places.
template <typename Isa, typename P = Gemm<Isa>>
__global__ void __launch_bounds__(P::kThreads) ContractMmaKernel(const Slice s) {
  const int side = CeilDiv(s.n, Shape::kRows);
  const int64_t plane = int64_t{blockIdx.x / (side * side)} * s.n * s.pitch;
  const mma::TilePlace place = mma::PlaceInBands(blockIdx.x % (side * side), side, side);
  const int top = place.down * Shape::kRows;
  const int left = place.across * Shape::kColumns;
  const gpu::Half* a = s.sides + plane;
  const gpu::Half* b = a + int64_t{s.h} * s.positions;
  P product(*gpu::DynamicShared<typename P::Storage>());
  MultiplyDense(product, s.incoming ? b : a, s.incoming ? a : b, s.n, s.n, s.pitch, top, left);
  const float scale = ldexpf(1, -s.sum_shift);
  product.ForEachAccumulator(
      [&](float& sum, int /*column*/) { sum = KeepNonzero(sum * scale, kLeastHalf); });
  product.Write(s.t + plane + top * s.pitch + left, s.pitch, s.n - top, s.pitch - left);
}

// A block's tile of a linear layer on every position. Neighbouring blocks share their positions.
struct LayerTile {
  __device__ explicit LayerTile(int width)
      : first(blockIdx.x / CeilDiv(width, Shape::kColumns) * Shape::kRows),
        left(blockIdx.x % CeilDiv(width, Shape::kColumns) * Shape::kColumns) {}

  int first;
  int left;
};

// z to the output gate.
template <typename Isa, typename P = Gemm<Isa>>
__global__ void __launch_bounds__(P::kThreads) GateMmaKernel(const Slice s) {
  const int width = s.gate_after ? s.d : s.h;
  const LayerTile tile(width);
  P product(*gpu::DynamicShared<typename P::Storage>());
  MultiplyDense(product, s.z, s.weights.gate.weights, s.positions, width, s.d, tile.first,
                tile.left);
  product.ForEachAccumulator([&](float& sum, int j) {
    sum = Sigmoid<Isa>(sum + s.weights.gate.biases[min(tile.left + j, width - 1)]);
  });
  product.Write(s.gate + int64_t{tile.first} * width + tile.left, width, s.positions - tile.first,
                width - tile.left);
}

template <typename P>
struct OutputShared {
  typename P::Storage product;
  int pairs[Shape::kRows];  // Fetched early, since every store waits for one.
};

// The normalised t to the output.
template <typename Isa, typename P = Gemm<Isa>>
__global__ void __launch_bounds__(P::kThreads) OutputMmaKernel(const Slice s) {
  const LayerTile tile(s.d);
  auto& shared = *gpu::DynamicShared<OutputShared<P>>();
  const int own = tile.first + threadIdx.x;
  const int own_pair = own < s.positions ? s.pairs[own] : -1;
  const int column = tile.left + P::EpilogueColumn();
  const auto biases = *reinterpret_cast<const Floats*>(s.weights.out.biases + min(column, s.d - 4));
  P product(shared.product);
  MultiplyDense(product, s.sides, s.weights.out.weights, s.positions, s.d, s.h, tile.first,
                tile.left);
  if (threadIdx.x < Shape::kRows) shared.pairs[threadIdx.x] = own_pair;
  product.template RunEpilogue<4>([&](int i, Floats quad) {
    const int pair = shared.pairs[i];
    if (pair < 0 || column >= s.d) return;
    const auto combine = [&](const Floats& other, const auto& operation) {
#pragma unroll
      for (int v = 0; v < 4; ++v) quad.values[v] = operation(quad.values[v], other.values[v]);
    };
    const auto plus = [](float a, float b) { return a + b; };
    combine(biases, plus);
    if (s.gate_after) {
      combine(LoadFloats({s.gate, DType::kF16}, int64_t{tile.first + i} * s.d + column),
              [](float a, float b) { return a * b; });
    }
    // The rounding changes nothing, but lets the compiler drop the unaligned stores.
    const int64_t at = (int64_t{pair} * s.d + column) & -4;
    if (s.residual) combine(LoadFloats(s.x, at), plus);
    gpu::StoreQuad(s.out, s.out_dtype, at, 4, quad);
  });
}

template <typename Isa>
Status RunSlice(const Slice& s, int64_t gate_width, Stream* stream) {
  constexpr int kUsualBytes = 48 << 10;  // Above this, a kernel must always ask for the same.
  const auto product = [](int64_t m, int64_t n, int64_t batches = 1) {
    return gpu::Grid{CeilDiv(m, Shape::kRows) * CeilDiv(n, Shape::kColumns) * batches,
                     Gemm<Isa>::kThreads, sizeof(OutputShared<Gemm<Isa>>)};
  };
  int norm_bytes = s.h * sizeof(ChannelRun);
  if (norm_bytes > kUsualBytes) norm_bytes = kMaxH * sizeof(ChannelRun);
  const int64_t planes = int64_t{s.positions / (s.n * s.pitch)} * s.h;
  KS_RETURN_IF_ERROR(gpu::Launch(InputNormFor(s.d),
                                 {CeilDiv(s.positions, kNormThreads / kNormLanes), kNormThreads},
                                 stream, s));
  KS_RETURN_IF_ERROR(gpu::Launch(ProjectMmaKernel<Isa>, product(4 * s.h, s.positions), stream, s));
  KS_RETURN_IF_ERROR(gpu::Launch(ContractMmaKernel<Isa>, product(s.n, s.n, planes), stream, s));
  KS_RETURN_IF_ERROR(gpu::Launch(GateMmaKernel<Isa>, product(s.positions, gate_width), stream, s));
  KS_RETURN_IF_ERROR(gpu::Launch(
      NormalizeSumsKernel, {CeilDiv(s.positions, ChannelRun::kPositions), kNormThreads, norm_bytes},
      stream, s));
  return gpu::Launch(OutputMmaKernel<Isa>, product(s.positions, s.d), stream, s);
}

// Divides the batches into slices, and the workspace among a slice's intermediates.
class Slicing {
 public:
  Slicing(const Problem& problem, int64_t workspace_limit)
      : p_(ParamsOf(problem)),
        mask_dtype_(problem.has_input(kMask) ? problem.input(kMask).dtype : DType::kBool) {
    // Batches beyond this much wait their turn; the GPU is long full by then.
    constexpr int64_t kAmple = int64_t{2} << 30;
    const int64_t fitting = std::min(workspace_limit, kAmple) / workspace_bytes();
    batches_ = std::clamp<int64_t>(std::min(fitting, mma::kMaxTiles / SumTiles()), 1, p_.batch);
  }

  int64_t workspace_bytes() const {
    BufferLayout layout;
    SliceAt({}, 0, layout);
    return layout.bytes();
  }
  int64_t SumTiles() const {
    return p_.h * CeilDiv(p_.n, Shape::kRows) * CeilDiv(p_.n, Shape::kRows);
  }

  Status Run(const LaunchArgs& args, FallbackState* fallback,
             Status (*run_slice)(const Slice&, int64_t, Stream*)) const {
    KS_RETURN_IF_ERROR(args.stream->FillBytes(fallback, 0, sizeof(*fallback)));
    for (int64_t first = 0; first < p_.batch; first += batches_) {
      BufferLayout layout;
      Slice slice = SliceAt(args, first, layout);
      slice.fallback = fallback;
      // One scale for all slices, so that the results do not depend on the workspace's size.
      if (first == 0 && slice.mask_bits != nullptr) {
        const int64_t count = p_.batch * p_.n * p_.n;
        KS_RETURN_IF_ERROR(args.stream->FillBytes(slice.mask_bits, 0, sizeof(uint32_t)));
        KS_RETURN_IF_ERROR(gpu::Launch(MaskRangeKernel, gpu::StridingGrid(CeilDiv(count, 16)),
                                       args.stream, slice.mask, count, slice.mask_bits));
      }
      KS_RETURN_IF_ERROR(run_slice(slice, GateWidth(p_), args.stream));
    }
    return {};
  }

 private:
  Slice SliceAt(const LaunchArgs& args, int64_t first_batch, BufferLayout& layout) const {
    const auto skip = [&](void* data, DType dtype, int64_t width) -> void* {
      if (data == nullptr) return nullptr;
      return static_cast<std::byte*>(data) + first_batch * p_.n * p_.n * width * SizeOf(dtype);
    };
    const auto add = [&]<typename T>(T*& pointer, int64_t count) {
      const int64_t offset = layout.Add(count * int64_t{sizeof(T)});
      if (args.workspace != nullptr) pointer = args.workspace_at<T>(offset);
    };
    const int64_t pitch = RoundUp(p_.n, mma::kChunk);
    const int64_t room = batches_ * p_.n * pitch;
    BufferLayout packed;
    Slice s = {
        .x = {skip(args.inputs[kX], p_.dtype, p_.d), p_.dtype},
        .mask = {skip(args.inputs[kMask], mask_dtype_, 1), mask_dtype_},
        .out = skip(args.outputs[kOut], p_.out_dtype, p_.d),
        .out_dtype = p_.out_dtype,
        .n = static_cast<int>(p_.n),
        .pitch = static_cast<int>(pitch),
        .d = static_cast<int>(p_.d),
        .h = static_cast<int>(p_.h),
        .positions = static_cast<int>(std::min(batches_, p_.batch - first_batch) * p_.n * pitch),
        .incoming = p_.incoming,
        .gate_after = p_.gate_after,
        .residual = p_.residual,
        .eps = p_.eps,
        .sum_shift =
            2 * kOperandBits - kSumBits + static_cast<int>(std::bit_width<uint64_t>(p_.n - 1)),
        .weights = WeightsAt(p_, args.packed, packed)};
    if (mask_dtype_ != DType::kBool) add(s.mask_bits, 1);
    add(s.pairs, room);
    add(s.masks, room);
    add(s.z, room * p_.d);
    add(s.sides, room * 2 * p_.h);
    add(s.t, room * p_.h);
    add(s.gate, room * GateWidth(p_));
    return s;
  }

  Params p_;
  DType mask_dtype_;
  int64_t batches_ = 1;
};

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const auto fits = [](int64_t size, int64_t most) {
    return size >= 32 && size <= most && size % mma::kChunk == 0;
  };
  if (p.exact) return Decline("it keeps f16 intermediates, which precision=exact rules out");
  if (!fits(p.d, kMaxD) || !fits(p.h, kMaxH) || p.n > 8192) {
    return Decline("it needs multiples of 8 from 32 for D, up to 1024, and H, up to 384, ",
                   "and N up to 8192");
  }
  const int64_t workspace_limit = options.workspace_limit - kFallbackBytes;
  const Slicing slicing(problem, workspace_limit);
  if (slicing.workspace_bytes() > workspace_limit) {
    return Decline("it needs ", slicing.workspace_bytes(), " bytes of workspace for one batch");
  }
  const auto seconds = [&](int64_t tiles, int64_t k) {
    return mma::ShapeSeconds<Shape>(tiles, k, device.processors, device);
  };
  // The linear layers have at most 5H + 2D outputs between them.
  const int64_t pair_tiles = CeilDiv(p.batch * p.n * RoundUp(p.n, mma::kChunk), Shape::kRows);
  const int64_t layer_tiles = CeilDiv(5 * p.h + 2 * p.d, Shape::kColumns);
  Plan plan = {.workspace_bytes = slicing.workspace_bytes(),
               .estimated_seconds = EstimateSeconds({.bytes = 3 * problem.cost.bytes}, device, 1) +
                                    seconds(pair_tiles * layer_tiles, p.d) +
                                    seconds(p.batch * slicing.SumTiles(), p.n),
               .packing = PlanPacking(problem)};
  return WithF32Fallback(problem, device, std::move(plan),
                         [=](const LaunchArgs& args, FallbackState* fallback) {
                           return slicing.Run(args, fallback, RunSlice<Isa>);
                         });
}

const bool kMmaRegistered =
    mma::Register({.op = "trimul", .doc = "Four products and two norms, with f16 intermediates."},
                  []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });

}  // namespace
}  // namespace kernelserve::trimul::on_mma
