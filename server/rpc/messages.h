// The protocol's messages to and from the engine's types.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/v1/program.pb.h"
#include "kernelserve/v1/run.pb.h"
#include "proto/wire.h"
#include "server/engine/plan/request.h"

namespace kernelserve::rpc {

inline constexpr size_t kMaxIdBytes = 1024;
Status CheckId(std::string_view id);
Status CheckReleaseKey(std::string_view key);

engine::HostBytes ToHostBytes(wire::Payload payload);
wire::BorrowedBytes Borrow(engine::PinnedBytes pinned);

Result<engine::Priority> ToEngine(v1::Priority priority);
engine::LoopOptions ToEngine(const v1::Loop& loop);

// These check what the engine's types cannot hold: unset choices and unknown enumerators.
// `message_bytes` is the size of the whole message.
Result<engine::RunRequest> ToEngine(const v1::RunRequest& request,
                                    std::vector<wire::Payload> payloads, size_t message_bytes,
                                    const engine::Limits& limits);
Result<engine::ProgramRequest> ToEngine(const v1::CreateProgramRequest& request,
                                        std::vector<wire::Payload> payloads, size_t message_bytes,
                                        const engine::Limits& limits);
Result<engine::BenchmarkRequest> ToEngine(const v1::BenchmarkRequest& request,
                                          std::vector<wire::Payload> payloads,
                                          size_t message_bytes);

v1::ResidentTensor ToProto(const engine::TensorInfo& info);
v1::BenchmarkResponse ToProto(const engine::BenchmarkResult& result);
// Fills the steps, the outputs and the timing, and returns the payloads that they refer to.
std::vector<wire::BorrowedBytes> ToProto(const engine::RunResult& result,
                                         v1::RunResponse& response);

}  // namespace kernelserve::rpc
