// A plug-in's operator: its schema and its shape rules.
#include <cmath>
#include <set>

#include "kernels/core/attr_coercion.h"
#include "kernels/plugin/adapters.h"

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

}  // namespace kernelserve::plugin
