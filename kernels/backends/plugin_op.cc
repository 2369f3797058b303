// A plug-in's operator: its schema, its shape rules, its reference and its cases.
#include <charconv>
#include <cmath>
#include <set>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/backends/plugin_parts.h"
#include "kernels/core/attr_coercion.h"
#include "kernels/harness/host_call.h"

namespace kernelserve::plugin {
namespace {

Result<InputDef> Adapt(const KsInputDef& input) {
  InputDef def = {
      .doc = Text(input.doc), .optional = input.optional != 0, .in_place = input.in_place != 0};
  KS_ASSIGN_OR_RETURN(def.name, Name("an input", input.name, "."));
  for (const DType dtype : kAllDTypes) {
    if ((input.dtypes & KS_DTYPE_BIT(static_cast<int>(dtype))) != 0) def.dtypes.push_back(dtype);
  }
  if (!def.dtypes.empty() && (input.dtypes & 1) == 0) return def;
  return InvalidArgument("input ", Quote(def.name), " has the dtypes ", input.dtypes,
                         "; expected KS_DTYPE_BIT of each one that it takes");
}

Result<OutputDef> Adapt(const KsOutputDef& output) {
  KS_ASSIGN_OR_RETURN(std::string name, Name("an output", output.name, "."));
  return OutputDef{std::move(name), Text(output.doc), output.on_request != 0};
}

Result<AttrDef> Adapt(const KsAttrDef& attr) {
  static_assert(KS_ATTR_DTYPE - KS_ATTR_BOOL == static_cast<int>(AttrType::kDType));
  AttrDef def = {.doc = Text(attr.doc), .choices = Words(attr.choices)};
  KS_ASSIGN_OR_RETURN(def.name, Name("an attribute", attr.name));
  if (attr.type < KS_ATTR_BOOL || attr.type > KS_ATTR_DTYPE) {
    return InvalidArgument("attribute ", Quote(def.name), " has the type ", attr.type,
                           "; expected one of KS_ATTR_*");
  }
  def.type = static_cast<AttrType>(attr.type - KS_ATTR_BOOL);
  if (attr.default_value != nullptr) {
    KS_ASSIGN_OR_RETURN(def.default_value, CoerceAttr(def, std::string(attr.default_value)));
  }
  return def;
}

template <typename Struct, typename Def>
Status AdaptAll(std::string_view type, const Struct* first, size_t count, std::vector<Def>& defs,
                std::set<std::string>& taken) {
  KS_ASSIGN_OR_RETURN(const std::vector<Struct> structs, ReadStructs(type, first, count));
  for (const Struct& item : structs) {
    KS_ASSIGN_OR_RETURN(defs.emplace_back(), Adapt(item));
    if (!taken.insert(defs.back().name).second) {
      return InvalidArgument("the name ", Quote(defs.back().name), " is used twice");
    }
  }
  return {};
}

Status AdaptSchema(const KsOp& op, OpDef& def) {
  std::set<std::string> taken;
  KS_RETURN_IF_ERROR(AdaptAll("KsInputDef", op.inputs, op.input_count, def.inputs, taken));
  KS_RETURN_IF_ERROR(AdaptAll("KsOutputDef", op.outputs, op.output_count, def.outputs, taken));
  KS_RETURN_IF_ERROR(AdaptAll("KsAttrDef", op.attrs, op.attr_count, def.attrs, taken));
  return op.infer == nullptr ? InvalidArgument("it has no `infer`") : Status();
}

Result<Inferred> Infer(const KsOp& op, const Problem& problem) {
  CallView call(problem, op.user_data);
  call.AddBlankOutputs();
  KsCost cost = {.struct_size = sizeof(KsCost)};
  if (op.infer(call.get(), &cost) != KS_OK) return InvalidArgument(call.message());
  if (!(cost.flops >= 0 && cost.bytes >= 0 && std::isfinite(cost.flops + cost.bytes))) {
    return Internal("the plug-in gave a cost of ", cost.flops, " FLOPs and ", cost.bytes, " bytes");
  }
  Inferred inferred = {.flops = cost.flops};
  if (cost.bytes > 0) inferred.bytes = cost.bytes;
  for (const KsTensor* output : std::span(call.get()->outputs, call.get()->output_count)) {
    if (output->rank < 0 || output->rank > KS_MAX_RANK || output->dtype < KS_F32 ||
        output->dtype > KS_BOOL) {
      return Internal("the plug-in gave output ", Quote(output->name), " the dtype ", output->dtype,
                      " and the rank ", output->rank);
    }
    inferred.outputs.push_back(
        {static_cast<DType>(output->dtype), Shape(output->shape, output->shape + output->rank)});
  }
  return inferred;
}

double Load(const KsTensor* input, int64_t element) {
  return LoadElement(input->data, static_cast<DType>(input->dtype), element);
}

double Round(int32_t dtype, double value) { return RoundTo(static_cast<DType>(dtype), value); }

std::vector<double> Reference(const KsOp& op, const ReferenceRequest& request) {
  const std::vector<ResultDef> results = ResultsOf(request.problem);
  const int64_t length =
      RowLength(std::ranges::find(results, request.result, &ResultDef::name)->spec);
  std::vector<double> values(request.rows.size() * length);
  ParallelRanges(std::ssize(request.rows), 16, [&](int64_t begin, int64_t end) {
    CallView call(request.problem, op.user_data);
    call.SetData(request.inputs, {});
    for (int64_t i = begin; i < end; ++i) {
      const KsRow row = {.struct_size = sizeof(KsRow),
                         .result = request.result.c_str(),
                         .index = request.rows[i],
                         .length = length,
                         .values = values.data() + i * length,
                         .plain = request.arithmetic == Arithmetic::kPlain ? 1 : 0,
                         .load = Load,
                         .round_to = Round};
      op.reference(call.get(), &row);
    }
  });
  return values;
}

// "a=f32[3,5]".
Result<CaseInput> ParseInput(const std::string& word) {
  const Status malformed = InvalidArgument(Quote(word), " is not an input like a=f32[3,5]");
  const size_t equals = word.find('=');
  const size_t open = word.find('[', equals);
  if (open == std::string::npos || !word.ends_with(']')) return malformed;
  CaseInput input = {.name = word.substr(0, equals)};
  KS_ASSIGN_OR_RETURN(input.spec.dtype, ParseDType(word.substr(equals + 1, open - equals - 1)));
  const char* const last = &word.back();
  for (const char* next = &word[open + 1]; next < last;) {
    const auto [end, error] = std::from_chars(next, last, input.spec.shape.emplace_back());
    if (error != std::errc() || (end != last && *end != ',')) return malformed;
    next = end + 1;
  }
  KS_RETURN_IF_ERROR(input.spec.Validate());
  return input;
}

Status AdaptArguments(const KsCase& test, Case& adapted) {
  for (const std::string& word : Words(test.inputs)) {
    KS_ASSIGN_OR_RETURN(CaseInput input, ParseInput(word));
    if (test.fill != nullptr) {
      input.fill = [fill = test.fill, name = input.name,
                    normal = RandomFill{.seed = adapted.inputs.size()}](int64_t index) {
        return fill(name.c_str(), index, RandomValue(normal, index));
      };
    }
    adapted.inputs.push_back(std::move(input));
  }
  for (const std::string& word : Words(test.attrs)) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) return InvalidArgument(Quote(word), " is not NAME=VALUE");
    adapted.attrs[word.substr(0, equals)] = word.substr(equals + 1);
  }
  if (test.tier < KS_TIER_SMALL || test.tier > KS_TIER_LARGE) {
    return InvalidArgument("its tier is ", test.tier, "; expected one of KS_TIER_*");
  }
  adapted.tier = static_cast<Tier>(test.tier);
  return {};
}

}  // namespace

