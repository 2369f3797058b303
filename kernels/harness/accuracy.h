// Judges results against an operator's reference, by the rule in docs/operators.md.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/harness/host_call.h"

namespace kernelserve {

inline constexpr int64_t kAllRows = 0;
inline constexpr int64_t kDefaultSampledRows = 64;

// What some rows of one result must hold.
struct Expected {
  ResultDef result;
  std::vector<int64_t> rows;   // Ascending.
  std::vector<double> values;  // Those rows, one after another.
  Tolerance tolerance;
};

// One for each of ResultsOf(call.problem).
Result<std::vector<Expected>> ComputeExpected(const OpSuite& suite, const HostCall& call,
                                              int64_t sampled_rows);

struct Verdict {
  std::string failure;        // Names the worst element and counts the bad ones; empty for a pass.
  double tolerance_used = 0;  // The largest error, as a share of what was allowed.
};

// `rows` holds the expected rows one after another, in the result's dtype.
Verdict Judge(const Expected& expected, const void* rows);

// Checks whole results that were computed elsewhere, as by a server. Every result of the call
// must be there. The error says what is wrong and where.
Status CheckResults(const HostCall& call, const NamedViews& results,
                    int64_t sampled_rows = kAllRows);

}  // namespace kernelserve
