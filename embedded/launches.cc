// The short path: reads the caller's arrays, finds their plan, and launches it where they lie.
//
// Arrays are read through their Python attributes. That needs no link to PyTorch, and is several
// times as fast as its __dlpack__.
#include <nanobind/stl/shared_ptr.h>

#include <algorithm>

#include "embedded/objects.h"
#include "kernels/core/host_memory.h"
#include "server/engine/plan/cache_key.h"
#include "server/engine/plan/call.h"
#include "server/engine/strides.h"

namespace kernelserve::embedded {
namespace {

constexpr size_t kMostPlans = 256;  // Of one program.

// Never freed, since the interpreter may be gone by then.
nb::handle Name(const char* text) { return PyUnicode_InternFromString(text); }

// What the caller's library does for a call on one device. local/places.py describes each member.
struct Place {
  explicit Place(nb::handle source)
      : types(source.attr("types")),
        device(source.attr("device")),
        dtypes(source.attr("dtypes")),
        makers(source.attr("makers")),
        dense(source.attr("dense")),
        is_ordinary(source.attr("is_ordinary")),
        stream(source.attr("stream")),
        is_capturing(source.attr("is_capturing")),
        synchronize(source.attr("synchronize")),
        contents_of(source.attr("contents_of")),
        name_call(source.attr("name_call")),
        numpy_type(source.attr("numpy_type")),
        numpy_dtypes(source.attr("numpy_dtypes")) {}

  bool is_torch() const { return !device.is_none(); }
  nb::object Make(DType dtype, nb::handle shape) const {
    return makers[static_cast<int>(dtype)](shape);
  }

  nb::tuple types;
  nb::object device;
  nb::dict dtypes;
  nb::tuple makers;
  nb::object dense, is_ordinary, stream, is_capturing, synchronize, contents_of, name_call,
      numpy_type;
  nb::dict numpy_dtypes;
};

// Stands for a tensor's contents for as long as Python keeps it, and so do its packed forms.
class Identity {
 public:
  explicit Identity(std::shared_ptr<Backend> backend)
      : backend_(std::move(backend)),
        id_(std::make_shared<const uint64_t>(backend_->context().store.NewId())) {}
  Identity(const Identity&) = delete;
  Identity& operator=(const Identity&) = delete;
  ~Identity() {
    id_.reset();
    backend_->launcher().DropDeadPackings();
  }

  engine::Contents At(uint64_t version) const { return {*id_, version, id_}; }

  // For a dense tensor on the host. Comparing its bytes takes a fraction of the time of packing.
  engine::Contents Compare(const engine::Binding& now) {
    const std::string_view bytes(reinterpret_cast<const char*>(now.address), now.spec.bytes());
    if (bytes != last_bytes_) {
      last_bytes_ = bytes;
      ++changes_;
    }
    return At(changes_);
  }

 private:
  const std::shared_ptr<Backend> backend_;
  std::shared_ptr<const uint64_t> id_;
  std::string last_bytes_;
  uint64_t changes_ = 0;
};

Shape ToShape(nb::handle sizes) {
  const auto tuple = nb::borrow<nb::tuple>(sizes);
  Shape shape;
  shape.reserve(tuple.size());
  for (const nb::handle size : tuple) shape.push_back(nb::cast<int64_t>(size));
  return shape;
}

std::byte* AddressOfTensor(nb::handle tensor) {
  static const nb::handle kDataPtr = Name("data_ptr");
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(tensor.attr(kDataPtr)()));
}

// Reads the arrays of one call. Each function is false for one that kernels cannot address.
class Reader {
 public:
  Reader(const Backend& backend, const Place& place) : backend_(backend), place_(place) {}

  bool ReadInput(nb::handle value, engine::Binding& binding) {
    static const nb::handle kNative = Name("_native");
    if (IsArray(value)) return ReadArray(value, binding, false);
    strides.clear();
    Resident* resident = nullptr;
    if (!nb::try_cast(nb::getattr(value, kNative, nb::none()), resident) || resident == nullptr ||
        resident->backend.get() != &backend_ || !resident->tensor) {
      return false;
    }
    binding.spec = resident->tensor->spec();
    binding.tensor = resident->tensor;
    return true;
  }

  bool IsArray(nb::handle value) const {
    return value.type().is(place_.numpy_type) || IsTensor(value);
  }

