#include "cli/files/tensor_file.h"

#include <absl/strings/match.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "cli/files/archives.h"
#include "cli/files/checkpoint.h"
#include "cli/files/near_names.h"
#include "cli/files/npy.h"
#include "cli/files/temp_file.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::cli {
namespace {

namespace fs = std::filesystem;

Result<Bytes> MapOpenFile(int descriptor) {
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return InvalidArgument(LastError());
  if (!S_ISREG(info.st_mode)) return InvalidArgument("it is not a regular file");
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return InvalidArgument("it is empty");
  // Tensors are writable, so the mapping is too; nothing written to it reaches the file.
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (data == MAP_FAILED) return ResourceExhausted("it cannot be mapped: ", LastError());
  return Bytes{{data, [size](void* mapped) { munmap(mapped, size); }}, size};
}

Result<Bytes> MapFile(const std::string& path) {
  // Opening a pipe would otherwise wait for a writer.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid()) return InvalidArgument(LastError());
  return MapOpenFile(file.get());
}

Result<Readers> OpenNpy(const Bytes& file) {
  return Readers{{"", {[file](Notes& notes) { return ParseNpy(file, notes); }}}};
}

Result<Readers> OpenAnyFormat(const std::string& path) {
  KS_ASSIGN_OR_RETURN(const Bytes file, MapFile(path));
  const std::string_view content = file.view();
  if (content.starts_with(kNpyMagic)) return OpenNpy(file);
  if (content.starts_with("PK\3\4") || content.starts_with("PK\5\6")) return OpenNpz(file);
  if (content.size() > 8 && content[8] == '{') return OpenSafetensors(file);
  if (content.starts_with("version https://git-lfs")) {
    return InvalidArgument("it is a Git LFS pointer; fetch the file with `git lfs pull`");
  }
  // It is none of them. The format that it was meant to be can best say why.
  if (absl::EndsWithIgnoreCase(path, ".npy")) return OpenNpy(file);
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return OpenSafetensors(file);
  return InvalidArgument("it is not a .npy, .npz or .safetensors file");
}

Result<Readers> OpenFileOrIndex(const std::string& path) {
  if (!absl::EndsWithIgnoreCase(path, ".json")) return OpenAnyFormat(path);
  KS_ASSIGN_OR_RETURN(const Bytes index, MapFile(path));
  return OpenIndex(path, index.view(), OpenAnyFormat);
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
