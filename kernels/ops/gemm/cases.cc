#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/harness/suite.h"
#include "kernels/lib/quantized/testing/weights.h"
#include "kernels/ops/gemm/reference.h"

namespace kernelserve::gemm {
namespace {

using enum DType;

// Builds a case of [m,k]·[k,n] in one expression.
class Gemm {
 public:
  // `layout` is BLAS's: "nt" transposes b.
  Gemm(std::string_view name, DType dtype, std::string_view layout, int64_t m, int64_t n, int64_t k)
      : dtype_(dtype) {
    const bool trans_a = layout[0] == 't';
    const bool trans_b = layout[1] == 't';
    case_.name = StrCat(name, "_", dtype, "_", layout, "_", m, "x", n, "x", k);
    With("a", trans_a ? Shape{k, m} : Shape{m, k}).Set("trans_a", trans_a);
    With("b", trans_b ? Shape{n, k} : Shape{k, n}).Set("trans_b", trans_b);
  }

  Gemm& Batched(const Shape& a, const Shape& b) {
    for (const int input : {0, 1}) {
      Shape& shape = case_.inputs[input].spec.shape;
      const Shape& batch = input == 0 ? a : b;
      shape.insert(shape.begin(), batch.begin(), batch.end());
    }
    return *this;
  }
  Gemm& With(const char* input, const Shape& shape, const Fill& fill = nullptr) {
    return WithTyped(input, dtype_, shape, fill);
  }
  Gemm& WithTyped(const char* input, DType dtype, const Shape& shape, const Fill& fill = nullptr);
  Gemm& Set(const char* attr, const AttrValue& value);
  Gemm& Operands(const Fill& a, const Fill& b);
  Gemm& Exact() { return Operands(Integers(1, -3, 3), Integers(2, -3, 3)); }
  Gemm& OnHopper() {
    if (dtype_ != kF32) case_.must_run.emplace_back("gemm.sm90");
    return *this;
  }
  Gemm& AsTiny() {
    case_.must_run.emplace_back("gemm.tiny");
    return *this;
  }
  Gemm& AsTf32() {
    case_.must_run.emplace_back("gemm.sm90_tf32");
    return Set("precision", "tf32");
  }
  Gemm& In(Tier tier) {
    case_.tier = tier;
    return *this;
  }
  Gemm& Repeats(int repeats) {
    case_.repeats = repeats;
    return *this;
  }
  Gemm& Fails(const char* error) {
    case_.error = error;
    return *this;
  }
  void AddTo(std::vector<Case>& cases) const;

 private:
  DType dtype_;
  Case case_;
};

Gemm& Gemm::WithTyped(const char* input, DType dtype, const Shape& shape, const Fill& fill) {
  case_.inputs.push_back({input, {dtype, shape}, fill});
  return *this;
}

Gemm& Gemm::Set(const char* attr, const AttrValue& value) {
  case_.attrs[attr] = value;
  return *this;
}

Gemm& Gemm::Operands(const Fill& a, const Fill& b) {
  case_.inputs[0].fill = a;
  case_.inputs[1].fill = b;
  return *this;
}

void Gemm::AddTo(std::vector<Case>& cases) const { cases.push_back(case_); }

void AddLayouts(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    for (const char* layout : {"nn", "nt", "tn", "tt"}) {
      Gemm("aligned", dtype, layout, 136, 264, 72).OnHopper().AddTo(cases);
      Gemm("odd", dtype, layout, 131, 67, 45).OnHopper().AddTo(cases);
    }
    Gemm("one_tile", dtype, "nt", 128, 256, 64).OnHopper().AddTo(cases);
    Gemm("odd_n", dtype, "nt", 64, 129, 64).OnHopper().AddTo(cases);
    Gemm("odd_k", dtype, "nn", 64, 128, 67).OnHopper().AddTo(cases);
  }
  Gemm("cpu_tiles", kF32, "tn", 259, 11, 517).AddTo(cases);
  Gemm("cpu_tiles", kF32, "nt", 1030, 1027, 3).With("c", {1027}).AddTo(cases);
  Gemm("cpu_tiles", kF16, "nt", 11, 259, 517).AddTo(cases);
}

void AddExtremeSizes(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kBF16}) {
    Gemm("empty", dtype, "nn", 0, 8, 8).AddTo(cases);
    Gemm("empty", dtype, "nt", 8, 0, 8).AddTo(cases);
    Gemm("empty", dtype, "nt", 16, 24, 0).AddTo(cases);
    Gemm("empty_bias", dtype, "tn", 5, 7, 0).With("c", {7}).AddTo(cases);
    Gemm("empty_batch", dtype, "nn", 8, 8, 8).Batched({0}, {1}).AddTo(cases);
    Gemm("scalar", dtype, "nn", 1, 1, 1).AddTo(cases);
    Gemm("outer", dtype, "tt", 70, 90, 1).AddTo(cases);
    Gemm("column", dtype, "nn", 300, 1, 130).Exact().AddTo(cases);
    Gemm("dot", dtype, "nt", 1, 1, 20011).Exact().AddTo(cases);
    Gemm("long_k", dtype, "nt", 8, 24, 16392).Exact().OnHopper().AddTo(cases);
    for (const int64_t m : {1, 7, 16, 33}) {
      Gemm("small_m", dtype, "nt", m, 264, 520).OnHopper().AddTo(cases);
    }
    Gemm("small_m", dtype, "nn", 3, 392, 1032).OnHopper().AddTo(cases);
  }
  Gemm("empty_vast_batch", kF32, "nn", 0, 1, 1).Batched({int64_t{1} << 40}, {}).AddTo(cases);
}

