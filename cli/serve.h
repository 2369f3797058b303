// `kernelserve serve` and its flags. docs/serve.md is the manual.
#pragma once

#include <string>
#include <vector>

#include "cli/command_line.h"
#include "server/serve.h"

namespace kernelserve::cli {

struct ServeFlags {
  ServeOptions options;
  std::vector<std::string> preload = {};  // Each is PATH or PREFIX=PATH.
};

// Its flags store into `flags`. Each worker is started with `argv`.
Subcommand ServeSubcommand(ServeFlags& flags, char** argv);

}  // namespace kernelserve::cli
