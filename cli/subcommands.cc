// The flags of the subcommands that talk to a server. docs/cli.md is the manual.
#include "cli/commands.h"

namespace kernelserve::cli {
namespace {

constexpr const char* kRunExamples = R"(Examples:
  kernelserve run gemm a=a.npy b=b.npy --attr trans_b=true --out result.npz
  kernelserve run grouped_gemm x=x.npy w=moe.safetensors:up split_sizes=3,0,5 --out y.npy
  kernelserve run trimul x=x.npy --inputs model.safetensors --prefix blocks.0.tri --out y.npz
  kernelserve run my_model x=x.npy --out y.npy)";

constexpr const char* kBenchExamples =
    R"(A SPEC is DTYPE[SHAPE][:normal|uniform|cauchy|binary[:SCALE[:OFFSET]]].
VALUES are like 256,384 or f16,bf16; 256..4096 doubles. --kernel may be a list with commas.

Examples:
  kernelserve bench gemm 'a=bf16[4096,4096]' 'b=bf16[4096,4096]'
  kernelserve bench gemm 'a=bf16[N,N]' 'b=bf16[N,N]' --sweep N=256..8192 --all-kernels --svg gemm.svg
  kernelserve bench grouped_gemm 'x=bf16[96,512]' 'w=bf16[3,256,512]' split_sizes=32,0,64)";

// The client reads its credentials' variables itself. A token has no flag, as `ps` would show it.
FlagList ClientFlags(Flags& flags) {
  client::ClientOptions& connection = flags.connection;
  return {TextFlag("--server", "ADDRESS", flags.server, "HOST:PORT, tls://HOST:PORT or unix:PATH")
              .WithVariable(),
          SecondsFlag("--timeout", flags.timeout_seconds,
                      "For each call; 0 means no limit, or 5 for status and health")
              .WithVariable(),
          TextFlag("--token-file", "FILE", connection.token_file, "Holds a bearer token"),
          TextFlag("--tls-ca", "FILE", connection.tls_ca, "Use TLS, and trust this CA"),
          TextFlag("--client-cert", "FILE", connection.client_cert, "For mutual TLS"),
          TextFlag("--client-key", "FILE", connection.client_key, "Its private key"),
          SwitchFlag("--json", flags.json, "Print one JSON document, for an error too")};
}

Flag SessionFlag(Flags& flags) {
  return TextFlag("--session", "NAME", flags.session, "Join this session, to use its programs")
      .WithVariable();
}

FlagList OperatorFlags(Flags& flags, const std::string& names, const std::string& sources) {
  return {
      TextFlag("OPERATOR", "", flags.op, names).Required(),
      ListFlag("INPUT", "", flags.inputs.named, sources),
      ListFlag("--inputs", "FILE", flags.inputs.archives,
               "A .npz or .safetensors file, or a checkpoint's folder or index.json, with "
               "inputs under their names; or @PREFIX for preloaded tensors"),
      TextFlag("--prefix", "TEXT", flags.inputs.prefix,
               "What those names start with in a checkpoint"),
      ListFlag("--attr", "NAME=VALUE", flags.attrs, "An attribute"),
      TextFlag("--kernel", "NAME", flags.kernel, "Such as gemm.sm90, sm90 or sm90:CONFIG"),
      TextFlag("--dtype", "DTYPE", flags.inputs.dtype, "Cast floating files to f32, f16 or bf16"),
      ListFlag("--extra-output", "NAME", flags.extra_outputs,
               "An output that is computed only on request, such as lse")};
}

