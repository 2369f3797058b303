#include "kernels/ops/rope/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"

namespace kernelserve::rope {
namespace {

int64_t KvHeads(const Problem& problem) {
  return problem.GetInt(problem.has_attr("kv_heads") ? "kv_heads" : "q_heads");
}

int64_t ValueHeads(const Problem& problem) {
  return problem.GetBool("latent") ? 0 : KvHeads(problem);
}

Status CheckHeads(const Problem& problem) {
  const TensorSpec& qkv = problem.input(kQkv);
  if (qkv.rank() != 2 && qkv.rank() != 3) {
    return BadInput(problem, kQkv, "[B,S,(Hq+2Hk)*D] or [T,(Hq+2Hk)*D]");
  }
  if (!problem.has_attr("q_heads")) {
    return InvalidArgument("attribute 'q_heads' is missing; expected the number of query heads");
  }
  const int64_t width = qkv.dim(-1);
  const int64_t q_heads = problem.GetInt("q_heads");
  const int64_t kv_heads = KvHeads(problem);
  if (q_heads < 1 || kv_heads < 0 || std::max(q_heads, kv_heads) > kMaxHeads) {
    return InvalidArgument("attributes 'q_heads' and 'kv_heads' are ", q_heads, " and ", kv_heads,
                           "; expected one query head or more, and at most ", kMaxHeads,
                           " of each");
  }
  const int64_t heads = q_heads + kv_heads + ValueHeads(problem);
  if (width > 0 && width % (2 * heads) == 0 && width / heads <= kMaxHeadDim) return {};
  return BadInput(problem, kQkv,
                  StrCat("a last size of (q_heads + ", problem.GetBool("latent") ? "" : "2*",
                         "kv_heads)*D, with q_heads = ", q_heads, ", kv_heads = ", kv_heads,
                         " and an even D from 2 to ", kMaxHeadDim));
}

// The caches' axis of tokens. That of heads is the other of 1 and 2.
int TokenAxis(const Problem& problem) { return problem.GetString("layout") == "bhsd" ? 2 : 1; }

Status CheckCacheInputs(const Problem& problem) {
  const bool cached = problem.has_input(kKCache);
  const bool paged = problem.has_input(kBlockTable);
  const bool latent = problem.GetBool("latent");
  if (latent && problem.has_input(kVCache)) {
    return InvalidArgument(
        "input 'v_cache' is given, but with 'latent' the values lie in 'k_cache'");
  }
  if ((!latent && problem.has_input(kVCache) != cached) ||
      (problem.has_input(kSlots) ? 1 : 0) + (paged ? 1 : 0) != (cached ? 1 : 0)) {
    return InvalidArgument(
        "expected 'k_cache' and 'v_cache' with either 'slots' or 'block_table', or none of them");
  }
  if (problem.has_input(kSequence) != (paged && problem.input(kQkv).rank() == 2)) {
    return InvalidArgument(
        "input 'sequence' is needed when packed tokens [T,...] have a 'block_table', and only "
        "then");
  }
  return {};
}

Status CheckCaches(const Problem& problem, const Shape& tokens, int64_t head_dim) {
  KS_RETURN_IF_ERROR(CheckCacheInputs(problem));
  if (!problem.has_input(kKCache)) return {};
  const TensorSpec& cache = problem.input(kKCache);
  const int64_t heads = KvHeads(problem);
  const int axis = TokenAxis(problem);
  if (cache.rank() != 4 || cache.dim(axis) < 1 || cache.dim(3 - axis) != heads ||
      cache.dim(3) != head_dim) {
    return BadInput(problem, kKCache,
                    StrCat(axis == 1 ? "[pages,page,Hk,D]" : "[pages,Hk,page,D]",
                           " with page > 0, Hk = ", heads, " and D = ", head_dim));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kVCache, cache.shape, "that of k_cache"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kSequence, tokens, "[T]"));
  if (problem.has_input(kSlots)) {
    const bool flat = problem.input(kSlots).rank() == 1;
    return ExpectShape(problem, kSlots, flat ? Shape{Product(tokens)} : tokens,
                       "that of positions");
  }
  const TensorSpec& table = problem.input(kBlockTable);
  if (table.rank() == 2 && (tokens.size() == 1 || table.dim(0) == tokens[0])) return {};
  return BadInput(problem, kBlockTable, "[B,max_pages], with a row for each sequence");
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(CheckHeads(problem));
  const TensorSpec& qkv = problem.input(kQkv);
  const Shape tokens(qkv.shape.begin(), qkv.shape.end() - 1);
  const int64_t head_dim =
      qkv.dim(-1) / (problem.GetInt("q_heads") + KvHeads(problem) + ValueHeads(problem));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kPositions, tokens, qkv.rank() == 2 ? "[T]" : "[B,S]"));
  const TensorSpec& cos_sin = problem.input(kCosSin);
  if (cos_sin.rank() != 2 || cos_sin.dim(1) % 2 != 0 || cos_sin.dim(1) > head_dim) {
    return BadInput(problem, kCosSin, StrCat("[P,R] with an even R of at most D = ", head_dim));
  }
  for (const int input : {kQNormWeight, kKNormWeight, kKCache, kVCache}) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, input, kQkv));
  }
  for (const int input : {kQNormWeight, kKNormWeight}) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, {head_dim}, "[D]"));
  }
  KS_RETURN_IF_ERROR(CheckCaches(problem, tokens, head_dim));
  KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, "eps"));
  Inferred inferred = {.flops = 3 * static_cast<double>(qkv.elements()),
                       .bytes = 2 * static_cast<double>(qkv.bytes())};
  for (const int64_t heads : {problem.GetInt("q_heads"), KvHeads(problem), ValueHeads(problem)}) {
    Shape shape = tokens;
    shape.insert(shape.end(), {heads, head_dim});
    inferred.outputs.push_back({qkv.dtype, shape});
  }
  return inferred;
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  const Params p = ParamsOf(problem);
  const auto holds = [&](const char* input) {
    return StrCat("input '", input, "' holds ", word.value, " at position ", word.position,
                  "; expected one of the ");
  };
  switch (word.code) {
    case kBadPosition:
      return StrCat(holds("positions"), p.max_positions, " rows of 'cos_sin', or -1 for padding");
    case kBadSlot:
      return StrCat(holds("slots"), "cache's ", p.pages * p.page_size, " slots, or -1 to skip");
    case kBadSequence:
      return StrCat(holds("sequence"), p.table_rows, " rows of 'block_table'");
    case kPastTable:
      return StrCat(holds("positions"), "places in a row of 'block_table', which has ",
                    p.table_columns, " pages of ", p.page_size, " tokens");
    default:
      return StrCat(holds("block_table"), "cache's ", p.pages, " pages");
  }
}

