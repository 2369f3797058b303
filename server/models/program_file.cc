#include "server/models/program_file.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "kernels/core/names.h"

namespace kernelserve::models {
namespace {

using nlohmann::json;

constexpr std::string_view kModelFormat = "kernelserve-model";
constexpr int64_t kNewestModelVersion = 2;

// Reads an object's fields, and keeps the first thing that is wrong with them. A field that is
// absent or wrong reads as empty.
class Fields {
 public:
  enum Need : uint8_t { kOptional, kRequired };

  explicit Fields(const json& object) : object_(object) {
    if (!object.is_object()) error_ = InvalidArgument("it is not an object");
  }

  bool Has(const char* key) const { return object_.contains(key); }

  std::string Text(const char* key, Need need) {
    const json* value = Find(key, need, &json::is_string, "a string");
    return value != nullptr ? value->get<std::string>() : "";
  }

  uint32_t Count(const char* key) {
    const json* value = Find(key, kRequired, &json::is_number_unsigned, "a whole number from 0");
    if (value == nullptr) return 0;
    if (!std::in_range<uint32_t>(value->get<uint64_t>())) Fail(key, "is too large");
    return value->get<uint32_t>();
  }

  const json::array_t& List(const char* key, Need need) {
    static const json::array_t kEmpty;
    const json* value = Find(key, need, &json::is_array, "a list");
    return value != nullptr ? value->get_ref<const json::array_t&>() : kEmpty;
  }

  const json::object_t& Map(const char* key) {
    static const json::object_t kEmpty;
    const json* value = Find(key, kOptional, &json::is_object, "an object");
    return value != nullptr ? value->get_ref<const json::object_t&>() : kEmpty;
  }

  const Status& error() const { return error_; }

  // After the last field is read. A misspelt one would otherwise change the model in silence.
  Status Finish() const {
    KS_RETURN_IF_ERROR(error_);
    for (const auto& [key, value] : object_.get_ref<const json::object_t&>()) {
      if (std::ranges::count(known_, key) > 0) continue;
      return InvalidArgument("it has the field ", Quote(key), "; expected ", JoinNames(known_));
    }
    return {};
  }

 private:
  const json* Find(const char* key, Need need, bool (json::*is)() const, const char* type) {
    known_.emplace_back(key);
    const auto value = object_.find(key);
    if (value != object_.end() && ((*value).*is)()) return &*value;
    if (value != object_.end()) Fail(key, StrCat("is not ", type));
    if (need == kRequired) Fail(key, "is missing");
    return nullptr;
  }

  void Fail(const char* key, std::string_view how) {
    if (error_.ok()) error_ = InvalidArgument("the field '", key, "' ", how);
  }

  const json& object_;
  std::vector<std::string_view> known_;
  Status error_;
};

// An input's shape may be absent, or have sizes of -1. It finishes the fields.
Result<TensorSpec> ReadSpec(Fields& fields, bool is_input) {
  const std::string dtype = fields.Text("dtype", Fields::kRequired);
  const json::array_t& sizes =
      fields.List("shape", is_input ? Fields::kOptional : Fields::kRequired);
  KS_RETURN_IF_ERROR(fields.Finish());
  TensorSpec spec;
  KS_ASSIGN_OR_RETURN(spec.dtype, ParseDType(dtype));
  for (const json& size : sizes) {
    if (!size.is_number_integer()) return InvalidArgument("its shape is not a list of integers");
    spec.shape.push_back(size.get<int64_t>());
  }
  if (!fields.Has("shape")) spec.shape = {-1};
  TensorSpec fixed = spec;
  if (is_input) std::ranges::replace(fixed.shape, -1, 1);
  KS_RETURN_IF_ERROR(fixed.Validate());
  return spec;
}

Result<AttrValue> ReadAttribute(const json& value) {
  if (value.is_boolean()) return AttrValue(value.get<bool>());
  if (value.is_string()) return AttrValue(value.get<std::string>());
  if (!value.is_number()) return InvalidArgument("it is not a boolean, a number or a string");
  const bool fits = value.is_number_unsigned() ? std::in_range<int64_t>(value.get<uint64_t>())
                                               : value.is_number_integer();
  return fits ? AttrValue(value.get<int64_t>()) : AttrValue(value.get<double>());
}

class ProgramReader {
 public:
  Result<ProgramFile> Read(const json& document) && {
    Fields fields(document);
    if (fields.Text("format", Fields::kRequired) != kModelFormat) {
      return InvalidArgument("it is not a model's program: its 'format' is not ", kModelFormat);
    }
    // Before anything else, since a newer version may have changed all the rest.
    const int64_t version = fields.Count("version");
    KS_RETURN_IF_ERROR(fields.error());
    if (version < 1 || version > kNewestModelVersion) {
      return InvalidArgument("it has format version ", version, ", but this release reads up to ",
                             "version ", kNewestModelVersion,
                             version < 1 ? ", from 1" : "; it needs a newer kernelserve");
    }
    const json::object_t& inputs = fields.Map("inputs");
    const json::array_t& outputs = fields.List("outputs", Fields::kRequired);
    const json::object_t& weights = fields.Map("weights");
    file_.weights_file =
        fields.Text("weights_file", weights.empty() ? Fields::kOptional : Fields::kRequired);
    const json::array_t& steps = fields.List("steps", Fields::kRequired);
    KS_RETURN_IF_ERROR(ReadBatchAxis(fields, version));
    KS_RETURN_IF_ERROR(fields.Finish());
    if (file_.weights_file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      return InvalidArgument("its weights_file is ", Quote(file_.weights_file),
                             "; expected the name of a file in the same folder");
    }

    for (const auto& [name, weight] : weights) {
      KS_RETURN_IF_ERROR(AddWeight(name, weight).WithContext("weight " + Quote(name)));
    }
    for (size_t i = 0; i < steps.size(); ++i) {
      KS_RETURN_IF_ERROR(AddStep(steps[i]).WithContext(StrCat("step ", i)));
    }
    for (const auto& [name, input] : inputs) {
      KS_RETURN_IF_ERROR(Declare(name, input).WithContext("input " + Quote(name)));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      KS_RETURN_IF_ERROR(AddOutput(outputs[i]).WithContext(StrCat("output ", i)));
    }
    return std::move(file_);
  }