// Each way in which gemm.tiny shares K among its threads.
void AddTiny(std::vector<Case>& cases) {
  for (const int64_t k : {8, 9, 31, 64, 65, 256}) {
    Gemm("tiny", kF16, "nn", 3, 37, k).Exact().AsTiny().AddTo(cases);
    Gemm("tiny", kF32, "tt", 5, 7, k).Set("alpha", -0.375).AsTiny().AddTo(cases);
    Gemm("tiny", kBF16, "nt", 2, 9, k).Batched({3}, {}).AsTiny().AddTo(cases);
  }
}

void AddBatches(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kBF16}) {
    Gemm("bmm", dtype, "nn", 40, 72, 24).Batched({3}, {3}).OnHopper().AddTo(cases);
    Gemm("bmm", dtype, "tt", 17, 19, 13).Batched({2, 3}, {2, 3}).AddTo(cases);
    Gemm("shared_a", dtype, "nn", 40, 72, 24).Batched({}, {3}).OnHopper().AddTo(cases);
    Gemm("shared_b", dtype, "nt", 40, 72, 24).Batched({3}, {1}).OnHopper().AddTo(cases);
    Gemm("shared_b", dtype, "tn", 40, 72, 24).Batched({3}, {}).AddTo(cases);
    Gemm("crossed", dtype, "nt", 16, 24, 32).Batched({2, 1}, {3}).AddTo(cases);
  }
  Gemm("rank_8", kF16, "nn", 5, 6, 7)
      .Batched({2, 1, 2, 1, 2, 1}, {1, 2, 1, 2, 1, 3})
      .With("c", {2, 1, 1, 1, 5, 1})
      .With("y", {2, 2, 1, 1, 1, 3, 1, 6})
      .AddTo(cases);
  Gemm("one_row_each", kF16, "nt", 1, 24, 16)
      .Batched({9}, {})
      .With("c", {9, 1, 24})
      .With("y", {24})
      .AddTo(cases);
  Gemm("addend_per_row", kBF16, "nt", 8, 24, 16).Batched({5}, {}).With("c", {8, 24}).AddTo(cases);
}

