#include "cli/preload.h"

#include "cli/files/tensor_file.h"

namespace kernelserve::cli {
namespace {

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

Result<std::vector<PreloadedTensor>> OpenPreloads(const std::vector<std::string>& paths) {
  std::vector<PreloadedTensor> tensors;
  client::ByName<std::string> path_of;
  const auto noted = std::make_shared<Notes>();
  for (const std::string& path : paths) {
    KS_ASSIGN_OR_RETURN(TensorFile opened, TensorFile::Open(path));
    const auto file = std::make_shared<const TensorFile>(std::move(opened));
    if (file->contains("")) {
      return InvalidArgument("cannot preload ", Quote(path),
                             ": it holds a tensor with no name; use .safetensors or .npz");
    }
    for (const std::string& name : file->names()) {
      if (const auto [other, is_new] = path_of.emplace(name, path); !is_new) {
        return InvalidArgument("cannot preload ", Quote(name), ": it is in both ",
                               Quote(other->second), " and ", Quote(path));
      }
      tensors.push_back({name, [file, name, noted] { return ReadAndNote(*file, name, *noted); }});
    }
  }
  return tensors;
}

}  // namespace kernelserve::cli