Result<OpDef> AdaptOp(const KsOp& op) {
  OpDef def = {.doc = Text(op.doc)};
  KS_ASSIGN_OR_RETURN(def.name, Name("an operator", op.name));
  KS_RETURN_IF_ERROR(AdaptSchema(op, def).WithContext("operator " + Quote(def.name)));
  def.infer = [op](const Problem& problem) { return Infer(op, problem); };
  if (op.describe_error == nullptr) return def;
  def.describe_error = [op](const Problem& problem, const ErrorWord& word) {
    CallView call(problem, op.user_data);
    const KsErrorWord reported = {word.code, word.position, word.value};
    op.describe_error(call.get(), &reported);
    return call.message();
  };
  return def;
}

OpSuite AdaptReference(const KsOp& op) {
  OpSuite suite = {.op = op.name, .cases = [] { return std::vector<Case>(); }};
  suite.reference = [op](const ReferenceRequest& request) { return Reference(op, request); };
  if (op.absolute_tolerance != 0 || op.relative_tolerance != 0) {
    suite.tolerance = [op](const Problem&) {
      return Tolerance{op.absolute_tolerance, op.relative_tolerance};
    };
  }
  return suite;
}

Result<Case> AdaptCase(const KsCase& test) {
  Case adapted = {.outputs = Words(test.outputs), .error = Text(test.error)};
  KS_ASSIGN_OR_RETURN(adapted.name, Name("a case", test.name, ".-"));
  KS_RETURN_IF_ERROR(AdaptArguments(test, adapted).WithContext("case " + Quote(adapted.name)));
  return adapted;
}

}  // namespace kernelserve::plugin
