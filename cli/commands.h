// The subcommands that talk to a server. Results go to stdout, and notes to stderr.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/command_line.h"
#include "cli/inputs.h"
#include "kernelserve/client/options.h"

namespace kernelserve::cli {

struct BenchFlags {
  uint32_t warmups = 3;
  uint32_t samples = 20;
  bool warm_cache = false;
  uint64_t seed = 0;

  std::vector<std::string> sweeps;
  bool all_kernels = false;
  bool all_configs = false;

  bool no_check = false;
  std::vector<std::string> plugins;  // For their references.
  bool no_roofline = false;
  double peak_tflops = 0;  // 0 has it measured.
  double peak_gbps = 0;

  std::string csv;
  std::string svg;
};

// The flags of every such subcommand; each one registers those that it reads.
struct Flags {
  std::string server = "127.0.0.1:50051";
  double timeout_seconds = 0;  // 0 means none.
  client::ClientOptions connection;
  std::string session;  // One to join.
  bool json = false;

  std::string op;
  InputArguments inputs;
  std::vector<std::string> attrs;
  std::string kernel;
  std::vector<std::string> extra_outputs;
  std::string out;
  std::string space = "heuristic";
  client::CallOptions call;

  BenchFlags bench;
};

// Their flags store into `flags`. `bench` is a program of its own, which replaces its `run`.
std::vector<Subcommand> ClientSubcommands(Flags& flags);
Subcommand BenchSubcommand(Flags& flags);

Status RunCommand(const Flags& flags);
Status OpsCommand(const Flags& flags);
Status ModelsCommand(const Flags& flags);
Status ProgramsCommand(const Flags& flags);
Status PreloadedCommand(const Flags& flags);
Status StatusCommand(const Flags& flags);
Status HealthCommand(const Flags& flags);

}  // namespace kernelserve::cli