 private:
  Status ReadBatchAxis(Fields& fields, int64_t version) {
    if (!fields.Has("batch_axis")) return {};
    if (version < 2) return InvalidArgument("the field 'batch_axis' needs format version 2");
    file_.program.batch_axis = fields.Count("batch_axis");
    for (const json& name : fields.List("unbatched_inputs", Fields::kOptional)) {
      if (!name.is_string()) return InvalidArgument("its unbatched_inputs are not all strings");
      file_.program.unbatched_inputs.push_back(name.get<std::string>());
    }
    return {};
  }

  Status AddWeight(const std::string& name, const json& object) {
    Fields fields(object);
    ProgramFile::Weight weight = {name};
    if (fields.Has("crc32")) weight.crc32 = fields.Count("crc32");
    KS_ASSIGN_OR_RETURN(weight.spec, ReadSpec(fields, /*is_input=*/false));
    weights_[name] = {weight.spec, static_cast<uint32_t>(file_.weights.size())};
    file_.weights.push_back(std::move(weight));
    return {};
  }

  Status AddStep(const json& object) {
    Fields fields(object);
    engine::Step step = {.op = fields.Text("op", Fields::kRequired),
                         .label = fields.Text("label", Fields::kOptional)};
    const json::object_t& inputs = fields.Map("inputs");
    const json::object_t& attrs = fields.Map("attrs");
    KS_ASSIGN_OR_RETURN(step.tune, engine::ParseSpace(fields.Text("space", Fields::kOptional)));
    KS_RETURN_IF_ERROR(fields.Finish());
    for (const auto& [name, source] : inputs) {
      Result<engine::Input> input = ReadSource(source);
      if (!input.ok()) return input.status().WithContext("input " + Quote(name));
      step.inputs.emplace_back(name, *std::move(input));
    }
    for (const auto& [name, given] : attrs) {
      const Result<AttrValue> value = ReadAttribute(given);
      if (!value.ok()) return value.status().WithContext("attribute " + Quote(name));
      step.attrs[name] = *value;
    }
    file_.program.steps.push_back(std::move(step));
    return {};
  }

  Result<engine::Input> ReadSource(const json& object) {
    Fields fields(object);
    if (fields.Has("step")) return ReadStepOutput(fields);
    const bool is_weight = fields.Has("weight");
    if (!is_weight && !fields.Has("input")) {
      return InvalidArgument("it is not an object with 'input', 'weight' or 'step'");
    }
    const std::string name = fields.Text(is_weight ? "weight" : "input", Fields::kRequired);
    KS_RETURN_IF_ERROR(fields.Finish());
    if (!is_weight) return engine::ProgramInput{*used_inputs_.insert(name).first};
    if (const auto weight = weights_.find(name); weight != weights_.end()) return weight->second;
    return InvalidArgument(Quote(name), " is not among the file's weights");
  }

  // It finishes the fields.
  static Result<engine::Input> ReadStepOutput(Fields& fields) {
    engine::StepOutputInput source = {fields.Count("step"),
                                      fields.Text("output", Fields::kOptional)};
    KS_RETURN_IF_ERROR(fields.Finish());
    return source;
  }

  Status Declare(const std::string& name, const json& object) {
    if (!used_inputs_.contains(name)) return InvalidArgument("no step takes it");
    Fields fields(object);
    KS_ASSIGN_OR_RETURN(file_.program.declared[name], ReadSpec(fields, /*is_input=*/true));
    return {};
  }

  Status AddOutput(const json& object) {
    Fields fields(object);
    std::string name = fields.Text("name", Fields::kRequired);
    KS_ASSIGN_OR_RETURN(const engine::Input source, ReadStepOutput(fields));
    file_.program.outputs.push_back({std::move(name), std::get<engine::StepOutputInput>(source)});
    return {};
  }

  ProgramFile file_;
  std::map<std::string, engine::InlineInput> weights_;
  std::set<std::string> used_inputs_;
};

}  // namespace

Result<ProgramFile> ParseProgramFile(std::string_view text) {
  json document;
  try {
    document = json::parse(text);
  } catch (const json::exception& error) {
    // Its message starts with the library's own number for the error, in brackets.
    const std::string_view cause = error.what();
    return InvalidArgument("it is not valid JSON in UTF-8: ",
                           Quote(cause.substr(cause.find(' ') + 1)));
  }
  return ProgramReader().Read(document);
}

}  // namespace kernelserve::models
