// Requests to run or time operators, and their results.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernelserve/attrs.h"
#include "kernelserve/client/region.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::client {

template <typename T>
using ByName = std::map<std::string, T, std::less<>>;

// An output of an earlier step of the same request. It never leaves the device.
struct FromStep {
  uint32_t step = 0;        // Counted from 0.
  std::string output = {};  // The operator's first output when empty.
};

// A tensor that every replica has from `serve --preload`.
struct Preloaded {
  std::string name;
};

// In a program's step: what each call binds to this name.
struct ProgramInput {
  std::string name;
};

// A Tensor is sent straight from its memory. A TensorView is copied as it is sent, so its memory
// is free again when the call returns, however the call ends.
using Input = std::variant<Tensor, TensorView, ResidentTensor, FromStep, Weights, Preloaded,
                           RegionTensor, ProgramInput>;

// In Step::outputs, stands for every output that the operator gives without being asked.
inline constexpr const char* kDefaultOutputs = "";

struct Step {
  std::string op;
  ByName<Input> inputs = {};
  Attrs attrs = {};
  // "gemm.sm90", "sm90" or "sm90:CONFIG". When empty, the server chooses.
  std::string kernel = {};
  // What to get back. When this and `into` are empty: the default outputs if this step is the
  // last or has `keep`, and otherwise nothing.
  std::vector<std::string> outputs = {};
  // The outputs stay on the server, and come back in StepResult::kept.
  bool keep = false;
  // Outputs to write to shared memory. They come back in StepResult::shared.
  ByName<RegionRange> into = {};
  // "full" times the candidate kernels once for each problem. When empty, "heuristic".
  std::string space = {};
  // Errors and results name the step by this, beside its number.
  std::string label = {};
};

struct LaunchTime {
  std::string name;
  double us = 0;
};

// Device clock ticks in one part of a kernel, summed over the warpgroups that compute.
struct SectionTicks {
  std::string name;
  uint64_t ticks = 0;
};

struct StepResult {
  std::string op;
  std::string kernel;
  std::string config;  // The kernel's variant, for kernels that have several.
  double kernel_us = 0;
  double tflops = 0;
  double gbps = 0;
  ByName<Tensor> outputs;
  ByName<ResidentTensor> kept;
  ByName<RegionTensor> shared;
  std::vector<LaunchTime> launches;    // In order, if the call asked for a profile.
  uint32_t candidates_timed = 0;       // For the space "full"; 0 when the winner was known.
  std::vector<SectionTicks> sections;  // For a profile, from a server built for profiling.
  std::string label;
};

// As the server saw the request. The phases add up to at most the total.
struct Timing {
  double queue_us = 0;
  double upload_us = 0;
  double kernel_us = 0;
  double download_us = 0;
  double total_us = 0;
  bool overlapped = false;  // Other work was on the device meanwhile.
  // For a program with a batch axis: the calls that ran as one, this one included, and their rows.
  int64_t batch_calls = 0;
  int64_t batch_rows = 0;
};

// As the client saw it. Upload and download count the tensors that were too large to travel
// inside the request or the reply; the total is the whole call.
struct Transfer {
  int64_t upload_bytes = 0;
  double upload_us = 0;
  int64_t download_bytes = 0;
  double download_us = 0;
  double total_us = 0;
};

struct RunResult {
  // For a program's call, only with `profile` or `list_steps`, and without their outputs.
  std::vector<StepResult> steps;
  std::string device;  // "cpu" or "cuda:0".
  Timing timing;
  Transfer transfer;
  std::string replica;  // The address of the server that ran it.
  // A program's call has its outputs here, by the program's names for them.
  std::optional<StepResult> program = std::nullopt;
  bool replayed = false;  // The program's steps were launched together, as a CUDA or HIP graph.
  uint64_t round = 0;     // In a loop, counted from 0.

  // Of the last step, or of the program. A name that was not returned throws std::out_of_range.
  const StepResult& last() const { return program ? *program : steps.back(); }
  const std::string& kernel() const { return last().kernel; }
  const Tensor& output(const std::string& name = "out") const { return last().outputs.at(name); }
  const ResidentTensor& kept(const std::string& name = "out") const { return last().kept.at(name); }
  const RegionTensor& shared(const std::string& name = "out") const {
    return last().shared.at(name);
  }
};

// The numbers are those of the protocol's Distribution.
enum class Distribution : uint8_t { kNormal = 0, kUniform = 1, kCauchy = 2, kBinary = 3 };

// Made on the device: each element is offset + scale * a random draw.
struct RandomTensor {
  TensorSpec spec;
  Distribution distribution = Distribution::kNormal;
  double scale = 1;
  double offset = 0;
};

using BenchmarkInput = std::variant<RandomTensor, Tensor, ResidentTensor>;

struct BenchmarkRequest {
  std::string op;
  ByName<BenchmarkInput> inputs = {};
  Attrs attrs = {};
  std::string kernel = {};
  std::vector<std::string> outputs = {};  // Those that are computed only on request.
  uint32_t warmups = 3;
  uint32_t samples = 20;
  bool warm_cache = false;  // Leaves out the eviction of the device's cache before each sample.
  uint64_t seed = 0;
};

struct BenchmarkResult {
  std::string kernel;
  std::string config;
  std::string device;
  std::vector<double> samples_us;  // In the order taken.
  double median_us = 0;
  double tflops = 0;  // At the median.
  double gbps = 0;
  double flops = 0;  // Of one run.
  double bytes = 0;
  uint64_t workspace_bytes = 0;
};

}  // namespace kernelserve::client
