#include "server/models/stored_model.h"

#include <algorithm>
#include <utility>

#include "kernels/core/attr_coercion.h"
#include "server/engine/preload.h"

namespace kernelserve::models {
namespace {

constexpr int64_t kAnySize = -1;

// A program's attributes are otherwise checked only by its first call, long after the start.
Status CheckAttributes(const OpDef& op, const Attrs& attrs) {
  for (const auto& [name, value] : attrs) {
    const auto def = std::ranges::find(op.attrs, name, &AttrDef::name);
    if (def == op.attrs.end()) return InvalidArgument(op.name, " has no attribute ", Quote(name));
    KS_RETURN_IF_ERROR(CoerceAttr(*def, value).status().WithContext(op.name));
  }
  return {};
}

// That of the largest floating weight.
DType MainDType(const engine::ProgramRequest& program) {
  TensorSpec largest = {DType::kF32, {0}};
  for (const engine::Step& step : program.steps) {
    for (const auto& [name, input] : step.inputs) {
      const auto* weight = std::get_if<engine::InlineInput>(&input);
      if (weight == nullptr || !IsFloat(weight->spec.dtype)) continue;
      if (weight->spec.elements() > largest.elements()) largest = weight->spec;
    }
  }
  return largest.dtype;
}

// An input that the folder does not declare gets the main dtype, if its steps take that.
void GuessInputs(const OpDef& op, const engine::Step& step, DType main, NamedSpecs& guesses) {
  for (const auto& [name, input] : step.inputs) {
    const auto* bound = std::get_if<engine::ProgramInput>(&input);
    const int index = op.InputIndex(name);
    if (bound == nullptr || index < 0) continue;
    DType& dtype = guesses.emplace(bound->name, TensorSpec{main, {kAnySize}}).first->second.dtype;
    const std::vector<DType>& taken = op.inputs[index].dtypes;
    if (std::ranges::count(taken, dtype) == 0) dtype = taken.at(0);
  }
}

// The steps are tried at two sizes of the inputs' free axes. An output's axis is free if it
// differs.
Result<std::vector<TensorSpec>> TryOutputs(engine::Engine& engine, const std::string& model,
                                           const NamedSpecs& declared) {
  const std::shared_ptr<engine::Session> session = engine.store().NewStagingSession();
  const auto infer = [&](int64_t size) {
    NamedSpecs inputs = declared;
    for (auto& [name, spec] : inputs) std::ranges::replace(spec.shape, kAnySize, size);
    return engine.InferOutputs(*session, model, inputs);
  };
  KS_ASSIGN_OR_RETURN(std::vector<TensorSpec> outputs, infer(128));
  KS_ASSIGN_OR_RETURN(const std::vector<TensorSpec> larger, infer(256));
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (int axis = 0; axis < std::min(outputs[i].rank(), larger[i].rank()); ++axis) {
      if (outputs[i].dim(axis) != larger[i].dim(axis)) outputs[i].shape[axis] = kAnySize;
    }
  }
  return outputs;
}

Result<ModelSignature> LoadProgram(engine::Engine& engine, const std::string& name,
                                   engine::ProgramRequest program, Remark note) {
  const DType main = MainDType(program);
  const NamedSpecs declared = program.declared;
  NamedSpecs guesses;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const engine::Step& step = program.steps[i];
    const Result<const OpDef*> op = engine.registry().FindOp(step.op);
    const Status status = op.ok() ? CheckAttributes(**op, step.attrs) : op.status();
    if (!status.ok()) return status.WithContext(StrCat("step ", i));
    GuessInputs(**op, step, main, guesses);
  }
  KS_ASSIGN_OR_RETURN(const engine::ProgramInfo info,
                      engine::PreloadModel(engine, name, std::move(program)));

  ModelSignature signature = {{.name = name}};
  for (const engine::ProgramInfo::Input& input : info.inputs) {
    signature.schema.inputs.push_back({.name = input.name, .in_place = input.in_place});
    signature.inputs.push_back(input.declared.value_or(guesses.at(input.name)));
  }
  for (const std::string& output : info.outputs) {
    signature.schema.outputs.push_back({.name = output});
    signature.outputs.push_back({main, {kAnySize}});
  }
  if (declared.size() < info.inputs.size()) return signature;

  Result<std::vector<TensorSpec>> outputs = TryOutputs(engine, name, declared);
  const auto is_fixed = [](const TensorSpec& spec) { return spec.Validate().ok(); };
  if (outputs.ok()) {
    signature.outputs = *std::move(outputs);
  } else if (std::ranges::all_of(signature.inputs, is_fixed)) {
    return outputs.status().WithContext("its steps do not take the inputs that it declares");
  } else {
    // The free axes may have to differ, so the model may well be sound.
    note(StrCat("the outputs of the model ", Quote(name), " are not described, since it fails ",
                "when all free axes of its inputs have one size: ", outputs.status().message()));
  }
  return signature;
}

}  // namespace

Result<ModelSignature> LoadModel(engine::Engine& engine, const ModelFolder& model, Remark note) {
  const std::string failure = "cannot load the model " + Quote(model.name);
  Result<engine::ProgramRequest> program = ReadModel(model);
  if (!program.ok()) return program.status().WithContext(failure);
  Result<ModelSignature> signature = LoadProgram(engine, model.name, *std::move(program), note);
  if (signature.ok()) return signature;
  return signature.status().WithContext(Quote(model.program_file())).WithContext(failure);
}

}  // namespace kernelserve::models
