// Programs, and the calls that go through the engine's queue and wait for their results.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "embedded/objects.h"
#include "server/models/stored_model.h"

namespace kernelserve::embedded {
namespace {

using BoundInputs = std::vector<std::pair<std::string, engine::Input>>;

// A Resident, or an array as (dtype, shape, address, whether that is on the device). Python keeps
// the array alive.
engine::Input ToInput(nb::handle value, std::vector<engine::HostBytes>& payloads) {
  if (nb::isinstance<Resident>(value)) {
    return engine::ResidentInput{nb::cast<const Resident&>(value).handle};
  }
  const TensorSpec spec = {static_cast<DType>(nb::cast<int>(value[0])), nb::cast<Shape>(value[1])};
  Require(spec.Validate());
  const auto address = nb::cast<uintptr_t>(value[2]);
  if (nb::cast<bool>(value[3])) {
    return engine::SharedTensor{spec, kDeviceRegion, engine::Region::OffsetOf(address)};
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  payloads.push_back({{engine::BytePiece(reinterpret_cast<std::byte*>(address), spec.bytes())}});
  return engine::InlineInput{spec, static_cast<uint32_t>(payloads.size() - 1)};
}

engine::StepOutputInput ToStepOutput(nb::handle source) {
  return {nb::cast<uint32_t>(source[0]), nb::cast<std::string>(source[1])};
}

// A step's input may also be a program input's name, or an earlier step's (position, output).
engine::Step ToStep(nb::handle given, std::vector<engine::HostBytes>& payloads) {
  engine::Step step = {.op = nb::cast<std::string>(given["op"]),
                       .attrs = nb::cast<Attrs>(given["attrs"]),
                       .kernel = nb::cast<std::string>(given["kernel"]),
                       .tune = Require(engine::ParseSpace(nb::cast<std::string>(given["space"]))),
                       .label = nb::cast<std::string>(given["label"])};
  for (const auto [name, source] : nb::cast<nb::dict>(given["inputs"])) {
    engine::Input& input =
        step.inputs.emplace_back(nb::cast<std::string>(name), engine::Input()).second;
    if (nb::isinstance<nb::str>(source)) {
      input = engine::ProgramInput{nb::cast<std::string>(source)};
    } else if (nb::isinstance<nb::tuple>(source) && nb::len(source) == 2) {
      input = ToStepOutput(source);
    } else {
      input = ToInput(source, payloads);
    }
  }
  return step;
}

void MakeSteps(Steps* self, const std::shared_ptr<Backend>& backend, const nb::list& steps,
               const nb::list& outputs, bool is_stored, std::optional<int64_t> batch_axis,
               std::vector<std::string> unbatched_inputs) {
  engine::ProgramRequest request;
  request.batch_axis = batch_axis;
  request.unbatched_inputs = std::move(unbatched_inputs);
  for (const nb::handle step : steps) request.steps.push_back(ToStep(step, request.payloads));
  for (const nb::handle output : outputs) {
    request.outputs.push_back({nb::cast<std::string>(output[0]), ToStepOutput(output[1])});
  }
  std::string handle;
  std::shared_ptr<const engine::Program> unstored;
  if (is_stored) {
    handle = Require(WithoutGil([&] { return backend->Store(std::move(request)); })).handle;
  } else {
    unstored = Require(BuildProgram(backend->context(), backend->caller(), std::move(request)));
  }
  new (self) Steps(backend, handle, unstored);
}

// Gives each model's Steps by its name, and the warnings about folders that hold none.
nb::tuple LoadModels(const std::shared_ptr<Backend>& backend,
                     const std::vector<std::filesystem::path>& roots) {
  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& text) { warnings.push_back(text); };
  const std::vector<std::string> paths(roots.begin(), roots.end());
  nb::dict loaded;
  for (const models::ModelFolder& model : Require(models::FindModels(paths, warn))) {
    const auto ignore = [](const std::string&) {};  // Only KServe describes a model's outputs.
    Require(WithoutGil([&] { return models::LoadModel(backend->engine(), model, ignore); }));
    loaded[model.name.c_str()] =
        nb::cast(new Steps(backend, model.name, nullptr), nb::rv_policy::take_ownership);
  }
  return nb::make_tuple(loaded, warnings);
}

// Each of `outputs` is a name, with whether to keep it or else (address, whether on the device).
engine::RunRequest ToCall(const Steps& steps, const nb::dict& inputs, const nb::list& outputs) {
  engine::RunRequest request;
  engine::ProgramCall& call = request.call.emplace(steps.handle);
  call.list_steps = true;
  for (const auto [name, value] : inputs) {
    call.inputs.emplace_back(nb::cast<std::string>(name), ToInput(value, request.payloads));
  }
  for (const nb::handle given : outputs) {
    engine::OutputRequest& output = call.outputs.emplace_back(nb::cast<std::string>(given[0]));
    const nb::object target = given[1];
    if (nb::isinstance<nb::tuple>(target)) {
      output.delivery = engine::Delivery::kShared;
      output.range = {nb::cast<bool>(target[1]) ? kDeviceRegion : kHostRegion,
                      engine::Region::OffsetOf(nb::cast<uintptr_t>(target[0]))};
    } else {
      output.delivery = target.is(Py_True) ? engine::Delivery::kResident : engine::Delivery::kAuto;
    }
  }
  return request;
}

// Steps that are not stored run as a plain request, which times each of them.
void WriteOut(const engine::Program& program, const engine::ProgramCall& call,
              std::vector<engine::Step>& steps) {
  const std::map<std::string, engine::Input> bound(call.inputs.begin(), call.inputs.end());
  steps = program.steps;
  for (engine::Step& step : steps) {
    for (auto& [name, input] : step.inputs) {
      if (const auto* open = std::get_if<engine::ProgramInput>(&input))
        input = bound.at(open->name);
    }
  }
  for (engine::OutputRequest output : call.outputs) {
    const engine::Program::Output& source = program.outputs[program.output_indices.at(output.name)];
    output.name = source.name;
    steps[source.step].outputs.push_back(std::move(output));
  }
}

// A Resident, (dtype, shape, bytes), or None for one that is in its target.
nb::object ToPython(const std::shared_ptr<Backend>& backend, const engine::Output& output) {
  if (const auto* info = std::get_if<engine::TensorInfo>(&output.value)) {
    return nb::cast(new Resident(backend, *info), nb::rv_policy::take_ownership);
  }
  const auto* given = std::get_if<engine::InlineOutput>(&output.value);
  if (given == nullptr) return nb::none();
  return nb::make_tuple(static_cast<int>(given->spec.dtype), ToTuple(given->spec.shape),
                        nb::bytearray(given->data.bytes.data(), given->data.bytes.size()));
}

// The outputs by name, the listing, the fields of a Timing, and whether a graph ran.
nb::object ToPython(const Steps& steps, engine::RunResult result) {
  nb::dict outputs;
  for (const engine::Output& output : result.outputs) {
    outputs[nb::cast(output.name)] = ToPython(steps.backend, output);
  }
  for (size_t i = 0; steps.unstored && i < steps.unstored->outputs.size(); ++i) {
    const engine::Program::Output& source = steps.unstored->outputs[i];
    for (const engine::Output& output : result.steps[source.step].outputs) {
      if (output.name != source.name) continue;
      outputs[nb::cast(steps.unstored->info.outputs[i])] = ToPython(steps.backend, output);
    }
  }
  for (engine::StepResult& step : result.steps) step.outputs.clear();
  const engine::Timing& t = result.timing;
  return nb::make_tuple(outputs, Listing{std::move(result.steps)},
                        nb::make_tuple(t.queue_us, t.upload_us, t.kernel_us, t.download_us,
                                       t.total_us, t.overlapped, t.batch_calls, t.batch_rows),
                        result.replayed);
}

nb::object Run(const Steps& steps, const nb::dict& inputs, const nb::list& outputs, bool profile) {
  engine::RunRequest request = ToCall(steps, inputs, outputs);
  request.profile = profile;
  if (steps.unstored) WriteOut(*steps.unstored, *std::exchange(request.call, {}), request.steps);
  return ToPython(steps,
                  Require(WithoutGil([&] { return steps.backend->Run(std::move(request)); })));
}

class PythonLoop {
 public:
  PythonLoop(const Steps& steps, const nb::dict& inputs, const nb::list& outputs, uint64_t rounds,
             std::map<std::string, std::string> carry, std::string stop)
      : steps_(steps),
        rounds_(steps.backend->engine(),
                Require(steps.backend->PlanLoop(ToCall(steps, inputs, outputs),
                                                {rounds, std::move(carry), std::move(stop)}))) {}
  PythonLoop(const PythonLoop&) = delete;
  PythonLoop& operator=(const PythonLoop&) = delete;
  ~PythonLoop() {
    if (!steps_.backend->is_inherited()) rounds_.Stop();
  }

