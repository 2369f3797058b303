#include "kernels/plugin/adapters.h"

#include <cctype>
#include <iterator>

namespace kernelserve::plugin {
namespace {

static_assert(KS_MAX_RANK == kMaxRank && KS_F32 == static_cast<int>(DType::kF32) &&
              KS_BOOL == static_cast<int>(DType::kBool));

// These lie far above any real plug-in's, and catch a field that was left uninitialised.
constexpr size_t kMostStructs = 100'000;
constexpr size_t kLargestStruct = 4096;
constexpr size_t kLongestName = 64;

KsTensor ToC(const std::string& name, const std::optional<TensorSpec>& spec) {
  KsTensor tensor = {.struct_size = sizeof(KsTensor), .name = name.c_str()};
  if (!spec) return tensor;
  tensor.dtype = static_cast<int32_t>(spec->dtype);
  tensor.rank = spec->rank();
  std::ranges::copy(spec->shape, std::begin(tensor.shape));
  tensor.elements = spec->elements();
  return tensor;
}

KsAttr ToC(const AttrDef& def, const Problem& problem) {
  KsAttr attr = {.struct_size = sizeof(KsAttr), .name = def.name.c_str(), .text = ""};
  if (!problem.has_attr(def.name)) return attr;
  switch (def.type) {
    case AttrType::kBool:
      attr.int_value = problem.GetBool(def.name) ? 1 : 0;
      break;
    case AttrType::kInt:
      attr.int_value = problem.GetInt(def.name);
      break;
    case AttrType::kFloat:
      attr.float_value = problem.GetFloat(def.name);
      break;
    case AttrType::kDType:
      attr.int_value = static_cast<int64_t>(problem.GetDType(def.name, DType::kF32));
      [[fallthrough]];
    case AttrType::kString:
      attr.text = problem.GetString(def.name).c_str();
  }
  return attr;
}

}  // namespace

std::vector<std::string> Words(const char* text) {
  std::istringstream in(Text(text));
  return {std::istream_iterator<std::string>(in), {}};
}

Result<std::string> Name(std::string_view kind, const char* name, std::string_view extra) {
  std::string text = Text(name);
  const auto is_plain = [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' ||
           extra.find(c) != std::string_view::npos;
  };
  if (!text.empty() && text.size() <= kLongestName && std::ranges::all_of(text, is_plain)) {
    return text;
  }
  return InvalidArgument(kind, " is named ", Quote(text), "; expected 1 to ", kLongestName,
                         " letters, digits and '_", extra, "'");
}

Result<size_t> CheckStructs(std::string_view type, const void* first, size_t count,
                            size_t our_size) {
  if (count == 0) return our_size;
  if (first == nullptr || count > kMostStructs) {
    return InvalidArgument("a list of ", type, " is ", first == nullptr ? "null" : "too long",
                           ", with a count of ", count);
  }
  const size_t size = *static_cast<const size_t*>(first);
  for (size_t i = 0; i < count; ++i) {
    const char* item = static_cast<const char*>(first) + i * size;
    const size_t own_size = *reinterpret_cast<const size_t*>(item);
    if (own_size != size || size <= sizeof(size_t) || size > kLargestStruct ||
        size % alignof(size_t) != 0) {
      return InvalidArgument(type, " number ", i, " has a struct_size of ", own_size,
                             "; set it to sizeof(", type, ")");
    }
    if (std::any_of(item + std::min(size, our_size), item + size, std::identity())) {
      return InvalidArgument(type, " number ", i,
                             " sets a field that this kernelserve is too old to know");
    }
  }
  return size;
}

CallView::CallView(const Problem& problem, void* user_data) : op_(*problem.op) {
  tensors_.reserve(op_.inputs.size() + op_.outputs.size());
  const auto add = [this](const std::string& name, const std::optional<TensorSpec>& spec) {
    tensors_.push_back(ToC(name, spec));
    present_.push_back(spec ? &tensors_.back() : nullptr);
  };
  for (size_t i = 0; i < op_.inputs.size(); ++i) add(op_.inputs[i].name, problem.inputs[i]);
  for (size_t i = 0; i < op_.outputs.size(); ++i) {
    add(op_.outputs[i].name, i < problem.outputs.size() ? problem.outputs[i] : std::nullopt);
  }
  attrs_.reserve(op_.attrs.size());
  for (const AttrDef& def : op_.attrs) {
    attrs_.push_back(ToC(def, problem));
    present_attrs_.push_back(problem.has_attr(def.name) ? &attrs_.back() : nullptr);
  }
  call_ = {.struct_size = sizeof(KsCall),
           .inputs = present_.data(),
           .input_count = op_.inputs.size(),
           .outputs = present_.data() + op_.inputs.size(),
           .output_count = op_.outputs.size(),
           .attrs = present_attrs_.data(),
           .attr_count = present_attrs_.size(),
           .user_data = user_data,
           .message = message_.data(),
           .message_size = message_.size() - 1};
}

void CallView::AddBlankOutputs() {
  for (size_t i = op_.inputs.size(); i < tensors_.size(); ++i) present_[i] = &tensors_[i];
}

void CallView::SetData(std::span<const void* const> inputs, std::span<void* const> outputs) {
  const size_t input_count = op_.inputs.size();
  for (size_t i = 0; i < input_count; ++i) tensors_[i].data = const_cast<void*>(inputs[i]);
  for (size_t i = 0; i < std::min(outputs.size(), op_.outputs.size()); ++i) {
    tensors_[input_count + i].data = outputs[i];
  }
}

std::string CallView::message() const {
  std::string text = message_.data();
  // It may hold a caller's attribute, cut in the middle of a character.
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text.empty() ? "the plug-in gives no reason" : text;
}

}  // namespace kernelserve::plugin
