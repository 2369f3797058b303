#include "cli/inputs.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <map>

#include "cli/arguments.h"
#include "cli/files/near_names.h"
#include "kernels/core/names.h"

namespace kernelserve::cli {
namespace {

using client::InputSchema;
using client::OpSchema;

bool Exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool IsPreloaded(const std::string& source) { return source.starts_with('@'); }

const InputSchema* FindInput(const OpSchema& op, std::string_view name) {
  const auto input = std::ranges::find(op.inputs, name, &InputSchema::name);
  return input == op.inputs.end() ? nullptr : &*input;
}

// `source` is FILE or FILE:KEY. Without a key, an archive gives its only tensor, or the one that
// is named like the input.
Result<Tensor> ReadFromFile(const std::string& input, const std::string& source, Notes& notes) {
  for (size_t colon = source.find(':'); colon != std::string::npos && !Exists(source);
       colon = source.find(':', colon + 1)) {
    if (!Exists(source.substr(0, colon))) continue;
    KS_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(source.substr(0, colon)));
    return file.Read(source.substr(colon + 1), notes);
  }
  KS_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(source));
  const std::vector<std::string> names = file.names();
  if (names.size() == 1) return file.Read(names[0], notes);
  if (file.contains(input)) return file.Read(input, notes);
  return InvalidArgument(Quote(source), " holds ", SomeNames(names), "; choose one with ", input,
                         "=FILE:KEY");
}

// An archive, and the prefix that its inputs have there.
struct Archive {
  TensorFile file;
  std::string prefix;
};

// The separator after a prefix may be left out.
std::string MatchPrefix(const std::vector<std::string>& names, const std::string& prefix) {
  if (prefix.empty()) return "";
  for (const std::string& candidate : {prefix + ".", prefix + "/", prefix}) {
    const auto matches = [&](const std::string& name) { return name.starts_with(candidate); };
    if (std::ranges::any_of(names, matches)) return candidate;
  }
  return "";
}

// The prefixes under which most of the operator's inputs lie, unless `current` is one of them.
std::vector<std::string> BetterPrefixes(const OpSchema& op, const std::vector<std::string>& names,
                                        std::string_view current) {
  client::ByName<int> counts;
  int most = 0;
  for (const std::string& name : names) {
    for (const InputSchema& input : op.inputs) {
      if (!name.ends_with("." + input.name) && !name.ends_with("/" + input.name)) continue;
      most = std::max(most, ++counts[name.substr(0, name.size() - input.name.size() - 1)]);
    }
  }
  if (current.ends_with('.') || current.ends_with('/')) current.remove_suffix(1);
  std::vector<std::string> prefixes;
  for (const auto& [prefix, count] : counts) {
    if (count == most) prefixes.push_back(prefix);
  }
  if (std::ranges::count(prefixes, current) > 0) prefixes.clear();
  return prefixes;
}

class Loader {
 public:
  Loader(const OpSchema& op, const InputArguments& arguments, Notes& notes,
         const FindPreloaded& find)
      : op_(op), arguments_(arguments), notes_(notes), find_(find) {}

  Result<Inputs> Load() {
    for (const std::string& argument : arguments_.named) KS_RETURN_IF_ERROR(AddNamed(argument));
    for (const std::string& path : arguments_.archives) {
      KS_RETURN_IF_ERROR(IsPreloaded(path) ? AddPreloaded(WithSeparator(path.substr(1)))
                                           : OpenArchive(path));
    }
    const auto prefixed = [](const Archive& archive) { return !archive.prefix.empty(); };
    if (!arguments_.prefix.empty() && std::ranges::none_of(archives_, prefixed)) {
      return InvalidArgument("no tensor of --inputs starts with ", Quote(arguments_.prefix),
                             Suggest(""));
    }
    for (const InputSchema& input : op_.inputs) KS_RETURN_IF_ERROR(AddFromArchives(input));
    for (const Archive& archive : archives_) NoteUnused(archive);
    if (!arguments_.dtype.empty()) KS_RETURN_IF_ERROR(CastFloats());
    for (const auto& [name, text] : typed_) KS_RETURN_IF_ERROR(MatchOtherOperand(name, text));
    return std::move(inputs_);
  }

 private:
  bool Has(std::string_view name) const {
    return inputs_.tensors.contains(name) || inputs_.random.contains(name) ||
           inputs_.preloaded.contains(name);
  }