void AddEpilogues(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kBF16}) {
    const auto base = [&](std::string_view name) {
      return Gemm(name, dtype, "nt", 72, 136, 40).OnHopper();
    };
    base("alpha").Set("alpha", -0.375).AddTo(cases);
    base("bias").With("c", {136}).AddTo(cases);
    base("addmm").With("c", {72, 136}).Set("alpha", 0.5).Set("beta", -2.0).AddTo(cases);
    base("scaled_bias").With("c", {136}).Set("beta", 3.0).AddTo(cases);
    base("row_bias").With("c", {72, 1}).AddTo(cases);
    base("scalar_bias").With("c", {}).AddTo(cases);
    base("glu").With("c", {136}).With("y", {72, 136}).AddTo(cases);
    base("beta_0_skips_c").With("c", {136}, Constant(kNaN)).Set("beta", 0.0).AddTo(cases);
    for (const char* activation : {"relu", "gelu", "gelu_tanh", "silu"}) {
      base(activation)
          .With("c", {136})
          .Set("alpha", 0.25)
          .Set("activation", activation)
          .AddTo(cases);
      // With no large result to hide behind, and then far out on both sides.
      for (const auto& [name, first, step] :
           {std::tuple{"_tail", -3.0, -0.02}, {"_far", -680, 10}}) {
        base(StrCat(activation, name))
            .With("c", {136}, [=](int64_t i) { return first + step * i; })
            .Set("alpha", 1e-4)
            .Set("activation", activation)
            .AddTo(cases);
      }
    }
    Gemm("everything", dtype, "tn", 37, 53, 29)
        .Batched({3}, {3})
        .WithTyped("c", kF16, {3, 1, 53})
        .WithTyped("y", kF32, {37, 1})
        .Set("alpha", 0.3)
        .Set("beta", 0.7)
        .Set("activation", "silu")
        .AddTo(cases);
  }
  Gemm("f32_bias", kF16, "nt", 72, 136, 40).WithTyped("c", kF32, {136}).AddTo(cases);
}

void AddIndexed(std::vector<Case>& cases) {
  const auto indexed = [](std::string_view name, DType index_dtype, const Shape& c,
                          std::vector<double> index, int64_t m = 24) {
    return Gemm(name, kBF16, "nn", m, 40, 16)
        .Batched({}, {4})
        .With("c", c)
        .WithTyped("c_index", index_dtype, {4}, Values(std::move(index)));
  };
  indexed("c_index", kI32, {3, 24, 40}, {2, 0, 2, 1}).AddTo(cases);
  indexed("c_index_of_biases", kI64, {5, 40}, {4, 4, 0, 3}).AddTo(cases);
  indexed("c_index_past_end", kI32, {3, 24, 40}, {2, 0, 3, 1})
      .Fails("'c_index' holds 3 at position 2")
      .AddTo(cases);
  indexed("c_index_negative", kI32, {3, 40}, {0, 0, 0, -1}).Fails("holds -1").AddTo(cases);
  indexed("c_index_wraps", kI64, {3, 40}, {0, 0x1p32, 0, 0}).Fails("holds 4294967296").AddTo(cases);
  indexed("c_index_into_nothing", kI32, {0, 40}, {0, 0, 0, 0}).Fails("0 entries").AddTo(cases);
  indexed("c_index_unused", kI32, {3, 40}, {0, 7, 0, 0})
      .Set("beta", 0.0)
      .Fails("holds 7")
      .AddTo(cases);
  indexed("c_index_of_empty", kI32, {3, 40}, {0, 7, 0, 0}, 0).Fails("holds 7").AddTo(cases);
}

void AddNumerics(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    // At the starts of rows, where a kernel that reads past the previous row's end finds them.
    const Fill a = Except(Integers(1, -3, 3), {{3 * 40, kNaN}, {9 * 40, kInf}});
    const Fill b = Except(Integers(2, -3, 3), {{5 * 40, -kInf}, {20 * 40 + 39, kNaN}});
    Gemm("non_finite", dtype, "nt", 24, 48, 40).Operands(a, b).OnHopper().AddTo(cases);
    Gemm("non_finite_relu", dtype, "nt", 24, 48, 40)
        .Operands(a, b)
        .With("c", {48}, Except(Constant(1), {{7, kNaN}}))
        .Set("activation", "relu")
        .AddTo(cases);
    Gemm("nan_in_next_batch", dtype, "tn", 8, 8, 40)
        .Batched({2}, {2})
        .Operands(Except(Constant(1), {{8 * 40, kNaN}}), Except(Constant(2), {{8 * 40 + 1, kNaN}}))
        .AddTo(cases);
    for (const char* out : {"f32", "f16", "bf16"}) {
      if (out == DTypeName(dtype)) continue;
      Gemm(StrCat("to_", out), dtype, "nt", 40, 72, 264)
          .Operands(Integers(1, -15, 15), Integers(2, -15, 15))
          .Set("out_dtype", out)
          .AddTo(cases);
    }
  }
  Gemm("sum_passes_f16_range", kF16, "nt", 16, 24, 512)
      .Operands(Integers(1, 20, 30), Integers(2, 20, 30))
      .Set("alpha", 0x1p-10)
      .AddTo(cases);
  Gemm("tf32", kF32, "nt", 136, 264, 72).AsTf32().AddTo(cases);
  Gemm("tf32", kF32, "tn", 131, 67, 45).AsTf32().AddTo(cases);
}

