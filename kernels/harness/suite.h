// What an operator gives the selftest: its cases and its reference.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/op.h"
#include "kernels/core/random.h"
#include "kernelserve/convert.h"

namespace kernelserve {

// An input's element as a function of its flat index. Called from many threads.
using Fill = std::function<double(int64_t index)>;

inline Fill Random(RandomFill fill) {
  return [fill](int64_t index) { return RandomValue(fill, index); };
}

inline Fill Values(std::vector<double> values) {
  return [values = std::move(values)](int64_t index) { return values[index]; };
}

struct CaseInput {
  std::string name;
  TensorSpec spec;
  Fill fill = nullptr;  // By default N(0,1), seeded by the case's and the input's names.
};

enum class Tier : uint8_t {
  kSmall,   // Fast enough for CI's CPU and for compute-sanitizer.
  kMedium,  // Several waves of a GPU. Run by default there; checked on sampled rows.
  kLarge,   // Gigabytes, and offsets past 2^31. Run on request; checked on sampled rows.
};

struct Case {
  std::string name;
  std::vector<CaseInput> inputs;
  Attrs attrs = {};
  std::vector<std::string> outputs = {};  // Outputs that are computed only on request.
  Tier tier = Tier::kSmall;
  // Kernels that fail the case by declining it, on a device where they run. Kernels of
  // kPortablePriority may never decline.
  std::vector<std::string> must_run = {};
  // When set, the call must fail as INVALID_ARGUMENT with this text in its message.
  std::string error = {};
  int repeats = 2;                                        // Runs that must agree bitwise.
  std::optional<int64_t> workspace_limit = std::nullopt;  // Plans must stay within it.
};

enum class Arithmetic : uint8_t {
  kExact,  // float64 throughout.
  kPlain,  // f32 sums, rounded to the input's dtype after each product, norm or activation.
};

// Asks for some rows of one result. A row is a run along the last axis.
struct ReferenceRequest {
  const Problem& problem;
  std::span<const void* const> inputs;  // On the host, in schema order, as before the launch.
  Arithmetic arithmetic;
  std::string result;             // An output, or an input that is changed in place.
  std::span<const int64_t> rows;  // Ascending.

  double Load(int input, int64_t index) const {
    return LoadElement(inputs[input], problem.input(input).dtype, index);
  }
};

// |got - reference| <= absolute + relative * |reference|, on every element.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct OpSuite {
  std::string op;
  std::function<std::vector<Case>()> cases;
  // The rows, one after another. Written apart from the kernels, and shares no code with them.
  // It is called once for each result and arithmetic, and spreads its own work over the threads.
  std::function<std::vector<double>(const ReferenceRequest&)> reference;
  // Where this gives a tolerance, it replaces the common accuracy rule.
  std::function<std::optional<Tolerance>(const Problem&)> tolerance = nullptr;
  // Replaces SampleRows, for a reference that is cheaper on rows that have something in common.
  // `effort` is the number of unrelated rows that the caller would pay for.
  std::function<std::vector<int64_t>(const Problem&, int64_t effort)> sample_rows = nullptr;
  // Whether a kernel sums a gradient in no fixed order, so that its last bits may differ between
  // runs. Forward results must always repeat.
  std::function<bool(std::string_view kernel, std::string_view result)> may_vary = nullptr;
};

// For a constant at namespace scope in the operator's cases.cc.
bool RegisterSuite(OpSuite suite) noexcept;
const std::vector<OpSuite>& Suites();
// NOT_FOUND for an operator without one.
Result<const OpSuite*> FindSuite(std::string_view op);

}  // namespace kernelserve
