#include "kernels/core/op.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <stdexcept>

#include "kernels/core/attr_coercion.h"
#include "kernels/core/names.h"

namespace kernelserve {
namespace {

template <typename Def>
int IndexOf(const std::vector<Def>& defs, std::string_view name) {
  const auto found = std::ranges::find(defs, name, &Def::name);
  return found == defs.end() ? -1 : static_cast<int>(found - defs.begin());
}

template <typename Def>
Result<int> Lookup(const std::vector<Def>& defs, std::string_view name, std::string_view kind) {
  const int index = IndexOf(defs, name);
  if (index >= 0) return index;
  return InvalidArgument("unknown ", kind, " ", Quote(name), "; its ", kind,
                         "s are: ", JoinNames(defs, &Def::name));
}

const TensorSpec& Present(const std::optional<TensorSpec>& spec) {
  if (!spec) throw std::logic_error("an absent tensor was read");
  return *spec;
}

const AttrValue& Present(const Attrs& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  if (found == attrs.end()) throw std::logic_error(StrCat("absent attribute ", name, " was read"));
  return found->second;
}

Status BindInputs(const NamedSpecs& inputs, Problem& problem) {
  const std::vector<InputDef>& defs = problem.op->inputs;
  problem.inputs.resize(defs.size());
  for (const auto& [name, spec] : inputs) {
    KS_ASSIGN_OR_RETURN(const int index, Lookup(defs, name, "input"));
    if (const Status valid = spec.Validate(); !valid.ok()) {
      return valid.WithContext(StrCat("input '", name, "'"));
    }
    const std::vector<DType>& allowed = defs[index].dtypes;
    if (std::ranges::find(allowed, spec.dtype) == allowed.end()) {
      return InvalidArgument("input '", name, "' has dtype ", spec.dtype, "; expected one of ",
                             JoinNames(allowed));
    }
    problem.inputs[index] = spec;
  }
  for (size_t i = 0; i < defs.size(); ++i) {
    if (!defs[i].optional && !problem.inputs[i]) {
      return InvalidArgument("input '", defs[i].name, "' is missing");
    }
  }
  return {};
}

double TotalBytes(const std::vector<std::optional<TensorSpec>>& specs) {
  double total = 0;
  for (const auto& spec : specs) total += spec ? static_cast<double>(spec->bytes()) : 0;
  return total;
}

Status InferOutputs(std::span<const std::string> wanted, Problem& problem) {
  const std::vector<OutputDef>& defs = problem.op->outputs;
  for (const std::string& name : wanted) KS_RETURN_IF_ERROR(Lookup(defs, name, "output").status());
  KS_ASSIGN_OR_RETURN(Inferred inferred, problem.op->infer(problem));
  problem.outputs.resize(defs.size());
  for (size_t i = 0; i < defs.size(); ++i) {
    if (defs[i].on_request && std::ranges::find(wanted, defs[i].name) == wanted.end()) continue;
    if (const Status valid = inferred.outputs.at(i).Validate(); !valid.ok()) {
      return valid.WithContext(StrCat("output '", defs[i].name, "'"));
    }
    problem.outputs[i] = std::move(inferred.outputs[i]);
  }
  problem.cost = {inferred.flops, inferred.bytes.value_or(TotalBytes(problem.inputs) +
                                                          TotalBytes(problem.outputs))};
  return {};
}

}  // namespace

Status BindAttrs(const Attrs& attrs, Problem& problem) {
  const std::vector<AttrDef>& defs = problem.op->attrs;
  for (const auto& [name, value] : attrs) {
    KS_ASSIGN_OR_RETURN(const int index, Lookup(defs, name, "attribute"));
    KS_ASSIGN_OR_RETURN(problem.attrs[name], CoerceAttr(defs[index], value));
  }
  for (const AttrDef& def : defs) {
    if (def.default_value && !problem.has_attr(def.name)) {
      KS_ASSIGN_OR_RETURN(problem.attrs[def.name], CoerceAttr(def, *def.default_value));
    }
  }
  return {};
}

std::vector<DType> FloatDTypes() { return {DType::kF32, DType::kF16, DType::kBF16}; }

std::vector<DType> IndexDTypes() { return {DType::kI32, DType::kI64}; }

std::vector<DType> MaskDTypes() {
  return {DType::kBool, DType::kU8,  DType::kI32, DType::kI64,
          DType::kF32,  DType::kF16, DType::kBF16};
}

std::string_view AttrTypeName(AttrType type) {
  constexpr std::array<std::string_view, 5> kNames = {"bool", "int", "float", "string", "dtype"};
  return kNames.at(static_cast<size_t>(type));
}

const TensorSpec& Problem::input(int index) const { return Present(inputs[index]); }

const TensorSpec& Problem::output(int index) const { return Present(outputs[index]); }

bool Problem::GetBool(std::string_view name) const { return std::get<bool>(Present(attrs, name)); }

int64_t Problem::GetInt(std::string_view name) const {
  return std::get<int64_t>(Present(attrs, name));
}

double Problem::GetFloat(std::string_view name) const {
  return std::get<double>(Present(attrs, name));
}

const std::string& Problem::GetString(std::string_view name) const {
  return std::get<std::string>(Present(attrs, name));
}

DType Problem::GetDType(std::string_view name, DType if_absent) const {
  return has_attr(name) ? *ParseDType(GetString(name)) : if_absent;
}

std::string Problem::ToString() const {
  std::ostringstream out;
  out << op->name << std::setprecision(17);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (has_input(i)) out << ' ' << op->inputs[i].name << '=' << input(i);
  }
  for (const auto& [name, value] : attrs) {
    out << ' ' << name << '=';
    if (const auto* real = std::get_if<double>(&value)) {
      out << *real;
    } else {
      out << AttrToString(value);
    }
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (has_output(i) && op->outputs[i].on_request) out << " +" << op->outputs[i].name;
  }
  return std::move(out).str();
}

int OpDef::InputIndex(std::string_view input) const { return IndexOf(inputs, input); }

int OpDef::OutputIndex(std::string_view output) const { return IndexOf(outputs, output); }

Result<Problem> MakeProblem(const OpDef& op, const NamedSpecs& inputs, const Attrs& attrs,
                            std::span<const std::string> wanted_outputs) {
  Problem problem;
  problem.op = &op;
  KS_RETURN_IF_ERROR(BindInputs(inputs, problem).WithContext(op.name));
  KS_RETURN_IF_ERROR(BindAttrs(attrs, problem).WithContext(op.name));
  KS_RETURN_IF_ERROR(InferOutputs(wanted_outputs, problem).WithContext(op.name));
  return problem;
}

Status ErrorWordStatus(const Problem& problem, const ErrorWord& word) {
  if (word.code == 0) return {};
  const OpDef& op = *problem.op;
  if (!op.describe_error) return Internal(op.name, ": a kernel reported error ", word.code);
  return InvalidArgument(op.name, ": ", op.describe_error(problem, word));
}

}  // namespace kernelserve
