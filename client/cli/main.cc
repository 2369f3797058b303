// The `kernelserve` command: its flags and its exit status. docs/cli.md is the manual.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cctype>
#include <iostream>

#include "client/cli/arguments.h"
#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "kernels/harness/selftest.h"
#include "server/serve.h"

namespace kernelserve::cli {
namespace {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2, kUnreachable = 3 };

constexpr const char* kRunExamples = R"(Examples:
  kernelserve run gemm a=a.npy b=b.npy --attr trans_b=true --out result.npz
  kernelserve run grouped_gemm x=x.npy w=moe.safetensors:up split_sizes=3,0,5 --out y.npy
  kernelserve run trimul x=x.npy --inputs model.safetensors --prefix blocks.0.tri --out y.npz)";

constexpr const char* kBenchExamples =
    R"(A SPEC is DTYPE[SHAPE][:normal|uniform|cauchy|binary[:SCALE[:OFFSET]]], made on the device.

Examples:
  kernelserve bench gemm 'a=bf16[4096,4096]' 'b=bf16[4096,4096]'
  kernelserve bench grouped_gemm 'x=bf16[96,512]' 'w=bf16[3,256,512]' split_sizes=32,0,64)";

// "--host-bytes" may also be set as KERNELSERVE_HOST_BYTES.
std::string VariableFor(const std::string& flag) {
  std::string variable = "KERNELSERVE_" + flag.substr(2);
  std::ranges::transform(variable, variable.begin(),
                         [](unsigned char c) { return c == '-' ? '_' : std::toupper(c); });
  return variable;
}

template <typename Value>
void AddSetting(CLI::App& command, const std::string& flag, Value& value, const std::string& type,
                const std::string& help) {
  command.add_option(flag, value, help)
      ->type_name(type)
      ->capture_default_str()
      ->envname(VariableFor(flag));
}

// Not a CLI11 validator: some releases ignore a variable that fails one.
template <typename Value>
CLI::Option* AddParsed(CLI::App& command, const std::string& flag, Value& value,
                       Result<Value> (*parse)(std::string_view), const std::string& help) {
  const auto store = [flag, &value, parse](const std::string& text) {
    const Result<Value> parsed = parse(text);
    if (!parsed.ok()) throw CLI::ValidationError(flag, parsed.status().message());
    value = *parsed;
  };
  return command.add_option_function<std::string>(flag, store, help)->envname(VariableFor(flag));
}

void AddSize(CLI::App& command, const std::string& flag, int64_t& bytes, const std::string& help) {
  AddParsed(command, flag, bytes, ParseSize, help)
      ->type_name("SIZE")
      ->default_str(bytes == 0 ? "" : FormatSize(static_cast<double>(bytes)));
}

void AddSeconds(CLI::App& command, const std::string& flag, double& seconds,
                const std::string& help) {
  AddParsed(command, flag, seconds, ParseSeconds, help)
      ->type_name("SECONDS")
      ->default_str(StrCat(seconds));
}

CLI::Option* AddList(CLI::App& command, const std::string& flag, std::vector<std::string>& values,
                     const std::string& type, const std::string& help) {
  // One value each time, so that the inputs may follow it.
  return command.add_option(flag, values, help + "; may be repeated")
      ->type_name(type)
      ->allow_extra_args(false);
}

void AddServe(CLI::App& app, ServeOptions& options, Flags& flags) {
  CLI::App& serve = *app.add_subcommand("serve", "Serve one device until SIGTERM or SIGINT");
  AddSetting(serve, "--listen", options.listen, "HOST:PORT", "For gRPC; port 0 picks a free one");
  AddSetting(serve, "--metrics-listen", options.metrics_listen, "HOST:PORT",
             "For /metrics; 'off' serves none");
  AddSetting(serve, "--device", options.device, "NAME", "auto, cpu, cuda:N or hip:N");
  AddSetting(serve, "--ready-file", options.ready_file, "FILE",
             "Appears once the server is serving, with its addresses as JSON");
  AddList(serve, "--preload", flags.preload, "FILE",
          "A .safetensors or .npz file whose tensors every client can use by name")
      ->envname(VariableFor("--preload"));
  AddSize(serve, "--device-bytes", options.device_bytes,
          "For tensors and running requests; by default most of what is free");
  AddSize(serve, "--host-bytes", options.host_bytes, "For waiting requests and replies");
  AddSize(serve, "--session-bytes", options.session_bytes,
          "For one session's tensors; by default all of --device-bytes");
  AddSetting(serve, "--streams", options.streams, "N", "Requests that run on the device at once");
  AddSetting(serve, "--rpc-threads", options.rpc_threads, "N",
             "Threads for the network; 0 means half of the cores, from 2 to 8");
  AddSeconds(serve, "--request-seconds", options.request_seconds,
             "Refuse a request that is estimated to take longer");
  AddSeconds(serve, "--session-idle-seconds", options.session_idle_seconds,
             "End a session that has made no call for this long");
  AddSeconds(serve, "--stall-seconds", options.stall_seconds,
             "Drop a transfer that has made no progress for this long");
  AddSeconds(serve, "--shutdown-seconds", options.shutdown_seconds,
             "How long accepted calls have to finish after a signal");
  serve.footer("A SIZE is like 512MiB, 8GiB or 8g.");
}

CLI::App& AddClientCommand(CLI::App& app, const std::string& name, const std::string& help,
                           Flags& flags) {
  CLI::App& command = *app.add_subcommand(name, help);
  AddSetting(command, "--server", flags.server, "HOST:PORT", "The server");
  AddSeconds(command, "--timeout", flags.timeout_seconds, "For each call; 0 means no limit");
  command.add_flag("--json", flags.json, "Print one JSON document, for an error too");
  return command;
}