FlagList RunFlags(Flags& flags) {
  using client::Priority;
  return Joined(
      {OperatorFlags(flags, "As `kernelserve ops`, `models` or `programs` lists it",
                     "NAME=FILE, NAME=FILE:KEY, NAME=@PRELOADED or NAME=1,2,3"),
       {TextFlag("--out", "FILE", flags.out, "Save the outputs as .npy, .npz or .safetensors"),
        ChoiceFlag("--space", flags.space, {{"heuristic", "heuristic"}, {"full", "full"}},
                   "'full' has the server time its candidates, once for each problem"),
        ChoiceFlag(
            "--priority", flags.call.priority,
            {{"low", Priority::kLow}, {"normal", Priority::kNormal}, {"high", Priority::kHigh}},
            "Among the requests that wait"),
        SwitchFlag("--profile", flags.call.profile, "Show the time of each launch"),
        TextFlag("--request-id", "TEXT", flags.call.request_id, "For the server's log"),
        SessionFlag(flags)},
       ClientFlags(flags)});
}

FlagList BenchmarkFlags(Flags& flags) {
  BenchFlags& bench = flags.bench;
  return Joined(
      {OperatorFlags(flags, "As `kernelserve ops` lists it",
                     "NAME=SPEC, NAME=FILE, NAME=FILE:KEY, NAME=@PRELOADED or NAME=1,2,3"),
       {ListFlag("--sweep", "NAME=VALUES", bench.sweeps,
                 "Values for a name in the inputs or attributes"),
        SwitchFlag("--all-kernels", bench.all_kernels, "Time each of the operator's kernels"),
        SwitchFlag("--all-configs", bench.all_configs, "And each of their configurations"),
        IntegerFlag("--warmups", bench.warmups, "Untimed runs"),
        IntegerFlag("--samples", bench.samples, "Timed runs"),
        SwitchFlag("--warm-cache", bench.warm_cache, "Do not evict the cache before each sample"),
        IntegerFlag("--seed", bench.seed, "For the random inputs"),
        SwitchFlag("--no-check", bench.no_check,
                   "Do not check results; inputs are then made on the device"),
        ListFlag("--plugin", "FILE", bench.plugins, "A plug-in whose reference checks its operator")
            .WithVariable(),
        SwitchFlag("--no-roofline", bench.no_roofline, "Do not measure the device's peaks"),
        RateFlag("--peak-tflops", bench.peak_tflops,
                 "The device's limit, in place of a measured one"),
        RateFlag("--peak-gbps", bench.peak_gbps, "The same for its memory"),
        TextFlag("--csv", "FILE", bench.csv, "Save the results as a table"),
        TextFlag("--svg", "FILE", bench.svg, "Save them as a plot")},
       ClientFlags(flags)});
}

}  // namespace

std::vector<Subcommand> ClientSubcommands(Flags& flags) {
  const auto calling = [&flags](Status (*command)(const Flags&)) {
    return [&flags, command]() -> Result<int> {
      KS_RETURN_IF_ERROR(command(flags));
      return kSuccess;
    };
  };
  return {
      {"run", "Run an operator or a model on tensors from files", RunFlags(flags),
       calling(RunCommand), kRunExamples},
      {"ops", "List a server's operators, or describe one",
       Joined({ClientFlags(flags), {TextFlag("OPERATOR", "", flags.op, "The one to describe")}}),
       calling(OpsCommand)},
      {"models", "List a server's models", ClientFlags(flags), calling(ModelsCommand)},
      {"programs", "List a session's programs", Joined({ClientFlags(flags), {SessionFlag(flags)}}),
       calling(ProgramsCommand)},
      {"preloaded", "List a server's preloaded tensors",
       Joined(
           {ClientFlags(flags),
            {TextFlag("PREFIX", "", flags.inputs.prefix, "Only those whose names start with it")}}),
       calling(PreloadedCommand)},
      {"status", "Show a server's health, device, usage and limits", ClientFlags(flags),
       calling(StatusCommand)},
      {"health", "Exit with 0 if a server is serving, and else with 3", ClientFlags(flags),
       calling(HealthCommand)}};
}

Subcommand BenchSubcommand(Flags& flags) {
  return {"bench", "Time and check an operator on a server's device", BenchmarkFlags(flags),
          [] { return InvalidArgument("bench must be the first argument"); }, kBenchExamples};
}

}  // namespace kernelserve::cli