// Some last axes of `shape`, and some of those as 1.
Shape BroadcastingPart(Rng& rng, const Shape& shape) {
  Shape part(shape.begin() + (rng.OneIn(2) ? 0 : rng.Between(0, std::ssize(shape))), shape.end());
  for (int64_t& size : part) size = rng.OneIn(4) ? 1 : size;
  return part;
}

Gemm RandomGemm(uint64_t seed) {
  Rng rng(seed);
  Shape batch(rng.Between(0, 2));
  for (int64_t& size : batch) size = rng.Between(1, 3);
  const Shape size = {rng.Size(140), rng.Size(140), rng.Size(80)};
  Gemm gemm{StrCat("random_", seed),
            rng.FloatDType(),
            rng.Pick({"nn", "nt", "tn", "tt"}),
            size[0],
            size[1],
            size[2]};
  const Shape part = BroadcastingPart(rng, batch);
  const bool a_is_whole = rng.OneIn(2);
  gemm.Batched(a_is_whole ? batch : part, a_is_whole ? part : batch).Exact();
  Shape out = batch;
  out.insert(out.end(), {size[0], size[1]});
  const DType c_dtype = rng.FloatDType();
  if (rng.OneIn(5)) {
    Shape c = BroadcastingPart(rng, {size[0], size[1]});
    c.insert(c.begin(), 3);
    gemm.WithTyped("c", c_dtype, c, Integers(3, -9, 9));
    gemm.WithTyped("c_index", kI64, batch, Integers(seed, 0, 2));
  } else if (rng.OneIn(2)) {
    gemm.WithTyped("c", c_dtype, BroadcastingPart(rng, out), Integers(3, -9, 9));
  }
  if (rng.OneIn(4)) gemm.With("y", BroadcastingPart(rng, out), Integers(4, -2, 2));
  if (rng.OneIn(4)) gemm.Set("out_dtype", std::string(DTypeName(rng.FloatDType())));
  if (rng.OneIn(4)) gemm.Set("activation", "relu");
  if (rng.OneIn(3)) gemm.Set("alpha", 0.5).Set("beta", -2.0);
  return gemm;
}

void AddRandom(std::vector<Case>& cases) {
  for (uint64_t seed = 0; seed < 60; ++seed) RandomGemm(seed).AddTo(cases);
}

// Several waves of a persistent kernel, with ragged edges on every axis.
void AddMedium(std::vector<Case>& cases) {
  const auto add = [&](Gemm gemm) { gemm.In(Tier::kMedium).AddTo(cases); };
  for (const char* layout : {"nn", "nt", "tn", "tt"}) {
    add(Gemm("waves", kBF16, layout, 3976, 3080, 328).OnHopper());
  }
  add(Gemm("waves", kF16, "nt", 2824, 4360, 712).OnHopper());
  add(Gemm("waves", kF32, "nn", 2052, 2308, 260));
  add(Gemm("waves_odd", kBF16, "nt", 2501, 3001, 333));
  add(Gemm("waves_batched", kBF16, "nn", 328, 520, 200).Batched({47}, {47}).OnHopper());
  add(Gemm("waves_fused", kBF16, "nt", 3976, 3080, 136)
          .With("c", {3080})
          .With("y", {3976, 3080})
          .Set("alpha", 0.125)
          .Set("activation", "gelu"));
  add(Gemm("waves_indexed", kF16, "nn", 264, 520, 136)
          .Batched({}, {61})
          .With("c", {7, 264, 520})
          .WithTyped("c_index", kI32, {61}, Integers(3, 0, 6)));
  // Deep enough that a tile's stores are spread over the whole of the next tile.
  add(Gemm("waves_deep", kBF16, "nt", 2824, 4360, 1096)
          .With("c", {4360}, Integers(3, -9, 9))
          .Set("activation", "relu")
          .Exact()
          .OnHopper());
  add(Gemm("waves_to_f32", kF16, "nt", 2824, 4360, 136).Set("out_dtype", "f32").Exact().OnHopper());
  add(Gemm("repeated", kBF16, "nt", 2568, 3080, 64).OnHopper().Repeats(500));
  add(Gemm("decode", kBF16, "nt", 16, 6152, 2056).OnHopper().Repeats(20));
  add(Gemm("few_tiles", kF16, "nt", 120, 1032, 4104).OnHopper().Repeats(20));
  add(Gemm("long_k", kBF16, "tn", 72, 136, 65544).OnHopper().Repeats(20));
  add(Gemm("long_k", kF32, "nt", 24, 136, 32772).Repeats(20));
  add(Gemm("many_batches", kBF16, "nt", 8, 8, 8).Batched({70001}, {70001}).OnHopper());
  add(Gemm("many_rows", kF16, "nn", 65536 * 128 + 3, 1, 2).Exact());
  Gemm("many_batches", kF32, "nn", 2, 3, 2).Batched({66000}, {66000}).AddTo(cases);
}

