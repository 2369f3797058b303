#include "kernels/harness/host_call.h"

#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/harness/fills.h"

namespace kernelserve {
namespace {

// Not std::hash, so that inputs are the same with every standard library.
uint64_t SeedOf(std::string_view text) {
  uint64_t seed = 0;
  for (const char c : text) seed = MixBits(seed + static_cast<unsigned char>(c));
  return seed;
}

HostTensor Generate(const TensorSpec& spec, const Fill& fill) {
  HostTensor tensor(spec);
  ParallelRanges(spec.elements(), 1 << 15, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) StoreElement(tensor.data(), spec.dtype, i, fill(i));
  });
  return tensor;
}

}  // namespace

HostTensor::HostTensor(TensorSpec spec)
    : spec_(std::move(spec)), data_(new std::byte[spec_.bytes()]) {}

NamedViews ViewsOf(const HostTensors& tensors) {
  NamedViews views;
  for (const auto& [name, tensor] : tensors) views[name] = {tensor.spec(), tensor.data()};
  return views;
}

HostTensors MakeInputs(const Case& test) {
  HostTensors tensors;
  for (const CaseInput& input : test.inputs) {
    const RandomFill draws = {.seed = SeedOf(test.name + "/" + input.name)};
    const Fill normal = test.tier == Tier::kLarge ? Pooled(draws) : Random(draws);
    tensors.insert_or_assign(input.name, Generate(input.spec, input.fill ? input.fill : normal));
  }
  return tensors;
}

Result<Problem> MakeProblem(const OpDef& op, const Case& test) {
  NamedSpecs specs;
  for (const CaseInput& input : test.inputs) specs[input.name] = input.spec;
  return MakeProblem(op, specs, test.attrs, test.outputs);
}

HostCall BindInputs(Problem problem, const NamedViews& inputs) {
  std::vector<const void*> data(problem.inputs.size());
  for (const auto& [name, view] : inputs) data.at(problem.op->InputIndex(name)) = view.data;
  return {std::move(problem), std::move(data)};
}

Result<HostCall> MakeCall(std::string_view op, const NamedViews& inputs, const Attrs& attrs,
                          std::span<const std::string> wanted_outputs) {
  KS_ASSIGN_OR_RETURN(const OpDef* def, Registry::Global().FindOp(op));
  NamedSpecs specs;
  for (const auto& [name, view] : inputs) specs[name] = view.spec;
  KS_ASSIGN_OR_RETURN(Problem problem, MakeProblem(*def, specs, attrs, wanted_outputs));
  return BindInputs(std::move(problem), inputs);
}

std::vector<ResultDef> ResultsOf(const Problem& problem) {
  const OpDef& op = *problem.op;
  std::vector<ResultDef> results;
  for (int i = 0; i < std::ssize(op.outputs); ++i) {
    if (problem.has_output(i)) results.push_back({op.outputs[i].name, problem.output(i), false, i});
  }
  for (int i = 0; i < std::ssize(op.inputs); ++i) {
    if (problem.has_input(i) && op.inputs[i].in_place) {
      results.push_back({op.inputs[i].name, problem.input(i), true, i});
    }
  }
  return results;
}

std::string ElementName(const ResultDef& result, int64_t index) {
  Shape coordinates(result.spec.shape.size());
  for (int axis = result.spec.rank() - 1; axis >= 0; --axis) {
    coordinates[axis] = index % result.spec.dim(axis);
    index /= result.spec.dim(axis);
  }
  return result.name + ShapeToString(coordinates);
}

}  // namespace kernelserve
