#include "kernels/ops/kv_append/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::kv_append {
namespace {

bool HeadsFirst(const Problem& problem) { return problem.GetString("layout") == "bhsd"; }

Rows RowsOf(const Problem& problem, int input) {
  const TensorSpec& spec = problem.input(input);
  if (spec.rank() == 3) return {.run = 1, .heads = spec.dim(1)};
  if (HeadsFirst(problem)) return {.run = spec.dim(2), .heads = spec.dim(1), .heads_first = true};
  return {.run = spec.dim(1), .heads = spec.dim(2)};
}

Shape WithLastSize(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

Status CheckShapes(const Problem& problem, const Params& p) {
  const TensorSpec& k = problem.input(kK);
  const TensorSpec& k_cache = problem.input(kKCache);
  if (p.source.heads != p.cache.heads || k.dim(-1) != k_cache.dim(-1)) {
    return BadInput(problem, kK,
                    StrCat(p.cache.heads, " heads of size ", k_cache.dim(-1), ", as k_cache has"));
  }
  const int64_t value_dim = problem.input(kVCache).dim(-1);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kVCache, WithLastSize(k_cache.shape, value_dim),
                                 "of k_cache, but for its last size,"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kV, WithLastSize(k.shape, value_dim),
                                 "of k, with v_cache's last size,"));
  if (k.rank() == 4 && problem.input(kSlots).rank() == 2) {
    return ExpectShape(problem, kSlots, {k.dim(0), p.source.run}, "[B,S]");
  }
  return ExpectShape(problem, kSlots, {p.tokens}, "[T]");
}

Result<Inferred> Infer(const Problem& problem) {
  const bool heads_first = HeadsFirst(problem);
  for (const int cache : {kKCache, kVCache}) {
    KS_RETURN_IF_ERROR(
        ExpectRank(problem, cache, 4, heads_first ? "[pages,Hk,page,D]" : "[pages,page,Hk,D]"));
  }
  if (const int rank = problem.input(kK).rank(); rank != 3 && rank != 4) {
    return BadInput(problem, kK, heads_first ? "[T,Hk,D] or [B,Hk,S,D]" : "[T,Hk,D] or [B,S,Hk,D]");
  }
  for (const int input : {kK, kV, kVCache}) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, input, kKCache));
  }
  KS_RETURN_IF_ERROR(CheckShapes(problem, ParamsOf(problem)));
  const int64_t copied = problem.input(kK).bytes() + problem.input(kV).bytes();
  return Inferred{.bytes = static_cast<double>(2 * copied + problem.input(kSlots).bytes())};
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  return StrCat("slots[", word.position, "] is ", word.value, "; expected one of the cache's ",
                ParamsOf(problem).capacity, " slots, from 0, or -1 to skip the token");
}

const bool kRegistered = RegisterOp({
    .name = "kv_append",
    .doc = "Writes tokens' keys and values into a resident cache. A bad slot changes nothing.",
    .inputs =
        {
            {"k", FloatDTypes(), "New keys [T,Hk,D], or [B,S,Hk,D] with T = B*S."},
            {"v", FloatDTypes(), "New values, shaped like k but with a head size of Dv."},
            {"k_cache", FloatDTypes(), "[pages,page,Hk,D].", false, true},
            {"v_cache", FloatDTypes(), "[pages,page,Hk,Dv].", false, true},
            {"slots", IndexDTypes(),
             "[T] or [B,S]: page * page size + offset, or -1 to skip. Of equal slots, the last "
             "wins."},
        },
    .attrs = {{"layout",
               AttrType::kString,
               "bshd",
               "The axes of the 4-D inputs: tokens before heads, or heads before tokens.",
               {"bshd", "bhsd"}}},
    .infer = Infer,
    .describe_error = DescribeError,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& k_cache = problem.input(kKCache);
  const Rows source = RowsOf(problem, kK);
  const Rows cache = RowsOf(problem, kKCache);
  return {.tokens = problem.input(kK).dim(0) * source.run,
          .capacity = k_cache.dim(0) * cache.run,
          .heads = cache.heads,
          .k_row_bytes = k_cache.dim(-1) * SizeOf(k_cache.dtype),
          .v_row_bytes = problem.input(kVCache).dim(-1) * SizeOf(k_cache.dtype),
          .source = source,
          .cache = cache,
          .slots = {.present = true, .wide = problem.input(kSlots).dtype == DType::kI64}};
}

}  // namespace kernelserve::kv_append
