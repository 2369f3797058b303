#include "cli/files/checkpoint.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace kernelserve::cli {

Result<Readers> OpenIndex(const std::string& path, std::string_view text, const OpenShard& open) {
  const nlohmann::json index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (index.is_discarded()) return InvalidArgument("it is not valid JSON");
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    return InvalidArgument("it has no \"weight_map\", so it is not a checkpoint's index");
  }
  client::ByName<Readers> shards;
  Readers readers;
  for (const auto& [name, file] : weight_map->get_ref<const nlohmann::json::object_t&>()) {
    if (!file.is_string()) return InvalidArgument("it gives no file's name for ", Quote(name));
    const std::string shard_path =
        std::filesystem::path(path).parent_path() / file.get<std::string>();
    if (!shards.contains(shard_path)) {
      Result<Readers> opened = open(shard_path);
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

Result<std::vector<std::string>> FindCheckpointFiles(const std::string& folder) {
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    if (std::filesystem::exists(path, error)) return std::vector{path.string()};
  }
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> paths;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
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

}  // namespace kernelserve::cli