void AddOperatorFlags(CLI::App& command, const std::string& sources, Flags& flags) {
  command.add_option("OPERATOR", flags.op, "As `kernelserve ops` lists it")
      ->required()
      ->type_name("");
  command.add_option("INPUT", flags.inputs.named, sources)->type_name("");
  AddList(command, "--inputs", flags.inputs.archives, "FILE",
          "A .npz or .safetensors file with inputs under their names, or @PREFIX for preloaded "
          "tensors");
  command.add_option("--prefix", flags.inputs.prefix,
                     "What those names start with in a checkpoint");
  AddList(command, "--attr", flags.attrs, "NAME=VALUE", "An attribute");
  command.add_option("--kernel", flags.kernel, "Such as gemm.sm90, sm90 or sm90:CONFIG");
  command.add_option("--dtype", flags.inputs.dtype, "Cast floating files to f32, f16 or bf16");
  AddList(command, "--extra-output", flags.extra_outputs, "NAME",
          "An output that is computed only on request, such as lse");
}

void AddClientCommands(CLI::App& app, Flags& flags) {
  CLI::App& run = AddClientCommand(app, "run", "Run an operator on tensors from files", flags);
  AddOperatorFlags(run, "NAME=FILE, NAME=FILE:KEY, NAME=@PRELOADED or NAME=1,2,3", flags);
  run.add_option("--out", flags.out, "Save the outputs as .npy, .npz or .safetensors")
      ->type_name("FILE");
  run.footer(kRunExamples);

  CLI::App& bench = AddClientCommand(app, "bench", "Time an operator on a server's device", flags);
  AddOperatorFlags(bench, "NAME=SPEC, NAME=FILE, NAME=FILE:KEY, NAME=@PRELOADED or NAME=1,2,3",
                   flags);
  bench.add_option("--warmups", flags.warmups, "Untimed runs")->capture_default_str();
  bench.add_option("--samples", flags.samples, "Timed runs")->capture_default_str();
  bench.add_flag("--warm-cache", flags.warm_cache, "Do not evict the cache before each sample");
  bench.add_option("--seed", flags.seed, "For the random inputs")->capture_default_str();
  bench.footer(kBenchExamples);

  AddClientCommand(app, "ops", "List a server's operators, or describe one", flags)
      .add_option("OPERATOR", flags.op, "The one to describe")
      ->type_name("");
  AddClientCommand(app, "status", "Show a server's health, device, usage and limits", flags);
}

// CLI11 reads the variables of every subcommand, chosen or not. Those of the others would replace
// a flag that they share with the chosen one, or fail a command that has no use for them.
void IgnoreOtherVariables(CLI::App& app, std::string_view chosen) {
  const auto is_other = [&](const CLI::App* command) { return command->get_name() != chosen; };
  for (CLI::App* command : app.get_subcommands(is_other)) {
    for (CLI::Option* option : command->get_options()) option->envname("");
  }
}

Status Dispatch(const std::string& command, const Flags& flags, ServeOptions options) {
  if (command == "run") return RunCommand(flags);
  if (command == "bench") return BenchCommand(flags);
  if (command == "ops") return OpsCommand(flags);
  if (command == "status") return StatusCommand(flags);
  if (options.metrics_listen == "off") options.metrics_listen.clear();
  KS_ASSIGN_OR_RETURN(options.preload, OpenPreloads(flags.preload));
  return Serve(std::move(options));
}

int Report(const Status& status, bool json) {
  if (status.ok()) return std::cout.flush() ? kSuccess : kFailure;
  std::cerr << "kernelserve: " << status << '\n';
  if (json) std::cout << ErrorJson(status);
  if (status.code() == StatusCode::kUnavailable) return kUnreachable;
  return status.code() == StatusCode::kInvalidArgument ? kBadInput : kFailure;
}

int Main(int argc, char** argv) {
  // The selftest parses its own flags, as it is also a program of its own.
  if (argc > 1 && std::string_view(argv[1]) == "selftest") return SelftestMain(argc - 1, argv + 1);

  CLI::App app("Serves GPU kernels over gRPC, and runs them from files.", "kernelserve");
  app.set_version_flag("--version", "kernelserve " KERNELSERVE_VERSION, "Print the version");
  app.get_formatter()->column_width(36);
  app.require_subcommand(0, 1);
  ServeOptions options;
  Flags flags;
  AddServe(app, options, flags);
  AddClientCommands(app, flags);
  app.add_subcommand("selftest", "Check this machine's kernels against their references");
  app.footer("`kernelserve SUBCOMMAND --help` lists a subcommand's flags.");
  if (argc > 1) IgnoreOtherVariables(app, argv[1]);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return Report(InvalidArgument(error.what(), "; see --help"),
                  std::count(argv, argv + argc, std::string_view("--json")) > 0);
  }
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  if (chosen.empty() || chosen[0]->get_name() == "selftest") {
    std::cerr << app.help();
    return kBadInput;
  }
  const std::string& command = chosen[0]->get_name();
  const int status = Report(Dispatch(command, flags, options), flags.json);
  // A server that cannot listen has failed; it is not one that cannot be reached.
  return command == "serve" && status == kUnreachable ? kFailure : status;
}

}  // namespace
}  // namespace kernelserve::cli

int main(int argc, char** argv) {
  try {
    return kernelserve::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "kernelserve: " << error.what() << '\n';
    return kernelserve::cli::kFailure;
  }
}