const bool kRegistered = RegisterOp({
    .name = "rope",
    .doc = "Splits a fused projection into heads, normalises and rotates the queries and keys, and "
           "appends the keys and values to a resident cache.",
    .inputs =
        {
            {"qkv", FloatDTypes(), "[B,S,(Hq+2Hk)*D] or [T,(Hq+2Hk)*D]: queries, keys, values."},
            {"positions", IndexDTypes(), "[B,S] or [T]: rows of cos_sin, or -1 for padding."},
            {"cos_sin",
             {DType::kF32},
             "[P,R]: R/2 cosines, then R/2 sines. They rotate the first R values of a head."},
            {"q_norm_weight", FloatDTypes(), "[D]: an RMS norm of each query, first.", true},
            {"k_norm_weight", FloatDTypes(), "[D]: the same for the keys.", true},
            {"k_cache", FloatDTypes(), "[pages,page,Hk,D].", true, true},
            {"v_cache", FloatDTypes(), "Like k_cache.", true, true},
            {"slots", IndexDTypes(), "For each token, page * page size + offset, or -1 to skip.",
             true},
            {"block_table", IndexDTypes(), "[B,max_pages], in place of slots.", true},
            {"sequence", IndexDTypes(), "[T]: each packed token's row of block_table.", true},
        },
    .outputs = {{"q", "[...,Hq,D]"},
                {"k", "[...,Hk,D]: what is appended.", true},
                {"v", "Like k.", true}},
    .attrs = {{"q_heads", AttrType::kInt, std::nullopt, "Required: Hq."},
              {"kv_heads", AttrType::kInt, std::nullopt, "Hk; by default Hq."},
              {"layout",
               AttrType::kString,
               "bshd",
               "With bhsd the caches are [pages,Hk,page,D].",
               {"bshd", "bhsd"}},
              {"interleaved", AttrType::kBool, false,
               "Rotates neighbouring values together, and not value i with value i + R/2."},
              {"latent", AttrType::kBool, false,
               "For a latent cache: there are no value heads, and the last R values rotate."},
              EpsAttr(1e-6)},
    .infer = Infer,
    .describe_error = DescribeError,
    .rows = RowRule{{"qkv", "positions"},
                    [](const Problem& p) { return !p.has_input(kKCache); },
                    "no cache"},
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& qkv = problem.input(kQkv);
  const auto size = [&](Input input, int axis, int64_t if_absent) {
    return problem.has_input(input) ? problem.input(input).dim(axis) : if_absent;
  };
  const auto indices = [&](Input input) {
    return TensorRef{nullptr, problem.has_input(input) ? problem.input(input).dtype : DType::kI32};
  };
  const auto head_dim = static_cast<int>(problem.output(0).dim(-1));
  const auto rotary_dim = static_cast<int>(size(kCosSin, 1, 0));
  return {.tokens = problem.input(kPositions).elements(),
          .sequence_length = qkv.rank() == 3 ? qkv.dim(1) : 1,
          .q_heads = static_cast<int>(problem.GetInt("q_heads")),
          .kv_heads = static_cast<int>(KvHeads(problem)),
          .value_heads = static_cast<int>(ValueHeads(problem)),
          .head_dim = head_dim,
          .rotary_dim = rotary_dim,
          .rotary_start = problem.GetBool("latent") ? head_dim - rotary_dim : 0,
          .max_positions = size(kCosSin, 0, 0),
          .pages = size(kKCache, 0, 0),
          .page_size = size(kKCache, TokenAxis(problem), 1),
          .table_rows = size(kBlockTable, 0, 0),
          .table_columns = size(kBlockTable, 1, 0),
          .dtype = qkv.dtype,
          .eps = static_cast<float>(problem.GetFloat("eps")),
          .interleaved = problem.GetBool("interleaved"),
          .heads_first = TokenAxis(problem) == 2,
          .cached = problem.has_input(kKCache),
          .positions = indices(kPositions),
          .slots = indices(kSlots),
          .block_table = indices(kBlockTable),
          .sequence = indices(kSequence)};
}

Params Params::Bind(const LaunchArgs& args) const {
  Params p = *this;
  p.positions.data = args.inputs[kPositions];
  p.slots.data = args.inputs[kSlots];
  p.block_table.data = args.inputs[kBlockTable];
  p.sequence.data = args.inputs[kSequence];
  p.qkv = args.inputs[kQkv];
  p.cos_sin = static_cast<const float*>(args.inputs[kCosSin]);
  p.q_norm_weight = args.inputs[kQNormWeight];
  p.k_norm_weight = args.inputs[kKNormWeight];
  p.q = args.outputs[0];
  p.k = args.outputs[1];
  p.v = args.outputs[2];
  p.k_cache = args.inputs[kKCache];
  p.v_cache = args.inputs[kVCache];
  return p;
}

}  // namespace kernelserve::rope
