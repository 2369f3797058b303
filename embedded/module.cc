// The extension module `_kernelserve`. Only kernelserve.local uses it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "embedded/objects.h"

namespace kernelserve::embedded {
namespace {

void RaiseInPython(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const StatusError& failure) {
    const Status& status = failure.status;
    const std::string_view reason = ErrorReasonName(status.reason());
    const nb::object error =
        nb::module_::import_("kernelserve._errors")
            .attr("from_status")(StatusCodeName(status.code()), status.message(),
                                 reason.empty() ? nb::none() : nb::cast(reason));
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
}

// Each definition as a dictionary, to which `describe` adds all but the name and the doc.
template <typename Defs, typename Describe>
nb::list Schemas(const Defs& defs, const Describe& describe) {
  nb::list schemas;
  for (const auto& entry : defs) {
    nb::dict schema;
    const auto& def = [&]() -> const auto& {
      if constexpr (std::is_pointer_v<std::remove_cvref_t<decltype(entry)>>)
        return *entry;
      else
        return entry;
    }();
    schema["name"] = def.name;
    schema["doc"] = def.doc;
    describe(def, schema);
    schemas.append(schema);
  }
  return schemas;
}

// With the fields of the protocol's OpSchema.
nb::list DescribeOps(const Backend& backend) {
  const Registry& registry = backend.context().registry;
  return Schemas(registry.Ops(), [&](const OpDef& op, nb::dict& schema) {
    schema["inputs"] = Schemas(op.inputs, [](const InputDef& def, nb::dict& input) {
      nb::list dtypes;
      for (const DType dtype : def.dtypes) dtypes.append(DTypeName(dtype));
      input["dtypes"] = dtypes;
      input["is_optional"] = def.optional;
      input["in_place"] = def.in_place;
    });
    schema["outputs"] = Schemas(op.outputs, [](const OutputDef& def, nb::dict& output) {
      output["on_request"] = def.on_request;
    });
    schema["attrs"] = Schemas(op.attrs, [](const AttrDef& def, nb::dict& attr) {
      attr["type"] = AttrTypeName(def.type);
      attr["default_value"] = def.default_value;
      attr["choices"] = def.choices;
    });
    schema["kernels"] =
        Schemas(registry.Kernels(op.name, backend.device()),
                [](const Kernel& def, nb::dict& kernel) { kernel["configs"] = def.configs; });
  });
}

nb::dict DescribeDevice(const Backend& backend) {
  const DeviceInfo& info = backend.device();
  nb::dict device;
  device["id"] = info.id;
  device["name"] = info.name;
  device["arch"] = info.arch;
  device["processors"] = info.processors;
  device["memory_bytes"] = info.memory_bytes;
  device["uuid"] = info.uuid;
  return device;
}

nb::dict DescribeUsage(Backend& backend) {
  const engine::MemoryUsage memory = backend.engine().usage().memory;
  nb::dict usage;
  usage["device_bytes"] = memory.device_bytes;
  usage["resident_bytes"] = memory.resident_bytes;
  usage["graph_bytes"] = memory.graphs.bytes;
  usage["packings_made"] = backend.launcher().packings_made();
  return usage;
}

// With the fields of the protocol's StepResult, but for the rates, and with the cost.
nb::dict DescribeStep(const Listing& listing, size_t index) {
  const engine::StepResult& step = listing.steps.at(index);
  nb::list launches;
  for (const auto& [name, micros] : step.launches) launches.append(nb::make_tuple(name, micros));
  nb::dict sections;
  for (const auto& [name, ticks] : step.sections) sections[name.c_str()] = ticks;
  nb::dict fields;
  fields["op"] = step.kernel->op;
  fields["label"] = step.label;
  fields["kernel"] = step.kernel->name;
  fields["config"] = step.config;
  fields["kernel_us"] = step.kernel_us;
  fields["launches"] = launches;
  fields["sections"] = sections;
  fields["candidates_timed"] = step.candidates_timed;
  fields["flops"] = step.cost.flops;
  fields["bytes"] = step.cost.bytes;
  return fields;
}

void BindBackend(nb::module_& module) {
  nb::class_<Backend>(module, "Backend")
      .def_prop_ro("device", &DescribeDevice)
      .def_prop_ro("left_out", &Backend::left_out)
      .def("ops", &DescribeOps)
      .def("usage", &DescribeUsage)
      .def("drop_packings", [](Backend& backend) { backend.launcher().DropPackings(); })
      .def("zeros", [](const std::shared_ptr<Backend>& backend, int dtype, Shape shape) {
        const TensorSpec spec = {static_cast<DType>(dtype), std::move(shape)};
        return new Resident(backend, Require(WithoutGil([&] { return backend->Zeros(spec); })));
      });
  module.def("open", [](std::string device, std::vector<std::string> plugins, bool keeps_untried) {
    return Require(Backend::Open({std::move(device), std::move(plugins), keeps_untried}));
  });
}

const engine::Tensor& TensorOf(const Resident& resident) {
  if (!resident.tensor) Require(NotFound("tensor ", Quote(resident.handle), " was released"));
  return *resident.tensor;
}

void BindValues(nb::module_& module) {
  nb::class_<Resident>(module, "Resident")
      .def_ro("handle", &Resident::handle)
      .def_prop_ro("dtype",
                   [](const Resident& r) { return static_cast<int>(TensorOf(r).spec().dtype); })
      .def_prop_ro("shape", [](const Resident& r) { return ToTuple(TensorOf(r).spec().shape); })
      .def_prop_ro("version", [](const Resident& r) { return TensorOf(r).version(); })
      .def("release", &Resident::Release);
  nb::class_<Listing>(module, "Listing")
      .def_ro("scratch_bytes", &Listing::scratch_bytes)
      .def_ro("batch_rows", &Listing::batch_rows)
      .def("__len__", [](const Listing& listing) { return listing.steps.size(); })
      .def("__getitem__", &DescribeStep);
}

}  // namespace
}  // namespace kernelserve::embedded

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_kernelserve, module) {
  using namespace kernelserve::embedded;  // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);           // The default client lives until the process ends.
  nb::register_exception_translator(RaiseInPython);
  module.attr("version") = KERNELSERVE_VERSION;
  BindBackend(module);
  BindValues(module);
  BindLaunches(module);
  BindRequests(module);
}
