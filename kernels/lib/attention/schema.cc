#include "kernels/lib/attention/schema.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/core/shape_checks.h"
#include "kernels/lib/attention/bias.h"

namespace kernelserve::attention {
namespace {

bool HeadsFirst(const Problem& problem) { return problem.GetString("layout") == "bhsd"; }

std::string_view KeyAxes(const Problem& problem) {
  if (problem.has_input(kCuSeqlensK)) return "[Tk,Hk,D], as cu_seqlens_k is given";
  if (problem.has_input(kBlockTable)) {
    return HeadsFirst(problem) ? "[pages,Hk,page,D]" : "[pages,page,Hk,D]";
  }
  return HeadsFirst(problem) ? "[B,Hk,Sk,D]" : "[B,Sk,Hk,D]";
}

Status CheckRanks(const Problem& problem) {
  if (problem.has_input(kBlockTable) && problem.has_input(kCuSeqlensK)) {
    return InvalidArgument("block_table and cu_seqlens_k are both given; expected one at most");
  }
  if (problem.has_input(kBlockTable) && !problem.has_input(kKvLens)) {
    return InvalidArgument("block_table is given without kv_lens; expected both");
  }
  if (problem.has_input(kCuSeqlensQ)) {
    KS_RETURN_IF_ERROR(ExpectRank(problem, kQ, 3, "[Tq,Hq,D], as cu_seqlens_q is given"));
  } else {
    KS_RETURN_IF_ERROR(
        ExpectRank(problem, kQ, 4, HeadsFirst(problem) ? "[B,Hq,Sq,D]" : "[B,Sq,Hq,D]"));
  }
  const int key_rank = problem.has_input(kCuSeqlensK) ? 3 : 4;
  KS_RETURN_IF_ERROR(ExpectRank(problem, kK, key_rank, KeyAxes(problem)));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kV, key_rank, "that of k"));
  for (const int offsets : {kCuSeqlensQ, kCuSeqlensK}) {
    KS_RETURN_IF_ERROR(ExpectRank(problem, offsets, 1, "[B+1]"));
    if (problem.has_input(offsets) && problem.input(offsets).dim(0) == 0) {
      return BadInput(problem, offsets, "[B+1], so at least one offset");
    }
  }
  return ExpectRank(problem, kBlockTable, 2, "[B,max_pages]");
}

Status CheckOperands(const Problem& problem) {
  for (const int input : {kQ, kV}) {
    if (problem.has_input(input) && problem.input(input).dim(-1) > kMaxHeadDim) {
      return BadInput(problem, input, StrCat("a head size of at most ", kMaxHeadDim));
    }
  }
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kK, kQ));
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kV, kQ));
  const int64_t head_dim = problem.input(kQ).dim(-1);
  if (problem.input(kK).dim(-1) != head_dim) {
    return BadInput(problem, kK, StrCat("a head size of ", head_dim, ", as q has"));
  }
  if (!problem.has_input(kV)) return {};
  Shape value_shape = problem.input(kK).shape;
  value_shape.back() = problem.input(kV).dim(-1);
  return ExpectShape(problem, kV, value_shape, "the shape of k, but for its last size");
}

Status CheckAttrs(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectFinite(problem, {"scale", "softcap"}));
  if (const double cap = problem.GetFloat("softcap"); cap < 0) {
    return InvalidArgument("attribute 'softcap' is ", cap, "; expected 0 (none) or more");
  }
  KS_RETURN_IF_ERROR(ExpectAtLeast(problem, {"window_left", "window_right"}, -1));
  return ExpectAtLeast(problem, {"max_seqlen_q", "max_seqlen_k"}, 0);
}

Status CheckSequences(const Problem& problem, const Params& p) {
  if (p.kv_heads == 0 ? p.q_heads != 0 : p.q_heads % p.kv_heads != 0) {
    return BadInput(problem, kK,
                    StrCat(KeyAxes(problem), ", where Hk divides q's ", p.q_heads, " heads"));
  }
  if (p.kv_batch != p.batch && !p.kv_index.present) {
    const int counted = p.packed_k() ? kCuSeqlensK : kK;
    return BadInput(problem, p.paged() ? kBlockTable : counted,
                    StrCat(p.batch, " sequences, as q has, or a kv_index"));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kKvLens, {p.batch}, "[B]"));
  return ExpectShape(problem, kKvIndex, {p.batch}, "[B]");
}

// A packed or paged axis has no one length, so there a mask or a bias may have any size.
Status ExpectLikeScores(const Problem& problem, const Params& p, int input, int64_t batch,
                        std::string_view axes) {
  if (!problem.has_input(input)) return {};
  const TensorSpec& spec = problem.input(input);
  const auto own_size = [&](int axis) { return spec.rank() < -axis ? 1 : spec.dim(axis); };
  const int64_t queries = p.packed_q() ? own_size(-2) : p.q_tokens;
  const int64_t keys = p.packed_k() || p.paged() ? own_size(-1) : p.kv_tokens;
  return ExpectBroadcastsTo(problem, input, {batch, p.q_heads, queries, keys}, axes);
}

