#include "tests/fuzz/fuzzer.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/harness/rng.h"

namespace kernelserve::fuzz {

void Require(bool holds, std::string_view what) {
  if (holds) return;
  std::cerr << "FINDING: " << what << '\n';
  std::abort();
}

void RequirePlainAnswer(const Status& status) {
  using enum StatusCode;
  const StatusCode code = status.code();
  const bool ours = code == kInternal || code == kUnknown || code == kUnavailable;
  Require(status.ok() || (!ours && !status.message().empty()), status.ToString());
}

double InputBytes(const Case& test) {
  double bytes = 0;
  for (const CaseInput& input : test.inputs) bytes += static_cast<double>(input.spec.bytes());
  return bytes;
}

std::vector<OpCase> SmallestCases(size_t count) {
  std::vector<OpCase> found;
  for (const OpDef* op : Registry::Global().Ops()) {
    const Result<const OpSuite*> suite = FindSuite(op->name);
    Require(suite.ok(), suite.status().message());
    std::vector<Case> cases = (*suite)->cases();
    std::erase_if(cases, [](const Case& test) { return !test.error.empty(); });
    std::ranges::stable_sort(cases, {}, InputBytes);
    for (Case& test : std::span(cases).first(std::min(count, cases.size()))) {
      found.push_back({op, std::move(test)});
    }
  }
  return found;
}

namespace {

// libFuzzer's own mutations depend on addresses and timing. These are the same on every run.
void WriteSeeds(const std::filesystem::path& folder, int mutants) {
  std::vector<std::string> seeds = Seeds();
  const auto last_seed = std::ssize(seeds) - 1;
  Rng rng(1);
  for (int i = 0; i < mutants; ++i) {
    std::string mutant = seeds[rng.Between(0, last_seed)];
    for (int64_t left = rng.Between(1, 4); left > 0; --left) {
      const int64_t at = rng.Between(0, std::ssize(mutant) - 1);
      mutant[at] = static_cast<char>(rng.Between(0, rng.OneIn(2) ? 9 : 255));
    }
    seeds.push_back(std::move(mutant));
  }
  std::filesystem::create_directories(folder);
  for (size_t i = 0; i < seeds.size(); ++i) {
    std::ofstream(folder / StrCat("seed-", i), std::ios::binary) << seeds[i];
  }
}

}  // namespace
}  // namespace kernelserve::fuzz

// libFuzzer leaves flags with two dashes to us.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  std::string folder;
  int mutants = 0;
  for (const std::string argument : std::span(*argv, *argc)) {
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--write-seeds=")) folder = value;
    if (argument.starts_with("--mutants=")) mutants = std::stoi(value);
  }
  if (!folder.empty()) kernelserve::fuzz::WriteSeeds(folder, mutants);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kernelserve::fuzz::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
