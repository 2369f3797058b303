#include "cli/exit_status.h"

#include <algorithm>
#include <iostream>

#include "cli/report.h"

namespace kernelserve::cli {

ExitStatus Report(const Status& status, bool json) {
  if (status.ok()) return std::cout.flush() ? kSuccess : kFailure;
  std::cerr << "kernelserve: " << status << '\n';
  if (json) std::cout << FailureJson(status);
  if (status.code() == StatusCode::kUnavailable) return kUnreachable;
  return status.code() == StatusCode::kInvalidArgument ? kBadInput : kFailure;
}

bool AsksForJson(std::span<char* const> arguments) {
  return std::ranges::count(arguments, std::string_view("--json")) > 0;
}

int CatchingExceptions(const std::function<int()>& main) {
  try {
    return main();
  } catch (const std::exception& error) {
    std::cerr << "kernelserve: " << error.what() << '\n';
    return kFailure;
  }
}

}  // namespace kernelserve::cli
