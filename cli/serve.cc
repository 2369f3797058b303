#include "cli/serve.h"

#include "cli/preload.h"

namespace kernelserve::cli {
namespace {

constexpr const char* kServeFooter =
    R"(A SIZE is like 512MiB, 8GiB or 8g. Each flag is also an environment variable:
--host-bytes is KERNELSERVE_HOST_BYTES. A flag wins over its variable.)";

FlagList ListenerFlags(ServeOptions& options) {
  rpc::RpcOptions& network = options.network;
  rpc::SecurityOptions& security = network.security;
  return {
      TextFlag("--listen", "HOST:PORT", network.listen,
               "For gRPC; port 0 picks a free one, and 'off' leaves only the socket"),
      TextFlag("--metrics-listen", "HOST:PORT", options.metrics_listen,
               "For /metrics; 'off' serves none"),
      TextFlag("--socket", "PATH", network.socket, "A Unix socket, whose callers may share memory"),
      ModeFlag("--socket-mode", network.socket_mode, "The socket's file mode"),
      SwitchFlag("--share-over-network", network.share_over_network,
                 "Let every caller use shared memory"),
      TextFlag("--tls-cert", "FILE", security.tls_cert, "The server's certificate chain, as PEM"),
      TextFlag("--tls-key", "FILE", security.tls_key, "Its private key"),
      TextFlag("--tls-client-ca", "FILE", security.tls_client_ca,
               "Callers must show a certificate that this CA signed"),
      TextFlag("--tokens", "FILE", security.tokens,
               "Callers must show a token from this file of NAME TOKEN lines"),
      SwitchFlag("--insecure", options.insecure, "Listen beyond loopback without authentication")};
}

FlagList LimitFlags(ServeOptions& options) {
  engine::Limits& limits = options.limits;
  return {SizeFlag("--device-bytes", limits.device_bytes,
                   "For tensors and running requests; by default most of what is free"),
          SizeFlag("--host-bytes", limits.host_bytes, "For requests, replies and gRPC's buffers"),
          SizeFlag("--session-bytes", limits.session_bytes,
                   "For one session's tensors; by default all of --device-bytes"),
          SizeFlag("--shared-bytes", limits.shared_bytes, "For all mapped shared regions"),
          IntegerFlag("--streams", options.streams, "Requests that run on the device at once"),
          IntegerFlag("--rpc-threads", options.network.threads,
                      "Threads for the network; 0 means half of the cores, from 2 to 8"),
          IntegerFlag("--max-connections", options.network.connections,
                      "Over TCP; more are closed at once"),
          SecondsFlag("--request-seconds", limits.request_seconds,
                      "Refuse a request that is estimated to take longer"),
          SecondsFlag("--watchdog-seconds", limits.watchdog_seconds,
                      "A request this far past its allowance has hung; 0 means never"),
          SecondsFlag("--session-idle-seconds", limits.session_idle_seconds,
                      "End a session that has made no call for this long"),
          SecondsFlag("--stall-seconds", options.network.stall_seconds,
                      "Drop a transfer that has made no progress for this long"),
          SecondsFlag("--drain-seconds", options.drain_seconds,
                      "After a signal, report not ready but take calls for this long"),
          SecondsFlag("--shutdown-seconds", options.shutdown_seconds,
                      "How long accepted calls then have to finish")};
}

FlagList AllServeFlags(ServeFlags& flags) {
  ServeOptions& options = flags.options;
  FlagList all = Joined(
      {{TextFlag("--device", "LIST", options.device,
                 "auto, cpu, cuda:N, hip:N, several with commas, or all"),
        IntegerFlag("--max-restarts", options.max_restarts,
                    "Give up on a device after this many restarts in a row"),
        ListFlag("--plugin", "FILE", options.plugins,
                 "A shared library with more operators or kernels"),
        ListFlag("--models", "DIR", options.models,
                 "A folder of the folders that program.save writes, each served under its name"),
        ListFlag("--preload", "PATH", flags.preload,
                 "A .safetensors or .npz file, or a checkpoint's folder or index.json, whose "
                 "tensors every client can use by name. PREFIX=PATH prefixes the names")},
       ListenerFlags(options),
       LimitFlags(options),
       {TextFlag("--ready-file", "FILE", options.ready_file,
                 "Appears once the server is serving, with its addresses as JSON"),
        ChoiceFlag("--log-format", options.log_format,
                   {{"text", LogFormat::kText}, {"json", LogFormat::kJson}},
                   "Of the log on stderr"),
        ChoiceFlag("--log-calls", options.log_calls,
                   {{"none", LoggedCalls::kNone},
                    {"errors", LoggedCalls::kErrors},
                    {"all", LoggedCalls::kAll}},
                   "The calls that get a line in the log")}});
  for (Flag& flag : all) flag.has_variable = true;
  return all;
}

int ServeCommand(ServeFlags flags, char** argv) {
  ServeOptions& options = flags.options;
  if (options.network.listen == "off") options.network.listen.clear();
  if (options.metrics_listen == "off") options.metrics_listen.clear();
  if (!flags.preload.empty()) options.open_preloads = [&] { return OpenPreloads(flags.preload); };
  return Serve(options, argv);
}

}  // namespace

Subcommand ServeSubcommand(ServeFlags& flags, char** argv) {
  return {"serve", "Serve until SIGTERM or SIGINT", AllServeFlags(flags),
          [&flags, argv] { return ServeCommand(flags, argv); }, kServeFooter};
}

}  // namespace kernelserve::cli