Status CheckBias(const Problem& problem, const Params& p) {
  const int input = BiasInput(problem);
  if (input < 0) return {};
  const int64_t runs = problem.input(input).rank() == 4 ? problem.input(input).dim(0) : 1;
  if (runs == 0 ? p.batch != 0 : p.batch % runs != 0) {
    return BadInput(problem, input,
                    StrCat("[G,Hq,Sq,Sk], where G divides the ", p.batch, " sequences of q"));
  }
  return ExpectLikeScores(problem, p, input, runs, "[G,Hq,Sq,Sk]");
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(CheckRanks(problem));
  KS_RETURN_IF_ERROR(CheckOperands(problem));
  KS_RETURN_IF_ERROR(CheckAttrs(problem));
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckSequences(problem, p));
  KS_RETURN_IF_ERROR(ExpectLikeScores(problem, p, kMask, p.batch, "[B,Hq,Sq,Sk]"));
  KS_RETURN_IF_ERROR(CheckBias(problem, p));

  TensorSpec out = problem.input(kQ);
  out.shape.back() = p.value_dim;
  TensorSpec lse = {DType::kF32, {p.q_heads, p.q_tokens}};
  if (!p.packed_q()) lse.shape.insert(lse.shape.begin(), p.batch);
  const Cost cost = TypicalCost(problem, p);
  return Inferred{.outputs = {out, lse}, .flops = cost.flops, .bytes = cost.bytes};
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  const Params p = ParamsOf(problem);
  const auto element = [&](const char* input) {
    return StrCat(input, "[", word.position, "] is ", word.value, "; expected ");
  };
  const auto offset = [&](const char* input, int64_t tokens, const char* tensor) {
    return StrCat(element(input), "offsets that start at 0, never decrease and do not pass ",
                  tokens, ", the tokens in ", tensor);
  };
  const auto length = [&](const char* input, int64_t longest, const char* attr) {
    return StrCat(input, " gives sequence ", word.position, " a length of ", word.value,
                  "; expected at most ", longest, ", by ", attr, " or the mask's size",
                  BiasInput(problem) < 0 ? "" : ", or the bias's");
  };
  switch (word.code) {
    case kBadQueryOffset:
      return offset("cu_seqlens_q", p.q_tokens, "q");
    case kBadKeyOffset:
      return offset("cu_seqlens_k", p.kv_tokens, "k");
    case kLongQuerySequence:
      return length("cu_seqlens_q", p.max_queries, "max_seqlen_q");
    case kLongKeySequence:
      return length("cu_seqlens_k", p.max_keys, "max_seqlen_k");
    case kBadKvLen:
      return StrCat(element("kv_lens"), "a length from 0 to ", p.max_keys,
                    p.packed_k() ? ", within its sequence in cu_seqlens_k" : "");
    case kBadPage: {
      const int64_t columns = std::max<int64_t>(p.max_pages, 1);
      return StrCat("block_table[", word.position / columns, ",", word.position % columns, "] is ",
                    word.value, "; expected one of the cache's ", p.pages, " pages, from 0");
    }
    case kBadTargets:
      return StrCat(element("num_targets"), "a count from 0 to the queries of that sequence");
    default:
      return StrCat(element("kv_index"), "one of the ", p.kv_batch, " key sequences, from 0");
  }
}

std::vector<InputDef> Inputs() {
  return {
      {"q", FloatDTypes(), "Queries [B,Sq,Hq,D], or [Tq,Hq,D] with cu_seqlens_q."},
      {"k", FloatDTypes(),
       "Keys [B,Sk,Hk,D]; [Tk,Hk,D] with cu_seqlens_k; [pages,page,Hk,D] with block_table."},
      {"v", FloatDTypes(), "Values, shaped like k but with a head size of Dv."},
      {"mask", MaskDTypes(),
       "Broadcasts to [B,Hq,Sq,Sk]. Floating: added to the scores. Otherwise non-zero attends.",
       true},
      {"kv_lens", IndexDTypes(), "[B]: the number of keys that each sequence uses.", true},
      {"cu_seqlens_q", IndexDTypes(), "[B+1]: where each packed query sequence starts.", true},
      {"cu_seqlens_k", IndexDTypes(), "[B+1]: where each packed key sequence starts.", true},
      {"block_table", IndexDTypes(), "[B,max_pages]: each sequence's pages. Needs kv_lens.", true},
      {"kv_index", IndexDTypes(), "[B]: the key sequence that each query sequence reads.", true},
  };
}