  bool ReadArray(nb::handle value, engine::Binding& binding, bool writes) {
    binding = {};
    strides.clear();
    try {
      if (!(IsTensor(value) ? ReadTensor(value, binding) : ReadNumpy(value, binding, writes))) {
        return false;
      }
    } catch (const nb::python_error& error) {
      // Sparse, nested and wrapped tensors have no such attributes. The long path says so.
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    }
    if (!binding.spec.Validate().ok()) return false;
    if (binding.spec.elements() == 0) binding.address = Nowhere();
    // Only a GPU's kernels rely on more than their elements' alignment.
    const int64_t alignment = backend_.is_cpu() ? SizeOf(binding.spec.dtype) : kAlignment;
    return binding.address != nullptr &&
           reinterpret_cast<uintptr_t>(binding.address) % alignment == 0;
  }

  // A kernel takes null for an absent tensor, so an empty one needs some other address.
  static std::byte* Nowhere() {
    alignas(kAlignment) static std::byte nowhere;
    return &nowhere;
  }

  Shape strides;  // Of the last value, unless that is dense.
  bool saw_tensor = false;
  bool saw_requires_grad = false;

 private:
  bool IsTensor(nb::handle value) const {
    return std::any_of(place_.types.begin(), place_.types.end(),
                       [&](nb::handle type) { return value.type().is(type); });
  }

  static bool ReadDType(nb::handle value, const nb::dict& numbers, TensorSpec& spec) {
    static const nb::handle kDType = Name("dtype");
    PyObject* const number = PyDict_GetItem(numbers.ptr(), nb::getattr(value, kDType).ptr());
    if (number != nullptr) spec.dtype = static_cast<DType>(PyLong_AsLong(number));
    return number != nullptr;
  }

  bool ReadTensor(nb::handle tensor, engine::Binding& binding) {
    static const nb::handle kDevice = Name("device");
    static const nb::handle kIsContiguous = Name("is_contiguous");
    static const nb::handle kIsNeg = Name("is_neg");
    static const nb::handle kRequiresGrad = Name("requires_grad");
    static const nb::handle kShape = Name("shape");
    static const nb::handle kStride = Name("stride");
    if (!ReadDType(tensor, place_.dtypes, binding.spec) ||
        !nb::getattr(tensor, kDevice).equal(place_.device) || tensor.attr(kIsNeg)().is(Py_True)) {
      return false;
    }
    binding.spec.shape = ToShape(nb::getattr(tensor, kShape));
    if (!tensor.attr(kIsContiguous)().is(Py_True)) strides = ToShape(tensor.attr(kStride)());
    binding.address = AddressOfTensor(tensor);
    saw_tensor = true;
    saw_requires_grad |= nb::getattr(tensor, kRequiresGrad).is(Py_True);
    return true;
  }

  // NumPy cannot describe bf16 in a buffer's format, so this asks for none.
  bool ReadNumpy(nb::handle array, engine::Binding& binding, bool writes) {
    if (!backend_.is_cpu() || !ReadDType(array, place_.numpy_dtypes, binding.spec)) return false;
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES | (writes ? PyBUF_WRITABLE : 0))) {
      throw nb::python_error();
    }
    binding.spec.shape.assign(view.shape, view.shape + view.ndim);
    binding.address = static_cast<std::byte*>(view.buf);
    bool is_aligned = true;
    const bool is_dense = PyBuffer_IsContiguous(&view, 'C') != 0;
    for (int axis = 0; !is_dense && axis < view.ndim; ++axis) {
      strides.push_back(view.strides[axis] / view.itemsize);
      is_aligned &= view.shape[axis] == 1 || view.strides[axis] % view.itemsize == 0;
    }
    PyBuffer_Release(&view);
    return is_aligned;
  }

  const Backend& backend_;
  const Place& place_;
};

class PythonFramework final : public engine::Framework {
 public:
  PythonFramework(Backend& backend, const Place& place, std::span<const nb::object> inputs = {},
                  std::span<const engine::Binding> bindings = {})
      : backend_(backend), place_(place), inputs_(inputs), bindings_(bindings) {}

  Stream& stream() override {
    if (stream_ == nullptr) {
      const uintptr_t native = backend_.is_cpu() ? 0 : nb::cast<uintptr_t>(place_.stream());
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      stream_ = &backend_.StreamFor(reinterpret_cast<void*>(native));
      // This makes the GPU's context current. Autograd's threads start without one, and the driver
      // needs it to encode a tensor map, which comes before a kernel's launch.
      stream_->native();
    }
    return *stream_;
  }

