// The addresses that users write, and the servers that they stand for.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/client/options.h"
#include "kernelserve/status.h"

namespace kernelserve::client::internal {

struct Endpoint {
  std::string address;        // HOST:PORT or unix:PATH.
  bool tls = false;           // It was written with tls://.
  bool every_record = false;  // It stands for a replica at each of its DNS records.
  std::string name = {};      // For one such record, the NAME:PORT that gave it.
};

// A list with commas. Looks names up, to see which have several records.
Result<std::vector<Endpoint>> ParseAddresses(std::string_view list, const ClientOptions& options);

// The servers that an endpoint stands for now.
Result<std::vector<Endpoint>> Resolve(const Endpoint& endpoint, const ClientOptions& options);

// Whether gRPC may go through a proxy that the environment names.
bool MayBeProxied(const Endpoint& endpoint);

// The socket addresses of a HOST:PORT. There is at least one.
using HostRecords = std::shared_ptr<const addrinfo>;
Result<HostRecords> LookUpHost(const std::string& address);

// Empty unless the address is unix:PATH.
std::string_view SocketPath(std::string_view address);

}  // namespace kernelserve::client::internal