// Only a GPU has paths of its own for TF32, so even the small cases are in its tier.
void AddTf32(std::vector<Case>& cases) {
  const auto add = [&](Gemm gemm) { gemm.AsTf32().In(Tier::kMedium).AddTo(cases); };
  for (const char* layout : {"nn", "nt", "tn", "tt"}) {
    add(Gemm("tf32_exact", kF32, layout, 136, 264, 72).Exact());
    add(Gemm("tf32_odd", kF32, layout, 133, 67, 45));
    add(Gemm("tf32_few_rows", kF32, layout, 5, 392, 4100).Exact());
    add(Gemm("tf32_batched", kF32, layout, 41, 70, 37).Batched({2, 1}, {3}).Exact());
    add(Gemm("tf32_waves", kF32, layout, 3076, 2308, 260).Repeats(20));
    for (const int64_t width : {32, 64, 96, 128, 160, 192, 224}) {
      add(Gemm("tf32_edge", kF32, layout, 256 + width, 256 + width, 68).Exact());
    }
  }
  const Fill a = Except(Integers(1, -3, 3), {{3 * 40, kNaN}, {9 * 40, kInf}});
  add(Gemm("tf32_non_finite", kF32, "nn", 24, 48, 40).Operands(a, Integers(2, -3, 3)));
  add(Gemm("tf32_fused", kF32, "nn", 1300, 2308, 136)
          .With("c", {2308})
          .With("y", {1300, 2308})
          .Set("alpha", 0.125)
          .Set("activation", "gelu"));
}

void AddLarge(std::vector<Case>& cases) {
  constexpr int64_t kLong = (int64_t{1} << 20) + 8;
  const auto add = [&](Gemm gemm) { gemm.In(Tier::kLarge).AddTo(cases); };
  add(Gemm("vast_out", kBF16, "nt", 65544, 32776, 16).OnHopper());
  add(Gemm("vast_a", kBF16, "nt", kLong, 16, 2056).OnHopper());
  add(Gemm("vast_a", kF16, "tn", kLong, 16, 2056).OnHopper());
  add(Gemm("vast_b", kF16, "nt", 64, 64, 512).Batched({}, {65544}).OnHopper());
  add(Gemm("vast_tf32", kF32, "tn", kLong, 16, 2056).AsTf32());
}

