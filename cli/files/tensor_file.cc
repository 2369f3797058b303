#include "cli/files/tensor_file.h"

#include <absl/strings/match.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/files/archives.h"
#include "cli/files/near_names.h"
#include "cli/files/npy.h"
#include "cli/files/temp_file.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::cli {
namespace {

namespace fs = std::filesystem;

Result<Readers> OpenNpy(const Bytes& file) {
  return Readers{{"", {[file](Notes& notes) { return ParseNpy(file, notes); }}}};
}

// One file, by its content. Unlike an index, it cannot lead to another.
Result<Readers> OpenAnyFormat(const std::string& path) {
  KS_ASSIGN_OR_RETURN(const Bytes file, formats::MapFile(path));
  const std::string_view content = file.view();
  if (content.starts_with(kNpyMagic)) return OpenNpy(file);
  if (content.starts_with("PK\3\4") || content.starts_with("PK\5\6")) return OpenNpz(file);
  if (content.size() > 8 && content[8] == '{') return OpenSafetensors(file);
  // It is none of them. The format that it was meant to be can best say why.
  if (absl::EndsWithIgnoreCase(path, ".npy")) return OpenNpy(file);
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return OpenSafetensors(file);
  return InvalidArgument("it is not a .npy, .npz or .safetensors file");
}

// A checkpoint in several .safetensors files, as Hugging Face saves it. The index's "weight_map"
// gives each tensor's file, relative to the index's folder.
Result<Readers> OpenIndex(const std::string& path) {
  KS_ASSIGN_OR_RETURN(const Bytes text, formats::MapFile(path));
  const nlohmann::json index =
      nlohmann::json::parse(text.view(), nullptr, /*allow_exceptions=*/false);
  if (index.is_discarded()) return InvalidArgument("it is not valid JSON");
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    return InvalidArgument("it has no \"weight_map\", so it is not a checkpoint's index");
  }
  client::ByName<Readers> shards;
  Readers readers;
  for (const auto& [name, file] : weight_map->get_ref<const nlohmann::json::object_t&>()) {
    if (!file.is_string()) return InvalidArgument("it gives no file's name for ", Quote(name));
    const std::string shard_path = fs::path(path).parent_path() / file.get<std::string>();
    if (!shards.contains(shard_path)) {
      Result<Readers> opened = OpenAnyFormat(shard_path);
      if (!opened.ok()) return opened.status().WithContext("its shard " + Quote(shard_path));
      shards[shard_path] = *std::move(opened);
    }
    if (!readers.insert(shards[shard_path].extract(name)).inserted) {
      return InvalidArgument("it puts ", Quote(name), " in ", Quote(shard_path),
                             ", which has no such tensor");
    }
  }
  return readers;
}

Result<Readers> OpenFileOrIndex(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".json") ? OpenIndex(path) : OpenAnyFormat(path);
}

// The files that hold a folder's checkpoint: model.safetensors or its index if either is there,
// or else the folder's indexes, or else all of its .safetensors files.
Result<std::vector<std::string>> FindCheckpointFiles(const std::string& folder) {
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    const fs::path path = fs::path(folder) / name;
    if (fs::exists(path, error)) return std::vector{path.string()};
  }
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> paths;
    for (const auto& entry : fs::directory_iterator(folder, error)) {
      // A copy made on macOS has a hidden file of metadata beside each real one.
      const std::string name = entry.path().filename();
      if (absl::EndsWithIgnoreCase(name, suffix) && name[0] != '.') paths.push_back(entry.path());
    }
    if (error) return InvalidArgument(error.message());
    std::ranges::sort(paths);
    if (!paths.empty()) return paths;
  }
  return InvalidArgument("it is a folder with no .safetensors file");
}

Result<Readers> OpenFolder(const std::string& folder) {
  KS_ASSIGN_OR_RETURN(const std::vector<std::string> paths, FindCheckpointFiles(folder));
  Readers all;
  for (const std::string& path : paths) {
    Result<Readers> readers = OpenFileOrIndex(path);
    if (!readers.ok()) return readers.status().WithContext(Quote(path));
    all.merge(*readers);
    if (readers->empty()) continue;
    return InvalidArgument(Quote(readers->begin()->first), " is in ", Quote(path),
                           " and in another of its files; name the file that you want");
  }
  return all;
}

