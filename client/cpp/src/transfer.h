// Moves a resident tensor's bytes in chunks, on several connections at once.
#pragma once

#include <span>
#include <string>

#include "client/cpp/src/resident.h"

namespace kernelserve::client::internal {

Status WriteBytes(Connection& connection, const std::string& handle, const HostTensor& tensor,
                  const Scope& scope);

// `destination` has the tensor's size.
Status ReadBytes(Connection& connection, const std::string& handle, std::span<char> destination,
                 const Scope& scope);

}  // namespace kernelserve::client::internal