  Status AddNamed(const std::string& argument) {
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(0, equals);
    const InputSchema* input = FindInput(op_, name);
    if (input == nullptr && std::ranges::count(op_.attrs, name, &client::AttrSchema::name) > 0) {
      return InvalidArgument(Quote(name), " is an attribute of ", op_.name,
                             "; put --attr before it");
    }
    if (equals == std::string::npos || input == nullptr) {
      return InvalidArgument(Quote(argument), " is not INPUT=FILE with an input of ", op_.name,
                             ": ", JoinNames(op_.inputs, &InputSchema::name));
    }
    if (Has(name)) return InvalidArgument("input ", Quote(name), " is given twice");
    return AddSource(*input, argument.substr(equals + 1)).WithContext("input " + Quote(name));
  }

  Status AddSource(const InputSchema& input, const std::string& source) {
    const bool is_file = Exists(source) || Exists(source.substr(0, source.find(':')));
    if (IsPreloaded(source)) {
      KS_ASSIGN_OR_RETURN(const client::ResidentTensor tensor, find_(source.substr(1)));
      inputs_.preloaded.emplace(input.name, tensor);
    } else if (LooksLikeValues(source)) {
      // In arithmetic, 3 means the same as 3.0 until the other operand turns out to hold integers.
      std::vector<DType> allowed = input.dtypes;
      if (op_.inputs.size() == 2 && op_.inputs[0].dtypes == op_.inputs[1].dtypes &&
          std::ranges::any_of(allowed, IsFloat)) {
        std::erase_if(allowed, std::not_fn(IsFloat));
      }
      KS_ASSIGN_OR_RETURN(inputs_.tensors[input.name], ParseValues(source, allowed));
      typed_.emplace(input.name, source);
    } else if (!is_file && LooksLikeSpec(source)) {
      KS_ASSIGN_OR_RETURN(inputs_.random[input.name], ParseRandomTensor(source));
    } else {
      KS_ASSIGN_OR_RETURN(inputs_.tensors[input.name], ReadFromFile(input.name, source, notes_));
    }
    return {};
  }

  // Each remaining input for which the server has a tensor with this prefix.
  Status AddPreloaded(const std::string& prefix) {
    bool any = false;
    for (const InputSchema& input : op_.inputs) {
      const Result<client::ResidentTensor> tensor = find_(prefix + input.name);
      if (tensor.status().code() == StatusCode::kNotFound) continue;
      any = true;
      if (Has(input.name)) continue;
      KS_RETURN_IF_ERROR(tensor.status());
      inputs_.preloaded.emplace(input.name, *tensor);
    }
    if (any) return {};
    return InvalidArgument("no preloaded tensor is named ", Quote(prefix), " and then an input of ",
                           op_.name, ": ", JoinNames(op_.inputs, &InputSchema::name),
                           "; see `kernelserve preloaded`");
  }

  Status OpenArchive(const std::string& path) {
    KS_ASSIGN_OR_RETURN(TensorFile file, TensorFile::Open(path));
    if (file.contains("")) {
      return InvalidArgument(Quote(path), " holds one tensor with no name; give it as INPUT=FILE");
    }
    std::string prefix = MatchPrefix(file.names(), arguments_.prefix);
    archives_.push_back({std::move(file), std::move(prefix)});
    return {};
  }

  Status AddFromArchives(const InputSchema& input) {
    if (Has(input.name)) return {};
    const Archive* found = nullptr;
    for (const Archive& archive : archives_) {
      if (!archive.file.contains(archive.prefix + input.name)) continue;
      if (found != nullptr) {
        return InvalidArgument("input ", Quote(input.name), " is in both ",
                               Quote(found->file.path()), " and ", Quote(archive.file.path()),
                               "; choose one with ", input.name, "=FILE:KEY");
      }
      found = &archive;
    }
    if (found != nullptr) {
      KS_ASSIGN_OR_RETURN(inputs_.tensors[input.name],
                          found->file.Read(found->prefix + input.name, notes_));
    } else if (!input.optional) {
      return InvalidArgument(op_.name, " needs the input ", Quote(input.name), ": give ",
                             input.name, "=FILE, or use --inputs and --prefix",
                             Suggest(input.name));
    }
    return {};
  }