  nb::object Next() {
    auto result = Require(WithoutGil([&] { return rounds_.Next(); }));
    return result ? ToPython(steps_, *std::move(result)) : nb::none();
  }

  void Stop() {
    if (!steps_.backend->is_inherited()) WithoutGil([&] { rounds_.Stop(); });
  }

 private:
  const Steps& steps_;
  Rounds rounds_;
};

nb::list OutputsOf(const Steps& steps) {
  const std::shared_ptr<const engine::Program> program = steps.program();
  nb::list outputs;
  for (size_t i = 0; i < program->outputs.size(); ++i) {
    const engine::Program::Output& source = program->outputs[i];
    outputs.append(nb::make_tuple(program->info.outputs[i], source.step, source.name));
  }
  return outputs;
}

nb::dict DeclaredDTypes(const Steps& steps) {
  const std::shared_ptr<const engine::Program> program = steps.program();
  nb::dict dtypes;
  for (const engine::ProgramInfo::Input& input : program->info.inputs) {
    if (input.declared) dtypes[nb::cast(input.name)] = static_cast<int>(input.declared->dtype);
  }
  return dtypes;
}

}  // namespace

void BindRequests(nb::module_& module) {
  nb::class_<Steps>(module, "Steps")
      .def("__init__", &MakeSteps, nb::arg("backend"), nb::arg("steps"), nb::arg("outputs"),
           nb::arg("is_stored"), nb::arg("batch_axis") = nb::none(),
           nb::arg("unbatched_inputs") = std::vector<std::string>())
      .def_ro("inputs", &Steps::input_names)
      .def_prop_ro("outputs", &OutputsOf)
      .def_prop_ro("dtypes", &DeclaredDTypes)
      .def_prop_ro("batch_axis",
                   [](const Steps& steps) { return steps.program()->info.batch_axis; })
      .def("run", &Run);
  module.def("load_models", &LoadModels);
  nb::class_<PythonLoop>(module, "Loop")
      .def(nb::init<const Steps&, const nb::dict&, const nb::list&, uint64_t,
                    std::map<std::string, std::string>, std::string>(),
           nb::keep_alive<1, 2>())
      .def("next", &PythonLoop::Next)
      .def("stop", &PythonLoop::Stop);
}

}  // namespace kernelserve::embedded