  Memory Allocate(int64_t bytes) override {
    if (backend_.is_cpu()) {
      Memory memory = AllocateHostMemory(bytes);
      if (!memory) Require(ResourceExhausted("cannot allocate ", bytes, " bytes on the host"));
      return memory;
    }
    const nb::handle tensor =
        place_.Make(DType::kU8, ToTuple({std::max<int64_t>(bytes, 1)})).release();
    return {AddressOfTensor(tensor), [tensor](void*) {
              if (!nb::is_alive()) return;
              const nb::gil_scoped_acquire held;
              tensor.dec_ref();
            }};
  }

  bool IsCapturing() override {
    if (!is_capturing_) is_capturing_ = !backend_.is_cpu() && place_.is_capturing().is(Py_True);
    return *is_capturing_;
  }

  void Synchronize() override { place_.synchronize(); }

  std::optional<engine::Contents> ContentsOf(int input) override {
    const nb::object known = place_.contents_of(inputs_[input]);
    if (known.is_none()) return std::nullopt;
    auto& identity = nb::cast<Identity&>(known[0]);
    if (known[1].is_none()) return identity.Compare(bindings_[input]);
    return identity.At(nb::cast<uint64_t>(known[1]));
  }

  std::string NameCall() override { return nb::str(place_.name_call()).c_str(); }

  Status Unlocked(absl::FunctionRef<Status()> work) override { return WithoutGil(work); }

 private:
  Backend& backend_;
  const Place& place_;
  const std::span<const nb::object> inputs_;
  const std::span<const engine::Binding> bindings_;
  Stream* stream_ = nullptr;
  std::optional<bool> is_capturing_;
};

std::shared_ptr<const CachedPlan> FindPlan(Steps& steps, const engine::Program& program,
                                           const engine::Bindings& bindings,
                                           const engine::InputStrides& views,
                                           const nb::tuple& wanted) {
  engine::CacheKey key;
  for (const engine::Binding& input : bindings.inputs) key.Add(input.spec);
  key.Add(views.size());
  for (const auto& [input, strides] : views) {
    key.Add(input);
    for (const int64_t stride : strides) key.Add(stride);
  }
  for (const nb::handle index : wanted) key.Add(nb::cast<int>(index));
  if (const auto known = steps.plans.find(key.bytes); known != steps.plans.end()) {
    return known->second;
  }
  std::vector<int> outputs;
  for (const nb::handle index : wanted) outputs.push_back(nb::cast<int>(index));
  const auto plan = std::make_shared<engine::ProgramPlan>(
      Require(PlanInPlace(steps.backend->context(), program, bindings.inputs, outputs)));
  CachedPlan made = {plan, RunsWithoutHost(*plan)};
  made.copied_inputs = FollowStrides(steps.backend->device(), views, *plan);
  for (const engine::PlanOutput& output : plan->outputs) {
    made.output_shapes.push_back(ToTuple(plan->spec(output).shape));
  }
  Listing listing = {.scratch_bytes = plan->scratch_bytes};
  if (program.info.batch_axis) listing.batch_rows = plan->batch_rows;
  for (const engine::StepPlan& step : plan->steps) {
    listing.steps.push_back({.kernel = step.planned->kernel,
                             .config = step.planned->plan.config,
                             .cost = step.is_view ? Cost() : step.problem->cost,
                             .label = step.label});
  }
  made.listing = nb::cast(std::move(listing));
  const auto cached = std::make_shared<const CachedPlan>(std::move(made));
  if (plan->autotunes) return cached;  // The next plan will know the winners.
  if (steps.plans.size() >= kMostPlans) steps.plans.clear();
  steps.plans[std::move(key.bytes)] = cached;
  return cached;
}

// `binding` is dense. A view among the others counts from its first element to its last.
bool Overlaps(const engine::Binding& binding, std::span<const engine::Binding> others,
              const engine::InputStrides& views) {
  for (int index = 0; index < std::ssize(others); ++index) {
    const engine::Binding& other = others[index];
    int64_t elements = other.spec.elements();
    if (const auto view = views.find(index); view != views.end()) {
      elements = 1;
      for (int axis = 0; axis < other.spec.rank(); ++axis) {
        elements += (other.spec.dim(axis) - 1) * view->second[axis];
      }
    }
    if (other.address != nullptr && other.address < binding.address + binding.spec.bytes() &&
        binding.address < other.address + elements * SizeOf(other.spec.dtype)) {
      return true;
    }
  }
  return false;
}