  std::string Suggest(const std::string& input) const {
    if (archives_.empty()) return "";
    std::vector<std::string> names;
    for (const Archive& archive : archives_) {
      std::ranges::move(archive.file.names(), std::back_inserter(names));
    }
    const std::string& prefix = arguments_.prefix;
    const std::vector<std::string> better = BetterPrefixes(op_, names, prefix);
    return StrCat("; the nearest names: ", NearNames(prefix + input, input, names),
                  better.empty() ? "" : "; try the prefix " + NearNames(prefix, "", better));
  }

  // A misspelt optional input would otherwise change the result in silence.
  void NoteUnused(const Archive& archive) {
    std::vector<std::string> unused = archive.file.names();
    std::erase_if(unused, [&](const std::string& name) {
      return !name.starts_with(archive.prefix) ||
             FindInput(op_, name.substr(archive.prefix.size())) != nullptr;
    });
    if (unused.empty()) return;
    notes_.insert(StrCat(op_.name, " has no use for ", SomeNames(unused), " in ",
                         Quote(archive.file.path())));
  }

  Status CastFloats() {
    KS_ASSIGN_OR_RETURN(const DType dtype, ParseDType(arguments_.dtype));
    if (!IsFloat(dtype))
      return InvalidArgument("--dtype is ", dtype, "; expected f32, f16 or bf16");
    for (const InputSchema& input : op_.inputs) {
      const auto tensor = inputs_.tensors.find(input.name);
      if (tensor != inputs_.tensors.end() && IsFloat(tensor->second.spec().dtype) &&
          std::ranges::count(input.dtypes, dtype) > 0) {
        KS_ASSIGN_OR_RETURN(tensor->second, tensor->second.Cast(dtype));
      }
    }
    return {};
  }

  // In a binary operator, a typed number takes the dtype of the tensor beside it. So does a list
  // beside integers.
  Status MatchOtherOperand(const std::string& name, const std::string& text) {
    if (op_.inputs.size() != 2) return {};
    const NamedSpecs specs = inputs_.Specs();
    const auto other = specs.find(op_.inputs[op_.inputs[0].name == name ? 1 : 0].name);
    if (other == specs.end()) return {};
    const DType dtype = other->second.dtype;
    if (std::ranges::count(FindInput(op_, name)->dtypes, dtype) == 0) return {};
    Tensor& scalar = inputs_.tensors.at(name);
    if (!IsFloat(dtype) && op_.inputs[0].dtypes == op_.inputs[1].dtypes) {
      Result<Tensor> integers = ParseValues(text, {&dtype, 1});
      if (!integers.ok()) return integers.status().WithContext("input " + Quote(name));
      scalar = *std::move(integers);
      return {};
    }
    if (!IsFloat(dtype) || !scalar.spec().shape.empty()) return {};
    const float typed = scalar.ToFloats()[0];
    KS_ASSIGN_OR_RETURN(scalar, scalar.Cast(dtype));
    const float cast = scalar.ToFloats()[0];
    if ((cast == 0) == (typed == 0) && std::isinf(cast) == std::isinf(typed)) return {};
    return InvalidArgument("input ", Quote(name), " is ", typed, ", which is out of the range of ",
                           dtype, ", the dtype of ", Quote(other->first));
  }

  const OpSchema& op_;
  const InputArguments& arguments_;
  Notes& notes_;
  const FindPreloaded& find_;
  std::vector<Archive> archives_;
  Inputs inputs_;
  std::map<std::string, std::string> typed_;  // The text of the inputs that were given as values.
};

}  // namespace

NamedSpecs Inputs::Specs() const {
  NamedSpecs specs;
  for (const auto& [name, tensor] : tensors) specs[name] = tensor.spec();
  for (const auto& [name, tensor] : random) specs[name] = tensor.spec;
  for (const auto& [name, tensor] : preloaded) specs[name] = tensor.spec();
  return specs;
}

std::string WithSeparator(std::string prefix) {
  if (!prefix.empty() && !prefix.ends_with('.') && !prefix.ends_with('/')) prefix += '.';
  return prefix;
}

Result<Inputs> LoadInputs(const OpSchema& op, const InputArguments& arguments, Notes& notes,
                          const FindPreloaded& find) {
  return Loader(op, arguments, notes, find).Load();
}

}  // namespace kernelserve::cli
