#include "cli/model_folder.h"

#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "cli/files/tensor_file.h"
#include "cli/program_file.h"
#include "server/log.h"

namespace kernelserve::cli {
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

Result<engine::HostBytes> ReadWeight(const Readers& readers, const ProgramFile::Weight& weight) {
  const auto reader = readers.find(weight.name);
  if (reader == readers.end()) return InvalidArgument("it is missing");
  Notes notes;
  KS_ASSIGN_OR_RETURN(const Tensor tensor, reader->second.read(notes));
  if (tensor.spec() != weight.spec) {
    return InvalidArgument("it is ", tensor.spec(), ", but ", kProgramFile, " says ", weight.spec);
  }
  if (weight.crc32 &&
      *weight.crc32 != crc32_z(0, static_cast<const Bytef*>(tensor.data()), tensor.bytes())) {
    return InvalidArgument("its bytes are corrupt: they do not have the crc32 that ", kProgramFile,
                           " gives");
  }
  return engine::HostBytes{{{static_cast<const std::byte*>(tensor.data()), tensor.bytes()}},
                           tensor.memory()};
}

Status ReadWeights(const path& weights_file, ProgramFile& file) {
  KS_ASSIGN_OR_RETURN(const Readers readers, OpenAnyFormat(weights_file));
  for (const ProgramFile::Weight& weight : file.weights) {
    Result<engine::HostBytes> payload = ReadWeight(readers, weight);
    if (!payload.ok()) return payload.status().WithContext("tensor " + Quote(weight.name));
    file.program.payloads.push_back(*std::move(payload));
  }
  return {};
}

Result<ProgramFile> ReadProgramFile(const path& folder) {
  const path file = folder / kProgramFile;
  const Result<Bytes> text = MapFile(file);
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

Result<engine::ProgramRequest> ReadModel(const std::string& name, const path& folder) {
  KS_RETURN_IF_ERROR(CheckModelName(name));
  KS_ASSIGN_OR_RETURN(ProgramFile file, ReadProgramFile(folder));
  while (!file.weights.empty()) {
    const path weights_file = folder / file.weights_file;
    const Status status = ReadWeights(weights_file, file);
    if (status.ok()) break;
    // A save may have replaced the program, and removed the old weights, since the program was
    // read.
    KS_ASSIGN_OR_RETURN(ProgramFile newer, ReadProgramFile(folder));
    if (newer.weights_file == file.weights_file) {
      return status.WithContext(Quote(weights_file.native()));
    }
    file = std::move(newer);
  }
  return std::move(file.program);
}

Result<std::vector<path>> ModelFoldersOf(const path& root) {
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
    Log(LogLevel::kWarning, "no_model",
        files.ok() ? StrCat(Quote(entry.native()), " is not served: it has no ", kProgramFile)
                   : files.status().message());
  }
  if (folders.empty()) {
    Log(LogLevel::kWarning, "no_model", StrCat(Quote(root.native()), " holds no model"));
  }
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

Result<std::vector<StoredModel>> FindModels(const std::vector<std::string>& arguments) {
  std::vector<StoredModel> models;
  for (const std::string& argument : arguments) {
    KS_ASSIGN_OR_RETURN(const std::vector<path> folders, ModelFoldersOf(argument));
    for (const path& folder : folders) {
      const std::string name = ModelNameOf(folder);
      StoredModel model = {name, folder / kProgramFile, [=] { return ReadModel(name, folder); }};
      const auto other = std::ranges::find(models, model.name, &StoredModel::name);
      if (other != models.end()) {
        return InvalidArgument("two models are named ", Quote(model.name), ": ", Quote(other->path),
                               " and ", Quote(model.path));
      }
      models.push_back(std::move(model));
    }
  }
  return models;
}

}  // namespace kernelserve::cli
