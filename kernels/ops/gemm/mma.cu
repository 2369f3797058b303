// gemm on the matrix units of every GPU that has them.
#include "kernels/lib/mma/planning.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/gemm/epilogue.cuh"

namespace kernelserve::gemm {
namespace {

// An operand as lines of k values: a's rows, or b's columns.
struct Operand {
  Strides strides;
  int64_t lines;
  int64_t line_stride;
  int64_t depth_stride;

  bool InChunks(int64_t pitch, int64_t length) const {
    const auto whole = [](int64_t size) { return size % mma::kChunk == 0; };
    return whole(pitch) && whole(length) && std::ranges::all_of(strides.batch, whole);
  }
  bool LoadsAlong(int64_t k) const { return depth_stride == 1 && InChunks(line_stride, k); }
  bool LoadsAcross() const { return line_stride == 1 && InChunks(depth_stride, lines); }
};

// Copies an operand that the GEMM cannot load into dense lines, padded with zeros to whole chunks.
struct Repacking {
  Operand operand = {};
  int64_t batches = 0;  // 1 if one matrix serves all; 0 if there is nothing to copy.
  int64_t pitch = 0;
  int64_t offset = 0;

  KS_HOST_DEVICE int64_t chunks() const { return batches * operand.lines * pitch / mma::kChunk; }
};

// Also gives the copy's batch strides.
Repacking PlanRepacking(const Params& params, const Operand& operand, BufferLayout& layout,
                        Strides& strides) {
  const bool one = std::ranges::count(operand.strides.batch, 0) == kMaxBatchRank;
  Repacking copy = {operand, one ? 1 : params.batch, RoundUp(params.k, mma::kChunk)};
  copy.offset = layout.Add(copy.chunks() * int64_t{sizeof(uint4)});
  int64_t stride = one ? 0 : operand.lines * copy.pitch;
  for (int axis = params.batch_rank - 1; axis >= 0; --axis) {
    strides.batch[axis] = stride;
    stride *= params.batch_shape[axis];
  }
  return copy;
}

__global__ void RepackKernel(const Params params, const Repacking copy, const uint16_t* from,
                             gpu::Vector<uint16_t>* to) {
  const Operand& operand = copy.operand;
  const int64_t line_chunks = copy.pitch / mma::kChunk;
  for (int64_t i = gpu::GlobalThread(); i < copy.chunks(); i += gpu::GridThreads()) {
    const int64_t batch = i / (operand.lines * line_chunks);
    const int64_t within = i - batch * operand.lines * line_chunks;
    // Neighbouring threads read neighbouring values.
    const bool along = operand.depth_stride == 1;
    const int64_t inner = along ? line_chunks : operand.lines;
    const int64_t line = along ? within / inner : within % inner;
    const int64_t chunk = along ? within % inner : within / inner;
    const uint16_t* source =
        from + params.BatchOffset(operand.strides, batch) + line * operand.line_stride;
    gpu::Vector<uint16_t> values;
#pragma unroll
    for (int v = 0; v < mma::kChunk; ++v) {
      const int64_t l = chunk * mma::kChunk + v;
      values.values[v] = l < params.k ? source[l * operand.depth_stride] : 0;
    }
    to[(batch * operand.lines + line) * line_chunks + chunk] = values;
  }
}

// One tile's place in the output, and its inputs.
struct MmaTask {
  int64_t batch;
  int64_t row;
  int64_t column;
  int64_t a_first;
  int64_t b_first;
  EpilogueOffsets offsets;
};

// A launch of its own, which keeps it out of every instance of the GEMM.
__global__ void CheckCIndexKernel(const Params params, const Pointers pointers) {
  CheckCIndex(params, pointers);
}

template <typename Gemm>
struct MmaShared {
  typename Gemm::Storage gemm;
  MmaTask task;  // The accumulators leave no registers for it.
};

template <typename Gemm, bool kAcross>
__global__ void __launch_bounds__(Gemm::kThreads)
    GemmMmaKernel(const Params params, const Pointers pointers) {
  using Shape = typename Gemm::Shape;
  auto& [storage, task] = *gpu::DynamicShared<MmaShared<Gemm>>();
  if (threadIdx.x == 0) {
    const auto down = static_cast<int>(CeilDiv(params.m, Shape::kRows));
    const auto across = static_cast<int>(CeilDiv(params.n, Shape::kColumns));
    const auto tile = static_cast<int>(blockIdx.x);
    const mma::TilePlace place = mma::PlaceInBands(tile % (down * across), down, across);
    const int64_t batch = tile / (down * across);
    const int64_t row = int64_t{place.down} * Shape::kRows;
    const int64_t column = int64_t{place.across} * Shape::kColumns;
    task = {batch,
            row,
            column,
            params.BatchOffset(params.a, batch) + row * params.a.row,
            params.BatchOffset(params.b, batch) + column * params.b.column,
            OffsetsOf(params, pointers, batch)};
  }
  __syncthreads();
  Gemm gemm(storage);
  gemm.Multiply(
      typename Gemm::LoaderA(pointers.a, task.a_first, params.a.row, params.m - task.row, params.k),
      typename Gemm::template LoaderB<kAcross>(pointers.b, task.b_first,
                                               kAcross ? params.b.row : params.b.column,
                                               params.n - task.column, params.k),
      params.k);
  const MmaTask own = task;
  const bool plain = !params.has_c && !params.has_y && params.activation == Activation::kNone;
  if (plain && params.out_dtype == params.dtype && params.n % mma::kChunk == 0) {
    gemm.ForEachAccumulator([&](float& sum, int /*column*/) { sum *= params.alpha; });
    const int64_t first = (own.batch * params.m + own.row) * params.n + own.column;
    gemm.Write(static_cast<typename Gemm::Element*>(pointers.out) + first, params.n,
               params.m - own.row, params.n - own.column);
    return;
  }
  const int64_t column = own.column + Gemm::EpilogueColumn();
  const int64_t left = params.n - column;
  gemm.RunEpilogue([&](int i, gpu::Quad quad) {
    const int64_t row = own.row + i;
    if (row >= params.m || left <= 0) return;
    const int64_t index = (own.batch * params.m + row) * params.n + column;
    if (plain) {
      for (float& value : quad.values) value *= params.alpha;
    } else {
      // Each turn finishes the first value and moves it to the end: one copy of the code.
#pragma unroll 1
      for (int v = 0; v < 4; ++v) {
        const float (&q)[4] = quad.values;
        const float done =
            v < left ? Finish(params, pointers, own.offsets, row, column + v, q[0]) : 0;
        quad = {{q[1], q[2], q[3], done}};
      }
    }
    gpu::StoreQuad(pointers.out, params.out_dtype, index, left, quad);
  });
}

// The problem as the GEMM sees it, after any copies.
struct RepackedProblem {
  Params given;
  Params params;
  Repacking a;
  Repacking b;
  bool b_across = false;
  BufferLayout layout;