// Fills a target where it lies if it can, and otherwise makes a new array.
nb::list BindOutputs(const CachedPlan& cached, const Backend& backend, const Place& place,
                     const nb::tuple& targets, const engine::InputStrides& views,
                     engine::Bindings& bindings) {
  nb::list outputs;
  bindings.outputs.reserve(cached.output_shapes.size());
  for (size_t i = 0; i < cached.output_shapes.size(); ++i) {
    const TensorSpec& spec = cached.plan->spec(cached.plan->outputs[i]);
    nb::object output = i < targets.size() ? nb::borrow(targets[i]) : nb::none();
    engine::Binding binding;
    Reader reader(backend, place);
    if (!reader.IsArray(output) || !reader.ReadArray(output, binding, true) ||
        !reader.strides.empty() || reader.saw_requires_grad || binding.spec != spec ||
        Overlaps(binding, bindings.inputs, views) || Overlaps(binding, bindings.outputs, {})) {
      output = place.Make(spec.dtype, cached.output_shapes[i]);
      binding = {};
      if (!place.is_torch()) {
        reader.ReadArray(output, binding, true);
      } else {
        binding.address = spec.elements() == 0 ? Reader::Nowhere() : AddressOfTensor(output);
      }
      if (binding.address == nullptr) Require(Internal("a new array has no memory"));
    }
    bindings.outputs.push_back(std::move(binding));
    outputs.append(output);
  }
  return outputs;
}

// Gives the outputs, the listing and the steps' times; or None, having done nothing, for a call
// that needs more than that. With `is_vetted`, Python has seen to autograd and the current device.
nb::object Launch(Steps& steps, const Place& place, const nb::dict& inputs, const nb::tuple& wanted,
                  const nb::tuple& targets, bool is_vetted) {
  Backend& backend = *steps.backend;
  if (inputs.size() != steps.input_names.size()) return nb::none();
  Reader reader(backend, place);
  engine::Bindings bindings = {std::vector<engine::Binding>(inputs.size())};
  std::vector<nb::object> values;  // Another thread may change the dictionary.
  values.reserve(inputs.size());
  engine::InputStrides views;
  for (const nb::object& name : steps.input_names) {
    PyObject* const value = PyDict_GetItem(inputs.ptr(), name.ptr());
    if (value == nullptr) return nb::none();
    const auto index = static_cast<int>(values.size());
    values.push_back(nb::borrow(value));
    if (!reader.ReadInput(value, bindings.inputs[index])) return nb::none();
    if (!reader.strides.empty()) views[index] = reader.strides;
  }
  if (!is_vetted && place.is_torch() &&
      !(reader.saw_tensor && place.is_ordinary(reader.saw_requires_grad).is(Py_True))) {
    return nb::none();
  }
  const std::shared_ptr<const engine::Program> program = steps.program();
  const std::shared_ptr<const CachedPlan> cached =
      FindPlan(steps, *program, bindings, views, wanted);
  if (!cached->runs_without_host) return nb::none();
  if (!cached->plan->changes.empty()) Require(CheckChanges(*program, bindings.inputs));
  for (const int index : cached->copied_inputs) {
    values[index] = place.dense(values[index]);
    views.erase(index);
    if (!reader.ReadInput(values[index], bindings.inputs[index])) return nb::none();
  }
  const nb::list outputs = BindOutputs(*cached, backend, place, targets, views, bindings);

  PythonFramework framework(backend, place, values, bindings.inputs);
  std::vector<double> micros;
  Require(backend.launcher().Launch(cached->plan, bindings, framework, micros));
  nb::list times;
  for (const double time : micros) times.append(time);
  return nb::make_tuple(outputs, cached->listing, times);
}

}  // namespace

void BindLaunches(nb::module_& module) {
  nb::class_<Place>(module, "Place").def(nb::init<nb::handle>());
  nb::class_<Identity>(module, "Identity").def(nb::init<std::shared_ptr<Backend>>());
  module.def("launch", &Launch);
  module.def("check", [](Backend& backend, const Place& place) {
    PythonFramework framework(backend, place);
    backend.launcher().DropDeadPackings();
    Require(backend.launcher().Check(framework));
  });
}

}  // namespace kernelserve::embedded
