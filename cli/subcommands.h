// The flags of the subcommands that talk to a server. docs/cli.md is the manual.
#pragma once

#include <vector>

#include "cli/commands.h"
#include "cli/flag.h"

namespace kernelserve::cli {

// Their flags store into `flags`.
std::vector<Subcommand> ClientSubcommands(Flags& flags);
// `bench` is a program of its own.
Subcommand BenchSubcommand(Flags& flags);

}  // namespace kernelserve::cli
