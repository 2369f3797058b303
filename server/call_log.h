// A line in the log for each answered call.
#pragma once

#include <functional>

#include "server/serve.h"

namespace kernelserve {

// For RpcOptions::on_answer. Null for LoggedCalls::kNone.
std::function<void(const rpc::CallRecord&)> CallLogger(LoggedCalls which);

}  // namespace kernelserve
