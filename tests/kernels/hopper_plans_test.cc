// What the Hopper kernels plan. Planning needs their library but no card, so these run anywhere.
#include <gmock/gmock.h>

#include <set>

#include "bench/h100.h"
#include "kernels/backends/open_device.h"
#include "kernels/backends/startup_check.h"
#include "kernels/core/registry.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

using enum DType;

class HopperPlans : public testing::Test {
 protected:
  void SetUp() override {
    std::ignore = OpenDevice("cuda");  // Registers the kernels, even where it finds no card.
    if (Registry::Global().Kernels("attention", h100_).empty())
      GTEST_SKIP() << "built without CUDA";
  }

  PlannedKernel Choose(const std::string& op, const NamedSpecs& inputs, const Attrs& attrs = {},
                       int64_t workspace_limit = PlanOptions().workspace_limit) const {
    const Result<Problem> problem = Make(op, inputs, attrs);
    EXPECT_TRUE(problem.ok()) << problem.status();
    const Result<PlannedKernel> chosen =
        Registry::Global().Select(*problem, h100_, "", workspace_limit);
    EXPECT_TRUE(chosen.ok()) << chosen.status();
    return *chosen;
  }

  // The plan of the default kernel, which must be this one.
  Plan Default(const std::string& name, const NamedSpecs& inputs, const Attrs& attrs = {}) const {
    const PlannedKernel chosen = Choose(name.substr(0, name.find('.')), inputs, attrs);
    EXPECT_EQ(chosen.kernel->name, name);
    return chosen.plan;
  }

  Result<PlannedKernel> Named(const std::string& name, const NamedSpecs& inputs,
                              const Attrs& attrs = {},
                              int64_t workspace_limit = PlanOptions().workspace_limit) const {
    KS_ASSIGN_OR_RETURN(const Problem problem, Make(name.substr(0, name.find('.')), inputs, attrs));
    return Registry::Global().Select(problem, h100_, name, workspace_limit);
  }

  const DeviceInfo& h100() const { return h100_; }

  std::string AttentionKernel(DType dtype, int64_t queries) const {
    const TensorSpec keys = {dtype, {4, 8192, 8, 128}};
    return Choose("attention", {{"q", {dtype, {4, queries, 32, 128}}}, {"k", keys}, {"v", keys}})
        .kernel->name;
  }

 private:
  DeviceInfo h100_ = H100();
};

TEST_F(HopperPlans, AttentionFollowsTheStridesThatItsLoadsCan) {
  const auto follows = [&](const std::string& kernel, int64_t dim, std::map<int, Shape> strides) {
    const TensorSpec keys = {kBF16, {2, 16, 2, dim}};
    Problem problem =
        *Make("attention", {{"q", {kBF16, {2, 1, 4, dim}}}, {"k", keys}, {"v", keys}}, {});
    problem.strides = std::move(strides);
    return Registry::Global().Select(problem, h100(), kernel)->plan.follows_strides;
  };
  const auto fused = [](int64_t dim) { return Shape{16 * 8 * dim, 8 * dim, dim, 1}; };
  for (const std::string kernel : {"sm90", "sm90_decode", "sm90_token"}) {
    EXPECT_TRUE(follows(kernel, 64, {{0, fused(64)}, {1, fused(64)}, {2, fused(64)}})) << kernel;
    EXPECT_FALSE(follows(kernel, 64, {{0, fused(72)}})) << kernel;
    // The other two find a value by its key's row.
    EXPECT_EQ(follows(kernel, 64, {{2, fused(64)}}), kernel == "sm90") << kernel;
  }
  EXPECT_FALSE(follows("sm90", 64, {{0, {9 * 64, 0, 2 * 64, 1}}}));  // Four and a half heads.
  EXPECT_FALSE(follows("sm90", 60, {{0, fused(60)}}));
  EXPECT_FALSE(follows("sm90_decode_unaligned", 60, {{0, fused(60)}}));
}

