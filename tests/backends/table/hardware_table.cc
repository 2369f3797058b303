// Makes the table in docs/hardware.md from the registry.
//   hardware_table --write|--check FILE
#include <algorithm>
#include <array>
#include <cstdlib>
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

// What has run on hardware. Add a kernel here once the selftest has passed it on that card, or its
// timings are in the docs.
const Names kMeasuredOnHopper = {"add.portable",
                                 "attention.sm80",
                                 "attention.sm90",
                                 "attention.sm90_decode",
                                 "attention.sm90_decode_unaligned",
                                 "attention.sm90_unaligned",
                                 "attention_backward.sm90",
                                 "batch_norm.portable",
                                 "batch_norm.sm90",
                                 "div.portable",
                                 "embedding.portable",
                                 "exp.portable",
                                 "gdpa.sm90",
                                 "gelu.portable",
                                 "gemm.cublaslt",
                                 "gemm.sm80",
                                 "gemm.sm90",
                                 "gemm.sm90_tf32",
                                 "gemm.tiny",
                                 "grouped_gemm.sm80",
                                 "grouped_gemm.sm90",
                                 "grouped_gemm_mxfp8.sm90",
                                 "grouped_gemm_wgrad.sm90",
                                 "hstu_attn.sm90",
                                 "hstu_attn_backward.sm90",
                                 "hstu_cross_attn.sm90",
                                 "hstu_cross_attn_backward.sm90",
                                 "kda.portable",
                                 "kda.sm80",
                                 "layer_norm.portable",
                                 "layer_norm.sm90",
                                 "log.portable",
                                 "max.portable",
                                 "mm_mxfp8.sm90",
                                 "moe.sm90",
                                 "mul.portable",
                                 "pow.portable",
                                 "relu.portable",
                                 "rms_norm.portable",
                                 "rms_norm.sm90",
                                 "sigmoid.portable",
                                 "silu.portable",
                                 "softmax.portable",
                                 "softmax.sm90",
                                 "sqrt.portable",
                                 "sub.portable",
                                 "sum.portable",
                                 "tanh.portable",
                                 "transpose.portable",
                                 "trimul.sm80",
                                 "trimul.sm90"};
const Names kCheckedOnHopper = {"activation_backward.portable",
                                "adam_step.portable",
                                "attention.portable",
                                "attention_backward.portable",
                                "cast.portable",
                                "concat.portable",
                                "copy.portable",
                                "cross_entropy.portable",
                                "dequantize_mxfp8.portable",
                                "dropout.portable",
                                "gdpa.portable",
                                "gemm.portable",
                                "grouped_gemm.portable",
                                "grouped_gemm_mxfp8.bf16",
                                "grouped_gemm_mxfp8.portable",
                                "grouped_gemm_mxfp8.sm80",
                                "grouped_gemm_wgrad.portable",
                                "hstu_attn.portable",
                                "hstu_attn_backward.portable",
                                "hstu_cross_attn.portable",
                                "hstu_cross_attn_backward.portable",
                                "kv_append.portable",
                                "mean.portable",
                                "mm_mxfp8.bf16",
                                "mm_mxfp8.portable",
                                "mm_mxfp8.sm80",
                                "moe.portable",
                                "mse_loss.portable",
                                "quantize_mxfp8.portable",
                                "reshape.portable",
                                "sgd_step.portable",
                                "slice.portable",
                                "topk_softmax.portable",
                                "trimul.portable"};
const Names kMeasuredOnCpu = {"attention.cpu", "gemm.cpu", "trimul.cpu"};

struct Column {
  std::string title;
  DeviceInfo device;
  Names measured = {};
  Names checked = {};
  Names declining = {};  // Families that are registered there, but take no problem.
};

std::vector<Column> Columns() {
  const auto on = [](Backend backend, const char* arch) {
    return DeviceInfo{.backend = backend, .arch = arch};
  };
  return {{"CPU", on(Backend::kCpu, "x86_64"), kMeasuredOnCpu},
          {"sm_75", on(Backend::kCuda, "sm_75"), {}, {}, {"sm80"}},
          {"sm_80 to sm_89, Blackwell", on(Backend::kCuda, "sm_80")},
          {"sm_90", on(Backend::kCuda, "sm_90"), kMeasuredOnHopper, kCheckedOnHopper},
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

std::string_view LevelOf(const Kernel& kernel, const Column& column) {
  if (column.measured.contains(kernel.name)) return kLevels[0];
  // The tests run every CPU kernel.
  if (column.checked.contains(kernel.name) || kernel.backend == Backend::kCpu) return kLevels[1];
  return Emulated(kernel) ? kLevels[2] : kLevels[3];
}

std::string Cell(const std::string& op, const Column& column) {
  std::string cell;
  for (const std::string_view level : kLevels) {
    Names families;
    for (const Kernel* kernel : Registry::Global().Kernels(op, column.device)) {
      const std::string family = kernel->name.substr(op.size() + 1);
      if (LevelOf(*kernel, column) == level && !column.declining.contains(family)) {
        families.insert(family);
      }
    }
    if (families.empty()) continue;
    cell += StrCat(cell.empty() ? "" : "; ", level, ":");
    for (const std::string& family : families) cell += StrCat(" `", family, "`");
  }
  return cell.empty() ? "none" : cell;
}

std::string Table() {
  std::string head = "| operator |";
  std::string rule = "|---|";
  for (const Column& column : Columns()) {
    head += StrCat(" ", column.title, " |");
    rule += "---|";
  }
  std::string table = StrCat(head, "\n", rule, "\n");
  for (const OpDef* op : Registry::Global().Ops()) {
    table += StrCat("| `", op->name, "` |");
    for (const Column& column : Columns()) table += StrCat(" ", Cell(op->name, column), " |");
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
  const std::string text = old_text.substr(0, begin) + Table() + old_text.substr(end + 1);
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