void AddQuantized(std::vector<Case>& cases) {
  const auto add = [&](const char* name, const char* format, DType dtype, Shape a,
                       int64_t n) -> Case& {
    const int64_t k = a.back();
    Case& test =
        AddCase(cases, StrCat(format, "_", name),
                {{"a", {dtype, std::move(a)}}, {"b", {dtype, {n, k}}}}, {{"trans_b", true}});
    quantized::QuantizeInput(test, "b", format);
    return test;
  };
  for (const char* format : {"fp8", "mxfp4"}) {
    for (const int64_t m : {1, 2, 5}) add("rows", format, kBF16, {m, 640}, 131);
    add("bias", format, kBF16, {2, 3, 128}, 19).inputs.push_back({"c", {kF32, {19}}});
    add("residual", format, kBF16, {2, 9, 128}, 24).inputs.push_back({"c", {kBF16, {2, 9, 24}}});
    add("wide_out", format, kBF16, {3, 256}, 40).attrs["out_dtype"] = "f32";
  }
  add("three_blocks", "mxfp4", kBF16, {3, 96}, 40);
  InputOf(add("nan_scale", "mxfp4", kBF16, {3, 64}, 8), "b_scale").fill =
      Except(Constant(127), {{5, 0xff}});
  for (const DType dtype : {kBF16, kF16, kF32}) {
    Case& test = add("activations", "fp8", dtype, {5, 640}, 40);
    test.attrs["precision"] = "fp8";
    if (dtype != kF32) test.must_run = {"gemm.sm90_fp8"};
    // A block of zeros, an outlier, and a NaN that must stay in its row.
    test.inputs[0].fill = [given = Except(Random({}), {{700, 300}, {2000, kNaN}})](int64_t i) {
      return i < 128 ? 0 : given(i);
    };
  }
  add("rows", "fp8", kF32, {7, 128}, 130);
  add("rows", "mxfp4", kF16, {7, 544}, 30);
  add("empty", "fp8", kBF16, {0, 128}, 8);
  add("empty", "mxfp4", kBF16, {3, 0}, 8);
  for (const char* format : {"fp8", "mxfp4"}) {
    add("decode", format, kBF16, {3, 7168}, 2112).tier = Tier::kMedium;
    add("prefill", format, kBF16, {1001, 1536}, 1000).tier = Tier::kMedium;
    for (const DType dtype : {kF16, kF32}) {
      add("prefill", format, dtype, {301, 512}, 200).tier = Tier::kMedium;
    }
  }
  const auto refuse = [&](const char* name, const char* format, const char* error) -> Case& {
    Case& test = add(name, format, kBF16, {3, 128}, 8);
    test.error = error;
    return test;
  };
  refuse("without_scales", "fp8", "'b_scale' is missing").inputs.pop_back();
  refuse("bad_scales", "fp8", "[...,ceil(N/128),K/128]").inputs.back().spec.shape = {8, 1};
  refuse("bytes", "mxfp4", "8-bit scales mean MXFP4").inputs[1].spec.shape = {8, 128};
  refuse("activation", "fp8", "takes no trans_a").attrs["activation"] = "relu";
  refuse("activations", "mxfp4", "needs block-scaled FP8").attrs["precision"] = "fp8";
}

// Several tiles and waves, for the kernels on the tensor cores.
void AddQuantizedTiles(std::vector<Case>& cases) {
  for (const std::string_view kind : {"fp8", "mxfp4", "fp8_activations"}) {
    const bool rounds = kind == "fp8_activations";
    const auto add = [&](const char* name, int64_t m, int64_t n, int64_t k) -> Case& {
      Case& test = AddCase(cases, StrCat(kind, "_tiles_", name),
                           {{"a", {kBF16, {m, k}}}, {"b", {kBF16, {n, k}}}}, {{"trans_b", true}});
      quantized::QuantizeInput(test, "b", rounds ? "fp8" : kind);
      if (rounds) test.attrs["precision"] = "fp8";
      test.tier = Tier::kMedium;
      test.must_run = {rounds ? "gemm.sm90_fp8" : "gemm.sm90_dequantize"};
      return test;
    };
    add("waves", 12001, 776, 640).repeats = 20;
    add("shallow", 20001, 520, 128).repeats = 100;
    add("few_rows", 9, 520, 2944).inputs.push_back({"c", {kF32, {520}}});
    add("bias", 333, 328, 384).inputs.push_back({"c", {kF16, {328}}});
    add("residual", 470, 200, 1152).inputs.push_back({"c", {kBF16, {470, 200}}});
    for (const char* dtype : {"f16", "f32"}) add(dtype, 300, 136, 256).attrs["out_dtype"] = dtype;
    InputOf(add("nan", 300, 136, 256), "a").fill = Except(Random({}), {{5, kNaN}});
    add("vast", 1050000, 2056, 2176).tier = Tier::kLarge;
    if (kind != "mxfp4") continue;
    // The rows of scales start at every alignment, and a NaN follows the end of one.
    InputOf(add("odd_scales", 70, 300, 224), "b_scale").fill =
        Except(Integers(1, 110, 140), {{7, 0xff}, {15, 0}});
  }
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const auto add :
       {AddLayouts, AddExtremeSizes, AddTiny, AddBatches, AddEpilogues, AddIndexed, AddNumerics,
        AddRandom, AddMedium, AddTf32, AddLarge, AddQuantized, AddQuantizedTiles}) {
    add(cases);
  }
  return cases;
}

const bool kRegistered = RegisterSuite({.op = "gemm", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::gemm
