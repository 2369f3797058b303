// How the command ends.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "kernelserve/status.h"

namespace kernelserve::cli {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2, kUnreachable = 3 };

// Prints the error, if there is one.
ExitStatus Report(const Status& status, bool json);
// For an error that comes before the flags are parsed.
bool AsksForJson(std::span<char* const> arguments);

// Calls `main`, and reports an exception as a failure.
int CatchingExceptions(const std::function<int()>& main);

}  // namespace kernelserve::cli
