#include "server/call_log.h"

namespace kernelserve {
namespace {

// Listing a name is how a client asks whether the server has it, so "no" is an answer.
bool HasFailed(const rpc::CallRecord& call) {
  const bool answers_no = call.rpc == "ListTensors" && call.status.code() == StatusCode::kNotFound;
  return !call.status.ok() && !answers_no;
}

void LogCall(const rpc::CallRecord& call) {
  const bool our_fault = call.status.code() == StatusCode::kInternal;
  const LogLevel failure = our_fault ? LogLevel::kError : LogLevel::kWarning;
  LogBulk(HasFailed(call) ? failure : LogLevel::kInfo, "call", "call",
          {{"rpc", call.rpc},
           {"op", call.op},
           {"code", StatusCodeName(call.status.code())},
           {"seconds", call.seconds},
           {"request_id", call.request_id},
           {"trace_id", call.trace_id},
           {"span_id", call.span_id},
           {"identity", call.identity},
           {"peer", call.peer},
           {"error", call.status.message()}});
}

}  // namespace

std::function<void(const rpc::CallRecord&)> CallLogger(LoggedCalls which) {
  if (which == LoggedCalls::kNone) return nullptr;
  return [which](const rpc::CallRecord& call) {
    if (which == LoggedCalls::kAll || HasFailed(call)) LogCall(call);
  };
}

}  // namespace kernelserve
