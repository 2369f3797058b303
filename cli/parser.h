// Reads the command line and the environment into the subcommands' flags.
#pragma once

#include <span>
#include <string>

#include "cli/flag.h"

namespace kernelserve::cli {

// The name of the chosen subcommand, whose flags have been set. It is empty if there is nothing
// more to do, as help or the version has been printed.
Result<std::string> ParseCommandLine(std::span<char* const> arguments,
                                     std::span<const Subcommand> commands);

}  // namespace kernelserve::cli
