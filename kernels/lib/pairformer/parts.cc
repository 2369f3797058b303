#include "kernels/lib/pairformer/parts.h"

#include <string>

#include "kernels/core/registry.h"

namespace kernelserve::pairformer {

Result<Part> Part::Make(const Problem& whole, std::string_view op, std::string_view prefix,
                        const Attrs& attrs, bool masked) {
  KS_ASSIGN_OR_RETURN(const OpDef* def, Registry::Global().FindOp(op));
  Part part;
  NamedSpecs inputs;
  for (const InputDef& input : def->inputs) {
    const bool shared = masked && input.name == "mask";
    int source = whole.op->InputIndex(shared ? input.name : StrCat(prefix, ".", input.name));
    if (part.sources.empty()) source = 0;
    if (source >= 0 && whole.has_input(source)) inputs[input.name] = whole.input(source);
    part.sources.push_back(source);
  }
  Result<Problem> problem = MakeProblem(*def, inputs, attrs);
  if (!problem.ok()) return problem.status().WithContext(StrCat("in its part ", Quote(prefix)));
  part.problem = *std::move(problem);
  return part;
}

LaunchArgs PartArgs::operator()(const LaunchArgs& whole, void* x, void* out) const {
  LaunchArgs args = {.stream = whole.stream,
                     .inputs = {x},
                     .outputs = {out},
                     .workspace = whole.workspace,
                     .packed = static_cast<std::byte*>(whole.packed) + packed_at_,
                     .error = whole.error};
  for (int input = 1; input < std::ssize(sources_); ++input) {
    if (sources_[input] < 0) continue;
    args.inputs[input] = whole.inputs[sources_[input]];
    if (whole.is_constant(sources_[input])) args.constant_inputs |= 1U << input;
  }
  return args;
}

PartArgs JoinedPacking::Add(const Part& part, std::string_view kernel,
                            const std::optional<Packing>& packing) {
  if (!packing) return {part, 0};
  PartArgs args(part, layout_.Add(packing->bytes));
  for (const int input : packing->inputs) {
    if (part.sources[input] >= 0) joined_.inputs.push_back(part.sources[input]);
  }
  joined_.key += StrCat(kernel, ":", packing->key, " ");
  packs_.emplace_back([args, pack = packing->pack](const LaunchArgs& whole) {
    return pack(args(whole, nullptr, nullptr));
  });
  return args;
}

std::optional<Packing> JoinedPacking::Finish() const {
  if (packs_.empty()) return std::nullopt;
  Packing packing = joined_;
  packing.bytes = layout_.bytes();
  packing.pack = [packs = packs_](const LaunchArgs& whole) -> Status {
    for (const LaunchFn& pack : packs) KS_RETURN_IF_ERROR(pack(whole));
    return {};
  };
  return packing;
}

}  // namespace kernelserve::pairformer
