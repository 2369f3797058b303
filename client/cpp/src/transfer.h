// Moves a resident tensor's bytes in chunks, on several connections at once.
#pragma once

#include <span>
#include <string>

#include "client/cpp/src/resident.h"

namespace kernelserve::client::internal {

Status WriteBytes(Connection& connection, const std::string& handle, const HostTensor& tensor,
                  const CallContext& context);

// Reads one whole version of the tensor. `destination` has the tensor's size.
Status ReadBytes(Connection& connection, const std::string& handle, std::span<char> destination,
                 const CallContext& context);

}  // namespace kernelserve::client::internal