  explicit RepackedProblem(const Params& p) : given(p), params(p) {
    const Operand left = {p.a, p.m, p.a.row, p.a.column};
    const Operand right = {p.b, p.n, p.b.column, p.b.row};
    if (!left.LoadsAlong(p.k)) {
      a = PlanRepacking(p, left, layout, params.a);
      params.a.row = a.pitch;
    }
    if (right.LoadsAlong(p.k)) return;
    b_across = right.LoadsAcross();
    if (b_across) return;
    b = PlanRepacking(p, right, layout, params.b);
    params.b.column = b.pitch;
  }

  Result<Pointers> Prepare(const LaunchArgs& args) const {
    Pointers pointers = PointersOf(args);
    const auto repack = [&](const Repacking& copy, const void*& data) {
      if (copy.batches == 0) return Status();
      auto* to = args.workspace_at<gpu::Vector<uint16_t>>(copy.offset);
      return gpu::Launch(RepackKernel, gpu::StridingGrid(copy.chunks()), args.stream, given, copy,
                         static_cast<const uint16_t*>(std::exchange(data, to)), to);
    };
    KS_RETURN_IF_ERROR(repack(a, pointers.a));
    KS_RETURN_IF_ERROR(repack(b, pointers.b));
    if (given.has_c_index) {
      KS_RETURN_IF_ERROR(gpu::Launch(CheckCIndexKernel, {1, 256}, args.stream, given, pointers));
    }
    return pointers;
  }
};

template <typename Shape>
int64_t CountTiles(const Params& params) {
  return params.batch * CeilDiv(params.m, Shape::kRows) * CeilDiv(params.n, Shape::kColumns);
}

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, kBScale));
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (params.empty() || params.k == 0) return Decline("it needs sizes of 1 or more");
  if (params.k > mma::kMaxDepth || CountTiles<mma::SmallShape>(params) > mma::kMaxTiles) {
    return Decline("it needs K of at most 2^30, and at most 2^22 tiles");
  }
  if (1.0 * params.batch * std::max(params.m, params.n) * params.k > 0x1p56) {
    return Decline("its operands are too large to copy");
  }
  const RepackedProblem repacked(params);
  const int64_t workspace_bytes = repacked.layout.bytes();
  if (workspace_bytes > std::max<int64_t>(options.workspace_limit, 0)) {
    return Decline("it needs ", workspace_bytes, " bytes of workspace to rearrange its operands");
  }
  const Cost traffic = {.bytes = problem.cost.bytes + 3.0 * workspace_bytes};
  return mma::ChooseShape(options, [&]<typename Shape>() {
    const int64_t tiles = CountTiles<Shape>(params);
    return gpu::Dispatch16Bit(params.dtype, [&]<typename T>() {
      using Gemm = mma::BlockGemm<Isa, T, Shape>;
      const auto kernel =
          repacked.b_across ? GemmMmaKernel<Gemm, true> : GemmMmaKernel<Gemm, false>;
      const gpu::Grid grid = {tiles, Gemm::kThreads, sizeof(MmaShared<Gemm>)};
      return Plan{
          .workspace_bytes = workspace_bytes,
          .estimated_seconds = EstimateSeconds(traffic, device, 1) +
                               mma::ShapeSeconds<Shape>(tiles, params.k, device.processors, device),
          .launch = [=](const LaunchArgs& args) -> Status {
            KS_ASSIGN_OR_RETURN(const Pointers pointers, repacked.Prepare(args));
            return gpu::Launch(kernel, grid, args.stream, repacked.params, pointers);
          }};
    });
  });
}

const bool kMmaRegistered =
    mma::Register({.op = "gemm",
                   .doc = "Pipelined f16 and bf16 GEMMs, with the epilogue fused.",
                   .configs = mma::ShapeNames()},
                  []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });

}  // namespace
}  // namespace kernelserve::gemm