Status CheckReplaceable(const std::string& path) {
  std::error_code error;
  const fs::file_status existing = fs::status(path, error);
  if (existing.type() == fs::file_type::not_found) return {};
  if (error) return InvalidArgument(error.message());
  if (!fs::is_regular_file(existing)) return InvalidArgument("it is not a regular file");
  return access(path.c_str(), W_OK) == 0 ? Status() : InvalidArgument(LastError());
}

Status CheckDestination(const std::string& path, size_t count) {
  if (!absl::EndsWithIgnoreCase(path, ".npy") && !absl::EndsWithIgnoreCase(path, ".npz") &&
      !absl::EndsWithIgnoreCase(path, ".safetensors")) {
    return InvalidArgument("its name must end in .npy, .npz or .safetensors");
  }
  if (count == 0) return InvalidArgument("there are no outputs to put in it");
  if (count > 1 && absl::EndsWithIgnoreCase(path, ".npy")) {
    return InvalidArgument("a .npy file holds one tensor, but there are ", count,
                           " outputs; use .npz or .safetensors");
  }
  return CheckReplaceable(path);
}

Status WriteAnyFormat(const std::string& path, const NamedTensors& tensors, Notes& notes) {
  KS_RETURN_IF_ERROR(CheckDestination(path, tensors.size()));
  const TempFile temp(path);
  if (absl::EndsWithIgnoreCase(path, ".npz")) {
    KS_RETURN_IF_ERROR(WriteNpz(temp.path(), tensors, notes));
  } else if (absl::EndsWithIgnoreCase(path, ".npy")) {
    KS_ASSIGN_OR_RETURN(const NpyImage image, MakeNpy(tensors.begin()->second, notes));
    KS_RETURN_IF_ERROR(temp.Write(image.header, {&image.data, 1}));
  } else {
    const SafetensorsImage image = MakeSafetensors(tensors);
    KS_RETURN_IF_ERROR(temp.Write(image.header, image.data));
  }
  return temp.Commit();
}

}  // namespace

Result<TensorFile> TensorFile::Open(const std::string& path) {
  std::error_code ignored;
  Result<Readers> readers =
      fs::is_directory(path, ignored) ? OpenFolder(path) : OpenFileOrIndex(path);
  if (!readers.ok()) return readers.status().WithContext("cannot read " + Quote(path));
  TensorFile file;
  file.path_ = path;
  file.readers_ = *std::move(readers);
  return file;
}

std::vector<std::string> TensorFile::names() const {
  std::vector<std::string> names;
  names.reserve(readers_.size());
  for (const auto& [name, reader] : readers_) names.push_back(name);
  return names;
}

Result<Tensor> TensorFile::Read(std::string_view name, Notes& notes) const {
  const auto reader = readers_.find(name);
  if (reader == readers_.end()) {
    if (contains("")) return InvalidArgument(Quote(path_), " holds one tensor, which has no name");
    return InvalidArgument(Quote(path_), " has no tensor ", Quote(name),
                           "; the nearest names: ", NearNames(name, name, names()));
  }
  Result<Tensor> tensor = reader->second.read(notes);
  if (tensor.ok()) return tensor;
  return tensor.status().WithContext(
      StrCat("cannot read ", name.empty() ? "" : Quote(name) + " in ", Quote(path_)));
}

Status CheckOutputPath(const std::string& path, size_t count) {
  KS_RETURN_IF_ERROR(CheckDestination(path, count).WithContext("cannot write " + Quote(path)));
  return CheckWritable(path);
}

Status WriteTensors(const std::string& path, const NamedTensors& tensors, Notes& notes) {
  return WriteAnyFormat(path, tensors, notes).WithContext("cannot write " + Quote(path));
}

Status CheckWritable(const std::string& path) {
  Status status = CheckReplaceable(path);
  if (status.ok()) status = TempFile(path).Write("", {});
  return status.WithContext("cannot write " + Quote(path));
}

Status WriteText(const std::string& path, std::string_view text) {
  const TempFile temp(path);
  Status status = temp.Write(text, {});
  if (status.ok()) status = temp.Commit();
  return status.WithContext("cannot write " + Quote(path));
}

}  // namespace kernelserve::cli
