// The `kernelserve` command: what runs, and its exit status. docs/cli.md is the manual.
#pragma once

#include "server/serve.h"

namespace kernelserve::cli {

// The flags of `serve` are applied on top of `options`.
int Main(int argc, char** argv, ServeOptions options = {});

}  // namespace kernelserve::cli
