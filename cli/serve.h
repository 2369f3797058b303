// `kernelserve serve` and its flags. docs/serve.md is the manual.
#pragma once

#include <string>
#include <vector>

#include "cli/flag.h"
#include "server/serve.h"

namespace kernelserve::cli {

struct ServeFlags {
  ServeOptions options;
  std::vector<std::string> preload = {};  // Each is PATH or PREFIX=PATH.
};

// Its flags store into `flags`.
Subcommand ServeSubcommand(ServeFlags& flags);

// Returns the exit status.
int ServeCommand(ServeFlags flags, char** argv);

}  // namespace kernelserve::cli
