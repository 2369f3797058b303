// The KServe v2 service. docs/kserve.md is its manual.
#pragma once

#include <vector>

#include "server/rpc/methods.h"

namespace kernelserve::rpc::kserve {

inline constexpr const char* kServiceName = "inference.GRPCInferenceService";

// They share one set of model statistics, which starts at zero.
std::vector<Method> Methods();

}  // namespace kernelserve::rpc::kserve