std::vector<AttrDef> Attributes() {
  return {
      {"layout",
       AttrType::kString,
       "bshd",
       "The axes of 4-D q, k, v and out: tokens before heads, or heads before tokens.",
       {"bshd", "bhsd"}},
      {"scale", AttrType::kFloat, std::nullopt, "Multiplies the scores. By default 1/sqrt(D)."},
      {"causal", AttrType::kBool, false, "Hides the keys after the diagonal."},
      {"causal_align",
       AttrType::kString,
       "bottom_right",
       "The corner that the diagonal passes through, for causal and the windows.",
       {"bottom_right", "top_left"}},
      {"window_left", AttrType::kInt, int64_t{-1}, "Keys seen before the diagonal; -1 for all."},
      {"window_right", AttrType::kInt, int64_t{-1}, "Keys seen after the diagonal; -1 for all."},
      {"softcap", AttrType::kFloat, 0.0, "Turns a scaled score s into c*tanh(s/c); 0 for none."},
      {"max_seqlen_q", AttrType::kInt, std::nullopt,
       "A checked bound on the lengths in cu_seqlens_q, for planning."},
      {"max_seqlen_k", AttrType::kInt, std::nullopt,
       "A checked bound on the lengths in kv_lens or cu_seqlens_k, for planning."},
  };
}

int SourceOf(const OpDef& op, const std::string& input) {
  const int own = op.InputIndex(input);
  return own < 0 && input == "cu_seqlens_k" ? op.InputIndex("cu_seqlens_q") : own;
}

}  // namespace

Status ExpectFinite(const Problem& problem, std::initializer_list<const char*> attrs) {
  for (const char* name : attrs) {
    const double value = problem.has_attr(name) ? problem.GetFloat(name) : 0;
    if (std::abs(value) <= std::numeric_limits<float>::max()) continue;
    return InvalidArgument("attribute '", name, "' is ", value, "; expected a finite f32");
  }
  return {};
}

Status ExpectAtLeast(const Problem& problem, std::initializer_list<const char*> attrs, int least) {
  for (const char* name : attrs) {
    const int64_t value = problem.has_attr(name) ? problem.GetInt(name) : least;
    if (value >= least) continue;
    return InvalidArgument("attribute '", name, "' is ", value, "; expected ", least, " or more");
  }
  return {};
}

const OpDef& Schema() {
  static const OpDef schema = {
      .name = "attention",
      .inputs = Inputs(),
      .outputs = {{"out", "Shaped like q, with a head size of Dv. Zero where a query sees no key."},
                  {"lse", "f32 log-sum-exp of the scores: [B,Hq,Sq], or [Hq,Tq] when packed.",
                   true}},
      .attrs = Attributes(),
      .infer = Infer,
      .describe_error = DescribeError,
  };
  return schema;
}

Result<Problem> AsAttention(const Problem& problem, const Attrs& defaults) {
  const OpDef& op = Schema();
  Problem call = {.op = &op, .attrs = defaults};
  for (const InputDef& input : op.inputs) {
    const int source = SourceOf(*problem.op, input.name);
    call.inputs.push_back(source < 0 ? std::nullopt : problem.inputs[source]);
  }
  for (const AttrDef& attr : op.attrs) {
    if (const auto own = problem.attrs.find(attr.name); own != problem.attrs.end()) {
      call.attrs[attr.name] = own->second;
    } else if (attr.default_value) {
      call.attrs.emplace(attr.name, *attr.default_value);
    }
  }
  if (problem.op->InputIndex("cu_seqlens_k") < 0 && call.has_attr("max_seqlen_q")) {
    call.attrs["max_seqlen_k"] = call.attrs["max_seqlen_q"];
  }
  KS_ASSIGN_OR_RETURN(const Inferred inferred, op.infer(call));
  for (const TensorSpec& output : inferred.outputs) {
    KS_RETURN_IF_ERROR(output.Validate().WithContext("the forward pass's output"));
    call.outputs.emplace_back(output);
  }
  call.cost = {inferred.flops, inferred.bytes.value_or(0)};
  return call;
}

std::string DescribeSequenceError(const Problem& problem, const ErrorWord& word) {
  return Schema().describe_error(*AsAttention(problem), word);
}

SharedInputs::SharedInputs(const OpDef& op) {
  for (const InputDef& input : Schema().inputs) sources_.push_back(SourceOf(op, input.name));
}

LaunchArgs SharedInputs::Reorder(const LaunchArgs& args) const {
  LaunchArgs shared = {.stream = args.stream, .workspace = args.workspace, .error = args.error};
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (sources_[i] >= 0) shared.inputs[i] = args.inputs[sources_[i]];
  }
  return shared;
}

}  // namespace kernelserve::attention
