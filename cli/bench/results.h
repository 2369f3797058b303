// What `bench` has measured, and the forms in which it gives that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/roofline.h"
#include "cli/bench/sweep.h"

namespace kernelserve::cli {

// One variant at one point.
struct Measurement {
  enum class Outcome : uint8_t { kOk, kUnchecked, kWrong, kDeclined, kFailed };

  std::string_view outcome_name() const;
  // "gemm.sm90:CONFIG" if that was asked for, and "gemm.sm90 (CONFIG)" if the kernel chose it.
  std::string kernel_name() const;
  // These two need a roofline.
  double share() const { return roof->roof_us / timing->median_us; }
  bool below_floor() const { return roof && timing->median_us < roof->floor_us; }

  size_t point = 0;
  std::string variant;
  Outcome outcome = Outcome::kUnchecked;
  std::string message = {};
  std::optional<client::BenchmarkResult> timing = std::nullopt;
  std::optional<RooflineShare> roof = std::nullopt;
};

struct BenchResults {
  std::string op;
  client::DeviceDescription device;
  Sweep sweep;
  bool is_sweep = false;  // Otherwise there is one measurement, which has a timing.
  std::optional<Roofline> roofline = std::nullopt;
  std::vector<Measurement> measurements = {};
};

std::string BenchText(const BenchResults& results);
std::string BenchJson(const BenchResults& results);
std::string BenchCsv(const BenchResults& results);
std::string BenchSvg(const BenchResults& results);

}  // namespace kernelserve::cli
