// Makes the table in docs/hardware.md from the registry, and from evidence.csv beside that page.
//   hardware_table --write|--check FILE
#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>

#include "kernels/backends/emulator/models.h"
#include "kernels/backends/open_device.h"
#include "kernels/core/registry.h"

namespace kernelserve {
namespace {

using Names = std::set<std::string, std::less<>>;

struct Column {
  std::string title;
  DeviceInfo device;
  Names declining = {};  // Families that are registered there, but take no problem.
};

std::vector<Column> Columns() {
  const auto on = [](Backend backend, const char* arch) {
    return DeviceInfo{.backend = backend, .arch = arch};
  };
  return {{"CPU", on(Backend::kCpu, "x86_64")},
          {"sm_75",
           on(Backend::kCuda, "sm_75"),
           {"sm80", "sm80_latent", "sm80_masked", "sm80_mxfp8", "sm80_split"}},
          {"sm_80 to sm_89, Blackwell", on(Backend::kCuda, "sm_80")},
          {"sm_90", on(Backend::kCuda, "sm_90")},
          {"gfx90a, gfx942, gfx950", on(Backend::kHip, "gfx942")}};
}

constexpr std::array<std::string_view, 4> kLevels = {"measured", "checked", "emulated", "compiled"};

bool Emulated(const Kernel& kernel) {
  return std::ranges::any_of(std::array{"wave32", "wave64"}, [&](const char* arch) {
    const std::vector<const Kernel*> kernels =
        Registry::Global().Kernels(kernel.op, {.backend = emulator::kBackend, .arch = arch});
    return std::ranges::count(kernels, kernel.name, &Kernel::name) > 0;
  });
}

std::string_view LevelOf(const Kernel& kernel, const Column& column, const Names& evidence) {
  const auto has = [&](std::string_view level) {
    return evidence.contains(StrCat(column.device.arch, ",", kernel.name, ",", level));
  };
  // The tests run every CPU kernel.
  if (has(kLevels[1]) || kernel.backend == Backend::kCpu)
    return has(kLevels[0]) ? kLevels[0] : kLevels[1];
  return Emulated(kernel) ? kLevels[2] : kLevels[3];
}

std::string Cell(const std::string& op, const Column& column, const Names& evidence) {
  std::string cell;
  for (const std::string_view level : kLevels) {
    Names families;
    for (const Kernel* kernel : Registry::Global().Kernels(op, column.device)) {
      const std::string family = kernel->name.substr(op.size() + 1);
      if (LevelOf(*kernel, column, evidence) == level && !column.declining.contains(family)) {
        families.insert(family);
      }
    }
    if (families.empty()) continue;
    cell += StrCat(cell.empty() ? "" : "; ", level, ":");
    for (const std::string& family : families) cell += StrCat(" `", family, "`");
  }
  return cell.empty() ? "none" : cell;
}

// The first three fields of each row: "sm_90,gemm.sm90,checked".
Names ReadEvidence(const std::filesystem::path& path) {
  Names evidence;
  std::ifstream file(path);
  for (std::string row; std::getline(file, row);) {
    const size_t after_kernel = row.find(',', row.find(',') + 1);
    evidence.insert(row.substr(0, row.find(',', after_kernel + 1)));
  }
  return evidence;
}

std::string Table(const Names& evidence) {
  std::string head = "| operator |";
  std::string rule = "|---|";
  for (const Column& column : Columns()) {
    head += StrCat(" ", column.title, " |");
    rule += "---|";
  }
  std::string table = StrCat(head, "\n", rule, "\n");
  for (const OpDef* op : Registry::Global().Ops()) {
    table += StrCat("| `", op->name, "` |");
    for (const Column& column : Columns())
      table += StrCat(" ", Cell(op->name, column, evidence), " |");
    table += "\n";
  }
  return table;
}

// A back end registers its kernels as it loads, with or without a card.
bool LoadBackends() {
  for (const std::string_view name :
       std::array<std::string_view, 3>{"cuda", "hip", emulator::kModels[0].id}) {
    const Status status = OpenDevice(name).status();
    if (status.message().find("back end") == std::string::npos) continue;
    std::cerr << "The table needs every back end: " << status.message() << '\n';
    return false;
  }
  return true;
}

int Run(std::string_view mode, const char* path) {
  constexpr int kSkipped = 77;
  if (!LoadBackends()) return mode == "--check" && std::getenv("CI") == nullptr ? kSkipped : 1;
  std::stringstream file;
  file << std::ifstream(path).rdbuf();
  const std::string old_text = file.str();
  const size_t begin = old_text.find("| operator |");
  const size_t end = old_text.find("\n\n", begin);
  if (end == std::string::npos) {
    std::cerr << path << " has no table of operators with an empty line after it\n";
    return 1;
  }
  const Names evidence = ReadEvidence(std::filesystem::path(path).replace_filename("evidence.csv"));
  const std::string text = old_text.substr(0, begin) + Table(evidence) + old_text.substr(end + 1);
  if (text == old_text) return 0;
  if (mode == "--write") return (std::ofstream(path) << text << std::flush) ? 0 : 1;
  std::cerr << path << " is out of date; build the target hardware-table to rewrite it\n";
  return 1;
}

}  // namespace
}  // namespace kernelserve

int main(int argc, char** argv) {
  if (argc == 3) return kernelserve::Run(argv[1], argv[2]);
  std::cerr << "usage: hardware_table --write|--check FILE\n";
  return 2;
}
