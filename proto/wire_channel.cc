#include "proto/wire_channel.h"

#include <grpcpp/server_builder.h>
#include <grpcpp/support/channel_arguments.h>
#include <malloc.h>

#include <array>
#include <climits>
#include <utility>

namespace kernelserve::wire {
namespace {

// The probing of bandwidth stays on: nothing else widens a connection's window beyond 64 KiB.
constexpr auto kSharedSettings = std::to_array<std::pair<const char*, int>>({
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},  // Nothing reads its counters.
});

}  // namespace

void TuneChannel(grpc::ChannelArguments& arguments) {
  for (const auto& [key, value] : kSharedSettings) arguments.SetInt(key, value);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * kPingIntervalMs);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A restarted server is found again within a second.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetMaxReceiveMessageSize(-1);
}

void TuneServer(grpc::ServerBuilder& builder) {
  for (const auto& [key, value] : kSharedSettings) builder.AddChannelArgument(key, value);
  // The server sends no keep-alive pings, because a paused client could not answer them, and would
  // lose its session with its connection. TCP's own keep-alive finds a host that has vanished.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingIntervalMs / 6);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 8192);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
}

void TuneAllocator() {
#ifdef __GLIBC__
  // NOLINTBEGIN(concurrency-mt-unsafe): each sets one word, under the allocator's lock.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
#endif
}

}  // namespace kernelserve::wire
