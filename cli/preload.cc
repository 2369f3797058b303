#include "cli/preload.h"

#include <filesystem>

#include "cli/files/near_names.h"
#include "cli/files/tensor_file.h"
#include "cli/inputs.h"

namespace kernelserve::cli {
namespace {

struct Source {
  std::string prefix;
  std::string path;
};

// A path may have an equals sign of its own, as in epoch=3.safetensors.
Source ParseSource(const std::string& argument) {
  std::error_code ignored;
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || std::filesystem::exists(argument, ignored)) {
    return {"", argument};
  }
  return {WithSeparator(argument.substr(0, equals)), argument.substr(equals + 1)};
}

// Logs only the notes that are not in `noted` yet.
Result<PreloadedTensor::Content> ReadAndNote(const TensorFile& file, const std::string& name,
                                             Notes& noted) {
  Notes notes;
  KS_ASSIGN_OR_RETURN(const Tensor tensor, file.Read(name, notes));
  for (const std::string& note : notes) {
    if (noted.insert(note).second) Log(LogLevel::kInfo, "note", "note: " + note);
  }
  return PreloadedTensor::Content{tensor.spec(), tensor.memory()};
}

}  // namespace

Result<std::vector<PreloadedTensor>> OpenPreloads(const std::vector<std::string>& arguments) {
  std::vector<PreloadedTensor> tensors;
  client::ByName<std::string> path_of;
  const auto noted = std::make_shared<Notes>();
  for (const std::string& argument : arguments) {
    const auto [prefix, path] = ParseSource(argument);
    KS_ASSIGN_OR_RETURN(TensorFile opened, TensorFile::Open(path));
    const auto file = std::make_shared<const TensorFile>(std::move(opened));
    if (file->contains("")) {
      return InvalidArgument("cannot preload ", Quote(path),
                             ": it holds a tensor with no name; use .safetensors or .npz");
    }
    std::vector<std::string> unusable;
    for (const std::string& key : file->names()) {
      const std::string name = prefix + key;
      if (const auto [other, is_new] = path_of.emplace(name, path); !is_new) {
        return InvalidArgument("cannot preload ", Quote(name), ": it is in both ",
                               Quote(other->second), " and ", Quote(path),
                               "; tell them apart with --preload PREFIX=PATH");
      }
      const Status usable = file->CheckUsable(key);
      if (!usable.ok()) unusable.push_back(name);
      tensors.push_back({.name = name,
                         .read = [file, key, noted] { return ReadAndNote(*file, key, *noted); },
                         .unusable = usable.message()});
    }
    if (!unusable.empty()) {
      Log(LogLevel::kInfo, "note",
          StrCat("note: ", Quote(path), " has tensors that cannot be used: ", SomeNames(unusable)));
    }
  }
  return tensors;
}

}  // namespace kernelserve::cli