NamedSpecs TriMulInputs(int64_t n, int64_t d, int64_t h) {
  NamedSpecs inputs = {{"x", {kBF16, {1, n, n, d}}},
                       {"norm.weight", {kBF16, {d}}},
                       {"to_out_norm.weight", {kBF16, {h}}},
                       {"to_out.weight", {kBF16, {d, h}}}};
  for (const char* name : {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate"}) {
    inputs[StrCat(name, ".weight")] = {kBF16, {h, d}};
  }
  return inputs;
}

TEST_F(HopperPlans, TheSmallestGemmsTakeTheCheapestLaunch) {
  for (const DType dtype : {kF32, kBF16}) {
    Default("gemm.tiny", {{"a", {dtype, {8, 64}}}, {"b", {dtype, {64, 64}}}});
  }
  EXPECT_FALSE(Named("gemm.tiny", {{"a", {kBF16, {1, 257}}}, {"b", {kBF16, {257, 1}}}}).ok());
  EXPECT_FALSE(Named("gemm.tiny", {{"a", {kBF16, {512, 8}}}, {"b", {kBF16, {8, 512}}}}).ok());
}

TEST_F(HopperPlans, ClustersTakeTheReductionsThatRegistersCannotHold) {
  const auto x = [](const Shape& shape) { return NamedSpecs{{"x", {kBF16, shape}}}; };
  const Attrs columns = {{"axis", 0}};
  EXPECT_EQ(Default("softmax.portable", x({16'384, 4096})).workspace_bytes, 0);
  EXPECT_EQ(Default("softmax.sm90", x({512, 131'072})).config, "4x256_c16");
  EXPECT_EQ(Default("softmax.sm90", x({256, 262'144}), columns).config, "3x256_c16_w128");
  EXPECT_EQ(Default("softmax.sm90", x({16'384, 4096}), columns).config, "3x256_c16_w64");
  EXPECT_EQ(Default("softmax.sm90", x({65'536, 1024}), columns).config, "2x256_c16_w64");
  EXPECT_EQ(Default("layer_norm.sm90", x({4, 65'536})).config, "4x256_c16");
  EXPECT_EQ(Default("batch_norm.sm90", x({256, 256, 32, 32})).config, "3x256_c16");
  // One cluster would leave most of the card idle.
  Default("layer_norm.portable", x({1, 1 << 22}));
}

TEST_F(HopperPlans, APrefillFusesItsProjections) {
  const auto inputs = [](int64_t rows, int64_t n, int64_t k) {
    return NamedSpecs{{"x", {kBF16, {rows, k}}}, {"weight", {kBF16, {n, k}}}};
  };
  const Attrs gated = {{"gate", "silu"}};
  const Plan gate_up = Default("fused_linear.sm90", inputs(2048, 16'384, 2048), gated);
  EXPECT_EQ(gate_up.config, "128x256_2x1");
  EXPECT_EQ(gate_up.workspace_bytes, 0);
  EXPECT_EQ(Default("fused_linear.sm90", inputs(2048, 3072, 2048)).config, "128x192_2x1");
  Default("fused_linear.sm90", inputs(100, 16'384, 2048), gated);
  // One wave of tiles, or too few to fill the card, goes to gemm's kernels. Planning cuBLASLt needs
  // a driver, so only the priority is checked.
  for (const NamedSpecs& few : {inputs(2048, 2048, 2048), inputs(128, 4096, 14'336)}) {
    const Kernel& kernel = *Named("fused_linear.sm90", few)->kernel;
    EXPECT_LT(kernel.priority_for(*Make("fused_linear", few), h100()), kPortablePriority);
  }
  EXPECT_EQ(Default("fused_linear.sm90_few_rows", inputs(1, 4096, 14'336)).config, "16");
  EXPECT_EQ(Default("fused_linear.sm90_few_rows", inputs(32, 4096, 14'336)).config, "32_split2");
  EXPECT_EQ(Default("fused_linear.sm90_few_rows", inputs(64, 28'672, 4096), gated).config, "128");
}

TEST_F(HopperPlans, AttentionGoesByQueriesAndDType) {
  EXPECT_EQ(AttentionKernel(kBF16, 1), "attention.sm90_token");
  EXPECT_EQ(AttentionKernel(DType::kF16, 16), "attention.sm90_decode");
  EXPECT_EQ(AttentionKernel(kBF16, 8192), "attention.sm90");
  EXPECT_EQ(AttentionKernel(DType::kF32, 8192), "attention.sm80_split");
  const TensorSpec wide = {kF32, {1, 512, 4, 64}};
  const std::vector<std::string> with_lse = {"out", "lse"};
  const Problem trained = *MakeProblem(**Registry::Global().FindOp("attention"),
                                       {{"q", wide}, {"k", wide}, {"v", wide}}, {}, with_lse);
  EXPECT_EQ(Registry::Global().Select(trained, h100(), {})->kernel->name, "attention.portable");
  const TensorSpec tiny = {kBF16, {1, 4, 1, 64}};
  EXPECT_EQ(Default("attention.sm90", {{"q", tiny}, {"k", tiny}, {"v", tiny}}).workspace_bytes, 0);
}

// The calls that Decoder makes for DeepSeek-V3.
TEST_F(HopperPlans, ALatentCacheGoesToTheMatrixUnits) {
  const Attrs attrs = {{"layout", "bhsd"}, {"causal", true}, {"value_dim", 512}, {"scale", 0.135}};
  const auto step = [](const Shape& q) {
    return NamedSpecs{{"q", {kBF16, q}},
                      {"k", {kBF16, {4096, 1, 64, 576}}},
                      {"block_table", {kI32, {8, 512}}},
                      {"kv_lens", {kI32, {8}}}};
  };
  Default("attention.sm90_latent", step({8, 16, 1, 576}), attrs);
  Default("attention.sm90_latent", step({8, 128, 1, 576}), attrs);
  NamedSpecs few_keys = step({8, 16, 1, 576});
  few_keys["block_table"] = {kI32, {8, 64}};
  Default("attention.sm80_latent", few_keys, attrs);
  Attrs windowed = attrs;
  windowed["window_left"] = 100;
  EXPECT_EQ(Default("attention.sm80_latent", step({8, 16, 1, 576}), windowed).config, "few_rows");
  EXPECT_EQ(Default("attention.sm80_latent", step({8, 128, 1, 576}), windowed).config, "many_rows");
  NamedSpecs prefill = step({2048, 128, 576});
  prefill["cu_seqlens_q"] = {kI32, {9}};
  Default("attention.sm90_latent", prefill, attrs);
  prefill["sinks"] = {kF32, {128}};
  EXPECT_EQ(Default("attention.portable", prefill, attrs).config, "attention.sm90_latent");
  prefill.erase("sinks");
  prefill["mask"] = {kBool, {1}};
  Default("attention.portable", prefill, attrs);
}

TEST_F(HopperPlans, KdaAndWeightGradientsUseTheTensorCoresFor16Bits) {
  for (const DType dtype : {kBF16, kF16, kF32}) {
    const TensorSpec heads = {dtype, {1, 8192, 32, 128}};
    const TensorSpec beta = {dtype, {1, 8192, 32}};
    Default(dtype == kF32 ? "kda.portable" : "kda.sm80",
            {{"q", heads}, {"k", heads}, {"v", heads}, {"g", heads}, {"beta", beta}});
    Default(
        dtype == kF32 ? "kda_backward.portable" : "kda_backward.sm80",
        {{"q", heads}, {"k", heads}, {"v", heads}, {"g", heads}, {"beta", beta}, {"d_out", heads}});
    const TensorSpec rows = {dtype, {8192, 2048}};
    Default(dtype == kF32 ? "grouped_gemm_wgrad.portable" : "grouped_gemm_wgrad.sm90",
            {{"x", rows}, {"d_out", rows}, {"split_sizes", {kI32, {8}}}});
  }
}

TEST_F(HopperPlans, TriMulFallsBackForOtherWidthsAndForExact) {
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 768, 64)).kernel->name, "trimul.sm90");
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 96, 64)).kernel->name, "trimul.sm80");
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 100, 64)).kernel->name, "trimul.portable");
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 128, 128), {{"precision", "exact"}}).kernel->name,
            "trimul.portable");
  for (const int64_t d : {128, 384}) {
    NamedSpecs inputs = TriMulInputs(100, d, 128);
    for (auto& [name, spec] : inputs) spec.dtype = kF32;
    Default(d == 128 ? "trimul.sm90_split" : "trimul.sm80_split", inputs, {{"precision", "exact"}});
  }
}

TEST_F(HopperPlans, TriMulTakesThreeHalfTensorsAndTheStoredGate) {
  constexpr int64_t kPairs = int64_t{1001} * 1024;
  EXPECT_EQ(Choose("trimul", TriMulInputs(1001, 128, 128)).plan.workspace_bytes,
            6 * kPairs * 128 + 256);
  EXPECT_EQ(Choose("trimul", TriMulInputs(1001, 384, 128)).plan.workspace_bytes,
            8 * kPairs * 128 + 256);
}

TEST_F(HopperPlans, TriMulWorksInSlicesWhenMemoryIsShort) {
  constexpr int64_t kLimit = int64_t{4} << 30;
  const PlannedKernel chosen = Choose("trimul", TriMulInputs(4096, 128, 128), {}, kLimit);
  EXPECT_EQ(chosen.kernel->name, "trimul.sm90");
  EXPECT_LE(chosen.plan.workspace_bytes, kLimit);
}

TEST_F(HopperPlans, AnAttentionBlockIsFusedUnlessItNeedsSlices) {
  const auto block = [](int64_t n) {
    NamedSpecs inputs = {{"x", {kBF16, {n, n, 128}}},
                         {"transition.norm.weight", {kF32, {128}}},
                         {"transition.gate_proj.weight", {kF32, {512, 128}}},
                         {"transition.up_proj.weight", {kF32, {512, 128}}},
                         {"transition.down_proj.weight", {kF32, {128, 512}}}};
    for (const char* node : {"starting.", "ending."}) {
      inputs[StrCat(node, "norm.weight")] = {kF32, {128}};
      inputs[StrCat(node, "bias_proj.weight")] = {kF32, {4, 128}};
      for (const char* name : {"q_proj", "k_proj", "v_proj", "gate", "to_out"}) {
        inputs[StrCat(node, name, ".weight")] = {kF32, {128, 128}};
      }
    }
    return inputs;
  };
  Default("triangle_attention_block.sm90", block(2048));
  constexpr int64_t kLimit = int64_t{6} << 30;
  const PlannedKernel sliced = Choose("triangle_attention_block", block(4096), {}, kLimit);
  EXPECT_EQ(sliced.kernel->name, "triangle_attention_block.portable");
  EXPECT_LE(sliced.plan.workspace_bytes, kLimit);
}

TEST_F(HopperPlans, TheCoresBackwardPassGoesByDTypeAndMemory) {
  const std::string op = "triangle_attention_core_backward";
  const auto inputs = [](DType dtype) -> NamedSpecs {
    const TensorSpec q = {dtype, {1, 768, 4, 768, 32}};
    return {{"q", q}, {"k", q}, {"v", q}, {"d_out", q}, {"bias", {kF32, {1, 1, 4, 768, 768}}}};
  };
  Default(op + ".sm80", inputs(kF16));
  const int64_t limit = Default(op + ".sm90", inputs(kBF16)).workspace_bytes * 3 / 4;
  const PlannedKernel sliced = Choose(op, inputs(kBF16), {}, limit);
  EXPECT_EQ(sliced.kernel->name, op + ".sm90_composed");
  EXPECT_LE(sliced.plan.workspace_bytes, limit);
}

TEST_F(HopperPlans, EachKernelTakesTheCasesThatNameIt) {
  std::set<std::string> named;
  for (const char* op : {"attention", "gemm", "mm_mxfp8", "grouped_gemm_mxfp8", "moe",
                         "fused_linear", "triangle_attention_core_backward"}) {
    for (const Case& test : (*FindSuite(op))->cases()) {
      for (const Kernel* kernel : Registry::Global().Kernels(op, h100())) {
        if (std::ranges::count(test.must_run, kernel->name) == 0) continue;
        const Result<Problem> problem = MakeProblem(**Registry::Global().FindOp(op), test);
        ASSERT_TRUE(problem.ok()) << test.name << ": " << problem.status();
        const Status planned = PlanKernel(*kernel, *problem, h100(), {}).status();
        EXPECT_TRUE(planned.ok()) << kernel->name << " on " << test.name << ": " << planned;
        named.insert(kernel->name);
      }
    }
  }
  for (const char* name :
       {"attention.sm90_unaligned", "attention.sm90_decode_unaligned", "gemm.sm90_tf32",
        "mm_mxfp8.sm90", "grouped_gemm_mxfp8.sm90", "moe.sm90", "fused_linear.sm90",
        "fused_linear.sm90_few_rows", "attention.sm90_token", "attention.sm90_mxfp8",
        "attention.sm90_latent", "moe.sm90_few_tokens"}) {
    EXPECT_TRUE(named.contains(name)) << name;
  }
}

TEST_F(HopperPlans, AttentionsVariantsRunWhatTheirCasesPromise) {
  for (const std::string op : {"attention_backward", "hstu_attn", "hstu_attn_backward",
                               "hstu_cross_attn", "hstu_cross_attn_backward", "gdpa"}) {
    int promised = 0;
    for (const Case& test : (*FindSuite(op))->cases()) {
      if (test.must_run != std::vector{op + ".sm90"} || !test.error.empty()) continue;
      const Problem problem = *MakeProblem(**Registry::Global().FindOp(op), test);
      EXPECT_EQ(Registry::Global().Select(problem, h100(), "")->kernel->name, op + ".sm90")
          << test.name;
      ++promised;
    }
    EXPECT_GT(promised, 24) << op;
  }
}

TEST_F(HopperPlans, ABackwardPassWithNoRoomForItsSumsIsPortable) {
  const TensorSpec x = {kBF16, {1, 4096, 8, 128}};
  const NamedSpecs inputs = {{"q", x}, {"k", x}, {"v", x}, {"d_out", x}};
  const int64_t sums = 4 * x.elements();
  const int64_t statistics = 12 * 4096 * 8;  // Three floats for each query and head.
  EXPECT_EQ(Choose("hstu_attn_backward", inputs).plan.workspace_bytes, sums + statistics + 256);
  EXPECT_EQ(Choose("hstu_attn_backward", inputs, {}, sums).kernel->name,
            "hstu_attn_backward.portable");
}

NamedSpecs PagedInputs(int64_t queries, int64_t dim, int64_t pages, int64_t table_columns) {
  const TensorSpec cache = {kBF16, {pages, 16, 8, dim}};
  return {{"q", {kBF16, {4, queries, 32, dim}}},
          {"k", cache},
          {"v", cache},
          {"block_table", {DType::kI32, {4, table_columns}}},
          {"kv_lens", {DType::kI32, {4}}}};
}

TEST_F(HopperPlans, EveryPagedHeadSizeHasBothKernels) {
  for (int dim = 1; dim <= 256; ++dim) {
    const std::string suffix = dim % 8 == 0 ? "" : "_unaligned";
    SCOPED_TRACE(dim);
    Default("attention.sm90" + suffix, PagedInputs(512, dim, 999, 64));
    Default("attention.sm90_decode" + suffix, PagedInputs(2, dim, 999, 64));
  }
}

TEST_F(HopperPlans, OneTokenTakesOneLaunchUnlessTheCacheIsLarge) {
  const auto step = [](int64_t batch, int64_t keys, int64_t dim) {
    const TensorSpec cache = {kBF16, {batch, keys, 8, dim}};
    return NamedSpecs{{"q", {kBF16, {batch, 1, 32, dim}}}, {"k", cache}, {"v", cache}};
  };
  Default("attention.sm90_token", step(1, 4096, 64));
  Default("attention.sm90_token", step(32, 2304, 128));
  Default("attention.sm90_decode", step(1, 4096, 96));
  Default("attention.sm90_decode", step(1, 131'072, 128));
  Default("attention.sm90_decode", step(256, 1024, 128));
}

TEST_F(HopperPlans, UnalignedPagesCostTheLesserOfTheTableAndTheCache) {
  constexpr int64_t kPageBytes = 2 * 16 * 8 * 104 * 2;
  constexpr int64_t kQueryBytes = 2 * 4 * 512 * 32 * 104 * 2;  // Padded, in and out.
  constexpr int64_t kOthers = 1 << 20;
  const std::string prefill = "attention.sm90_unaligned";
  const NamedSpecs vast_cache = PagedInputs(512, 100, 1000000, 64);
  EXPECT_NEAR(Default(prefill, vast_cache).workspace_bytes, 4 * 64 * kPageBytes + kQueryBytes,
              kOthers);
  EXPECT_NEAR(Default(prefill, PagedInputs(512, 100, 300, 100000)).workspace_bytes,
              300 * kPageBytes + kQueryBytes, kOthers);
  EXPECT_FALSE(Named(prefill, vast_cache, {}, kOthers).ok());
  // The decode kernel copies nothing, however many queries and keys there are.
  const NamedSpecs vast = PagedInputs(8192, 100, 1000000, 100000);
  EXPECT_LT(Named("attention.sm90_decode_unaligned", vast)->plan.workspace_bytes, 64 << 20);
}

TEST_F(HopperPlans, Tf32CopiesAnOperandOnlyWhenNeitherIsKMajor) {
  const auto plan = [&](bool trans_a, bool trans_b) {
    const TensorSpec a = {DType::kF32, trans_a ? Shape{1024, 2048} : Shape{2048, 1024}};
    const TensorSpec b = {DType::kF32, trans_b ? Shape{4096, 1024} : Shape{1024, 4096}};
    return Named("gemm.sm90_tf32", {{"a", a}, {"b", b}},
                 {{"trans_a", trans_a}, {"trans_b", trans_b}, {"precision", "tf32"}})
        ->plan;
  };
  EXPECT_EQ(plan(false, true).workspace_bytes, 0);
  EXPECT_EQ(plan(true, true).workspace_bytes, 0);
  EXPECT_EQ(plan(false, false).workspace_bytes, 0);
  EXPECT_EQ(plan(true, false).workspace_bytes, 2048 * 1024 * 4);
  const TensorSpec square = {DType::kF32, {64, 64}};
  EXPECT_FALSE(Named("gemm.sm90_tf32", {{"a", square}, {"b", square}}).ok());
}

TEST_F(HopperPlans, Mxfp8ExpandsOnlyItsActivations) {
  const auto plan = [&](int64_t m, int64_t n, int64_t k) {
    return Default("mm_mxfp8.sm90", {{"a", {DType::kE4M3, {m, k}}},
                                     {"a_scale", {DType::kE8M0, {m, k / 32}}},
                                     {"b", {DType::kE4M3, {n, k}}},
                                     {"b_scale", {DType::kE8M0, {n, k / 32}}}});
  };
  const Plan few = plan(16, 14336, 4096);
  EXPECT_EQ(few.config, "128x16_swap");
  EXPECT_EQ(few.workspace_bytes, 2 * 16 * 4096);
  EXPECT_EQ(few.packing.value_or(Packing()).bytes, 14336 * 4096 / 32 + 4);
  EXPECT_EQ(plan(16, 4096, 14336).config, "128x16_swap_split4");
  const Plan many = plan(4096, 8192, 8192);
  EXPECT_EQ(many.config, "128x256_2x1_swap");
  EXPECT_EQ(many.workspace_bytes, 2 * 4096 * 8192);
}

TEST_F(HopperPlans, MoeKeepsOnlyTheActivationsAndTheResults) {
  const Plan plan = Default("moe.sm90", {{"x", {kBF16, {4096, 2048}}},
                                         {"w_gate_up", {kBF16, {128, 1536, 2048}}},
                                         {"w_down", {kBF16, {128, 2048, 768}}},
                                         {"ids", {DType::kI32, {4096, 8}}},
                                         {"weights", {DType::kF32, {4096, 8}}}});
  EXPECT_NEAR(plan.workspace_bytes, 4096 * 8 * (2048 + 768) * 2, 1 << 20);
}

// What a tuned kernel ignored would be a wrong result that only a card could show.
TEST_F(HopperPlans, TunedKernelsDeclineTheOptionsThatTheyLack) {
  // With those options.
  const std::set<std::string> emulated = {"portable",    "dequantize",  "gemv",
                                          "sm80_latent", "sm90_latent", "sm90_few_tokens"};
  const auto expect_declined = [&](const std::string& op, NamedSpecs inputs, NamedSpecs added,
                                   const Attrs& attrs = {}) {
    added.merge(inputs);
    if (attrs.contains("value_dim")) added.erase("v");
    const Result<Problem> problem = Make(op, added, attrs);
    ASSERT_TRUE(problem.ok()) << problem.status();
    for (const Kernel* kernel : Registry::Global().Kernels(op, h100())) {
      if (emulated.contains(kernel->name.substr(op.size() + 1))) continue;
      if (kernel->name.ends_with(".sm90_dequantize")) continue;
      const Status status = PlanKernel(*kernel, *problem, h100()).status();
      EXPECT_EQ(status.code(), StatusCode::kUnimplemented) << kernel->name;
      EXPECT_THAT(status.message(), testing::ContainsRegex("it (takes|has) no |v apart from k"))
          << kernel->name << " on " << problem->ToString();
    }
  };
  const TensorSpec x = {kBF16, {8, 128}};
  const Attrs linear = {{"trans_b", true}};
  expect_declined("gemm", {{"a", x}}, {{"b", {kE4M3, {8, 128}}}, {"b_scale", {kF32, {1, 1}}}},
                  linear);
  expect_declined("gemm", {{"a", x}}, {{"b", {kU8, {8, 4, 16}}}, {"b_scale", {kU8, {8, 4}}}},
                  linear);

  const TensorSpec fp8 = {kE4M3, {2, 128, 128}};
  const TensorSpec fp8_scale = {kF32, {2, 1, 1}};
  const TensorSpec mxfp4 = {kU8, {2, 128, 4, 16}};
  const TensorSpec mxfp4_scale = {kU8, {2, 128, 4}};
  const NamedSpecs grouped = {{"x", x}, {"split_sizes", {kI32, {2}}}};
  expect_declined("grouped_gemm", grouped, {{"w", fp8}, {"w_scale", fp8_scale}});
  expect_declined("grouped_gemm", grouped, {{"w", mxfp4}, {"w_scale", mxfp4_scale}});

  const NamedSpecs moe = {{"x", x},
                          {"w_gate_up", {kBF16, {2, 256, 128}}},
                          {"w_down", {kBF16, {2, 128, 128}}},
                          {"ids", {kI32, {8, 1}}},
                          {"weights", {kF32, {8, 1}}}};
  EXPECT_TRUE(Named("moe.sm90", moe).ok());
  expect_declined("moe", moe, {{"w_down", fp8}, {"w_down_scale", fp8_scale}});
  expect_declined("moe", moe, {{"w_down", mxfp4}, {"w_down_scale", mxfp4_scale}});
  expect_declined("moe", moe,
                  {{"w_gate_up", {kE4M3, {2, 256, 128}}}, {"w_gate_up_scale", {kF32, {2, 2, 1}}}});
  expect_declined("moe", moe, {{"gate_up_bias", {kBF16, {2, 256}}}});
  expect_declined("moe", moe, {{"down_bias", {kBF16, {2, 128}}}});
  expect_declined("moe", moe, {{"shared_gate_up", x}, {"shared_down", {kBF16, {128, 4}}}});
  expect_declined("moe", moe, {}, {{"activation", "clamped_swiglu"}});

  const TensorSpec keys = {kBF16, {2, 256, 1, 64}};
  const NamedSpecs attention = {{"q", {kBF16, {2, 1, 8, 64}}}, {"k", keys}, {"v", keys}};
  expect_declined("attention", attention, {{"sinks", {kF32, {8}}}});
  expect_declined("attention", attention, {}, {{"value_dim", 64}});
}

TEST_F(HopperPlans, AFewTokensStreamTheirExpertsWeights) {
  const auto plain = [](int64_t tokens) {
    return NamedSpecs{{"x", {kBF16, {tokens, 2880}}},
                      {"w_gate_up", {kBF16, {32, 5760, 2880}}},
                      {"w_down", {kBF16, {32, 2880, 2880}}},
                      {"ids", {kI32, {tokens, 4}}},
                      {"weights", {kF32, {tokens, 4}}}};
  };
  const auto mxfp4 = [&](int64_t tokens) {
    NamedSpecs inputs = plain(tokens);
    inputs["w_gate_up"] = {kU8, {32, 5760, 90, 16}};
    inputs["w_gate_up_scale"] = {kU8, {32, 5760, 90}};
    return inputs;
  };
  const auto shared = [&](int64_t tokens) {
    NamedSpecs inputs = mxfp4(tokens);
    inputs["shared_gate_up"] = {kU8, {64, 90, 16}};
    inputs["shared_gate_up_scale"] = {kU8, {64, 90}};
    inputs["shared_down"] = {kU8, {2880, 1, 16}};
    inputs["shared_down_scale"] = {kU8, {2880, 1}};
    return inputs;
  };
  EXPECT_EQ(Default("moe.sm90_few_tokens", plain(4)).workspace_bytes, 4 * 4 * 2880 * (2 + 4));
  Default("moe.sm90", plain(64));
  Default("moe.sm90_few_tokens", mxfp4(64));
  Default("moe.portable", mxfp4(1024));
  EXPECT_EQ(Default("moe.gemv", shared(4)).workspace_bytes, 4 * (4 * 2880 + 32) * 2);
  Default("moe.portable", shared(5));
  EXPECT_FALSE(Named("moe.sm90_few_tokens", shared(4)).ok());
  NamedSpecs fp8 = plain(1);
  fp8["w_gate_up"] = {kE4M3, {32, 5760, 2880}};
  fp8["w_gate_up_scale"] = {kU8, {32, 5760, 90}};
  EXPECT_THAT(Named("moe.sm90_few_tokens", fp8).status().message(), testing::HasSubstr("no FP8"));
}

TEST_F(HopperPlans, OnlyBlackwellHasTheBlockScaledProductAndChecksItAtStartUp) {
  DeviceInfo device = h100();
  for (const char* arch : {"sm_100", "sm_103", "sm_120"}) {
    device.arch = arch;
    const std::string first = Registry::Global().Kernels("mm_mxfp8", device).front()->name;
    EXPECT_EQ(first, "mm_mxfp8.cublaslt_sm" + device.arch.substr(3));
    EXPECT_THAT(UntriedKernels(Registry::Global(), device), testing::Contains(first));
  }
  for (const Kernel* kernel : Registry::Global().Kernels("mm_mxfp8", h100())) {
    EXPECT_THAT(kernel->name, testing::Not(testing::HasSubstr("cublaslt")));
  }
}

TEST_F(HopperPlans, MasksAndWideHeadsHaveKernelsOfTheirOwn) {
  const auto forward = [](int64_t dim) {
    const TensorSpec x = {kBF16, {8, 1024, 16, dim}};
    return NamedSpecs{{"q", x}, {"k", x}, {"v", x}};
  };
  const auto backward = [&](int64_t dim) {
    NamedSpecs inputs = forward(dim);
    inputs.insert({{"out", inputs["q"]}, {"d_out", inputs["q"]}, {"lse", {kF32, {8, 16, 1024}}}});
    return inputs;
  };
  const auto with = [](NamedSpecs inputs, const char* name, const TensorSpec& spec) {
    inputs[name] = spec;
    return inputs;
  };
  const TensorSpec padding = {kBool, {8, 1, 1, 1024}};
  EXPECT_EQ(Default("attention.sm90", forward(128)).config, "d128_128x128");
  EXPECT_EQ(Default("attention.sm90", with(forward(128), "mask", padding)).config,
            "d128_128x128_skip");
  const std::string hopper = "attention_backward.sm90";
  EXPECT_EQ(Default(hopper, backward(64)).config, "");
  EXPECT_EQ(Default(hopper, with(backward(64), "mask", padding)).config, "sweeps");
  EXPECT_EQ(Default(hopper, with(backward(64), "kv_index", {kI32, {8}})).config, "sweeps");
  EXPECT_EQ(Default(hopper, backward(256)).config, "wide");
  Default("attention_backward.sm80", with(backward(64), "mask", {kF32, {1024}}),
          {{"softcap", 9.0}});
  Default("attention.sm90_mxfp8", forward(128), {{"precision", "mxfp8"}});
  Default("attention.sm80_mxfp8", forward(256), {{"precision", "mxfp8"}});
}

TEST_F(HopperPlans, OnlyABiasLeavesTheHopperKernel) {
  const TensorSpec heads = {kBF16, {768, 768, 4, 32}};
  NamedSpecs inputs = {{"q", heads}, {"k", heads}, {"v", heads}};
  inputs["mask"] = {kBool, {768, 1, 1, 768}};
  Default("attention.sm90", inputs);
  inputs["bias"] = {kBF16, {1, 4, 768, 768}};
  const Plan plan = Default("attention.sm80_masked", inputs);
  EXPECT_EQ(plan.config, "128x64x32");
  EXPECT_EQ(plan.workspace_bytes, 768 * 12);
  for (const Kernel* kernel : Registry::Global().Kernels("attention", h100())) {
    if (kernel->name == "attention.sm80_masked" || kernel->name == "attention.portable") continue;
    EXPECT_THAT(Named(kernel->name, inputs).status().message(),
                testing::ContainsRegex("it takes no bias|it is for"));
  }
}

TEST_F(HopperPlans, AMixedBatchGoesToAPrefillAndADecodeKernel) {
  const TensorSpec cache = {kBF16, {128 * 256, 16, 8, 128}};
  NamedSpecs inputs = {{"q", {kBF16, {2048 + 127, 32, 128}}},
                       {"k", cache},
                       {"v", cache},
                       {"cu_seqlens_q", {kI32, {129}}},
                       {"block_table", {kI32, {128, 256}}},
                       {"kv_lens", {kI32, {128}}}};
  const Attrs causal = {{"causal", true}};
  EXPECT_EQ(Default("attention.mixed", inputs, causal).config,
            "attention.sm90+attention.sm90_decode");
  inputs["q"].shape[0] = 128 * 4;  // As when each sequence checks a few drafted tokens.
  Default("attention.sm90_decode", inputs, causal);
}

TEST_F(HopperPlans, SinksKeepTheTunedKernelsInUse) {
  const auto inner = [&](int64_t queries) {
    const TensorSpec keys = {kBF16, {4, 1024, 8, 64}};
    return Default("attention.portable", {{"q", {kBF16, {4, queries, 64, 64}}},
                                          {"k", keys},
                                          {"v", keys},
                                          {"sinks", {kBF16, {64}}}})
        .config;
  };
  EXPECT_EQ(inner(1), "attention.sm90_token");
  EXPECT_EQ(inner(4), "attention.sm90_decode");
  EXPECT_EQ(inner(1024), "attention.sm90");
}

TEST_F(HopperPlans, F32GroupsTakeSplitProductsUnlessTheirRowsAreFew) {
  const auto inputs = [](int64_t rows) {
    return NamedSpecs{
        {"x", {kF32, {rows, 2048}}}, {"w", {kF32, {8, 2048, 2048}}}, {"split_sizes", {kI32, {8}}}};
  };
  Default("grouped_gemm.sm80_split", inputs(8192));
  Default("grouped_gemm.portable", inputs(128));
}

TEST_F(HopperPlans, QuantisedWeightsWithManyRowsReachTheTensorCores) {
  const auto inputs = [](DType dtype, int64_t rows) {
    return NamedSpecs{{"x", {dtype, {rows, 2880}}},
                      {"w", {kU8, {32, 5760, 90, 16}}},
                      {"w_scale", {kU8, {32, 5760, 90}}},
                      {"split_sizes", {kI32, {32}}}};
  };
  for (const int64_t rows : {256, 8192}) {
    EXPECT_LT(Default("grouped_gemm.sm90_dequantize", inputs(kBF16, rows)).workspace_bytes, 4096);
  }
  const Plan few = Default("grouped_gemm.portable", inputs(kF16, 256));
  EXPECT_EQ(few.config, "streaming");
  EXPECT_LT(few.workspace_bytes, 4096);
  Default("grouped_gemm.portable", inputs(kF16, 8192));  // A weight may overflow f16.
  EXPECT_EQ(Default("grouped_gemm.dequantize", inputs(kF32, 8192)).config,
            "grouped_gemm.sm80_split");
  EXPECT_EQ(Choose("grouped_gemm", inputs(kF32, 8192), {}, 1 << 20).plan.config, "streaming");
}

TEST_F(HopperPlans, OnlyPrecisionFp8TakesTheFp8TensorCores) {
  const auto linear = [](DType dtype, int64_t m, int64_t n) {
    return NamedSpecs{{"a", {dtype, {m, 7168}}},
                      {"b", {kE4M3, {n, 7168}}},
                      {"b_scale", {kF32, {CeilDiv(n, 128), 56}}}};
  };
  const Attrs in_fp8 = {{"trans_b", true}, {"precision", "fp8"}};
  Default("gemm.sm90_dequantize", linear(kBF16, 4096, 4096), {{"trans_b", true}});
  EXPECT_EQ(Default("gemm.sm90_fp8", linear(kBF16, 4096, 4096), in_fp8).config, "128x256_2x1_swap");
  EXPECT_EQ(Default("gemm.sm90_fp8", linear(kF16, 64, 2112), in_fp8).config, "128x32");
  EXPECT_FALSE(Named("gemm.sm90_fp8", linear(kF32, 4096, 4096), in_fp8).ok());
  Default("gemm.dequantize", linear(kBF16, 4096, 4099), in_fp8);

  const NamedSpecs layer = {{"x", {kBF16, {4096, 2048}}},
                            {"w_gate_up", {kE4M3, {128, 1536, 2048}}},
                            {"w_gate_up_scale", {kF32, {128, 12, 16}}},
                            {"w_down", {kE4M3, {128, 2048, 768}}},
                            {"w_down_scale", {kF32, {128, 16, 6}}},
                            {"ids", {kI32, {4096, 8}}},
                            {"weights", {kF32, {4096, 8}}}};
  Default("moe.sm90_fp8", layer, {{"precision", "fp8"}});
  EXPECT_EQ(Default("moe.portable", layer).config, "grouped_gemm.sm90_dequantize");
  EXPECT_EQ(Default("moe.portable", layer, {{"precision", "fp8"}, {"activation", "clamped_swiglu"}})
                .config,
            "grouped_gemm.sm90_fp8");
}

}  // namespace
}  // namespace kernelserve
