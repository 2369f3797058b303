// Every subcommand's flags. docs/cli.md is the manual.
#pragma once

#include <vector>

#include "cli/commands.h"
#include "cli/flag.h"
#include "server/serve.h"

namespace kernelserve::cli {

// The flags store into `options` and `flags`.
std::vector<Subcommand> Subcommands(ServeOptions& options, Flags& flags);

}  // namespace kernelserve::cli
