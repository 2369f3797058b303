#include "server/models/model_folder.h"

#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "formats/safetensors.h"
#include "server/models/program_file.h"

namespace kernelserve::models {
namespace {

using std::filesystem::path;

constexpr const char* kProgramFile = "program.json";
// A save writes this before the weights get their name, and renames it last.
constexpr const char* kPendingProgramFile = ".program.json.saving";

// True for a link that leads nowhere too, which is damage and not absence.
bool HasEntry(const path& file) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(file, ignored));
}

// Sorted. The hidden ones are left out: editors, macOS and Kubernetes (..data) make those.
Result<std::vector<path>> VisibleEntries(const path& folder) {
  std::error_code error;
  std::vector<path> entries;
  for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    if (!next->path().filename().native().starts_with('.')) entries.push_back(next->path());
  }
  if (error) return InvalidArgument("cannot read ", Quote(folder.native()), ": ", error.message());
  std::ranges::sort(entries);
  return entries;
}

// A folder with a model's weights and no program counts, so that its damage is reported, unless its
// first save is under way. The checks are in the order that such a save cannot slip through.
bool IsModel(const path& folder, const std::vector<path>& entries) {
  const auto is_weights = [](const path& file) {
    const std::string stem = file.stem();
    return stem.starts_with("weights-") && stem.size() == 24 && file.extension() == ".safetensors";
  };
  return (std::ranges::any_of(entries, is_weights) && !HasEntry(folder / kPendingProgramFile)) ||
         HasEntry(folder / kProgramFile);
}

Result<engine::HostBytes> ReadWeight(const formats::StoredArrays& arrays,
                                     const ProgramFile::Weight& weight) {
  const auto found = arrays.find(weight.name);
  if (found == arrays.end()) return InvalidArgument("it is missing");
  KS_ASSIGN_OR_RETURN(const formats::StoredArray array, found->second);
  KS_ASSIGN_OR_RETURN(const formats::Bytes bytes, formats::TensorBytes(array));
  if (array.spec() != weight.spec) {
    return InvalidArgument("it is ", array.spec(), ", but ", kProgramFile, " says ", weight.spec);
  }
  const void* const data = bytes.memory.get();
  if (weight.crc32 && *weight.crc32 != crc32_z(0, static_cast<const Bytef*>(data), bytes.size)) {
    return InvalidArgument("its bytes are corrupt: they do not have the crc32 that ", kProgramFile,
                           " gives");
  }
  return engine::HostBytes{{{static_cast<const std::byte*>(data), bytes.size}}, bytes.memory};
}

Status ReadWeights(const path& weights_file, ProgramFile& file) {
  KS_ASSIGN_OR_RETURN(const formats::Bytes mapped, formats::MapFile(weights_file));
  KS_ASSIGN_OR_RETURN(const formats::StoredArrays arrays, formats::ParseSafetensors(mapped));
  for (const ProgramFile::Weight& weight : file.weights) {
    Result<engine::HostBytes> payload = ReadWeight(arrays, weight);
    if (!payload.ok()) return payload.status().WithContext("tensor " + Quote(weight.name));
    file.program.payloads.push_back(*std::move(payload));
  }
  return {};
}

Result<ProgramFile> ReadProgramFile(const path& folder) {
  const path file = folder / kProgramFile;
  const Result<formats::Bytes> text = formats::MapFile(file);
  Result<ProgramFile> parsed = text.ok() ? ParseProgramFile(text->view()) : text.status();
  if (parsed.ok()) return parsed;
  return parsed.status().WithContext(Quote(file.native()));
}

// The protocols carry a model's name as text, and one that is not would spoil every listing.
Status CheckModelName(const std::string& name) {
  try {
    std::ignore = path(name).u32string();
    return {};
  } catch (const std::filesystem::filesystem_error&) {
    return InvalidArgument("the name of its folder is not UTF-8");
  }
}

Result<std::vector<path>> ModelFoldersOf(const path& root, Remark warn) {
  KS_ASSIGN_OR_RETURN(const std::vector<path> entries, VisibleEntries(root));
  if (IsModel(root, entries)) return std::vector{root};
  std::vector<path> folders;
  for (const path& entry : entries) {
    std::error_code error;
    // Only root may read a volume's lost+found.
    if (entry.filename() == "lost+found") continue;
    if (!std::filesystem::is_directory(entry, error) && !error) continue;
    const Result<std::vector<path>> files = VisibleEntries(entry);
    if (files.ok() && IsModel(entry, *files)) {
      folders.push_back(entry);
      continue;
    }
    warn(files.ok() ? StrCat(Quote(entry.native()), " is not served: it has no ", kProgramFile)
                    : files.status().message());
  }
  if (folders.empty()) warn(StrCat(Quote(root.native()), " holds no model"));
  return folders;
}

// Links are not followed, so one called "current" gives its own name.
std::string ModelNameOf(const path& folder) {
  std::error_code ignored;
  return (std::filesystem::absolute(folder, ignored) / "")
      .lexically_normal()
      .parent_path()
      .filename();
}

}  // namespace

std::string ModelFolder::program_file() const { return path / kProgramFile; }

Result<std::vector<ModelFolder>> FindModels(std::span<const std::string> roots, Remark warn) {
  std::vector<ModelFolder> models;
  for (const std::string& root : roots) {
    KS_ASSIGN_OR_RETURN(const std::vector<path> folders, ModelFoldersOf(root, warn));
    for (const path& folder : folders) {
      ModelFolder model = {ModelNameOf(folder), folder};
      const auto other = std::ranges::find(models, model.name, &ModelFolder::name);
      if (other != models.end()) {
        return InvalidArgument("two models are named ", Quote(model.name), ": ",
                               Quote(other->program_file()), " and ", Quote(model.program_file()));
      }
      models.push_back(std::move(model));
    }
  }
  return models;
}

Result<engine::ProgramRequest> ReadModel(const ModelFolder& model) {
  KS_RETURN_IF_ERROR(CheckModelName(model.name));
  KS_ASSIGN_OR_RETURN(ProgramFile file, ReadProgramFile(model.path));
  while (!file.weights.empty()) {
    const path weights_file = model.path / file.weights_file;
    const Status status = ReadWeights(weights_file, file);
    if (status.ok()) break;
    // A save may have replaced the program, and removed the old weights, since the program was
    // read.
    KS_ASSIGN_OR_RETURN(ProgramFile newer, ReadProgramFile(model.path));
    if (newer.weights_file == file.weights_file) {
      return status.WithContext(Quote(weights_file.native()));
    }
    file = std::move(newer);
  }
  return std::move(file.program);
}

}  // namespace kernelserve::models
