#include "client/cpp/src/endpoint.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "client/cpp/src/credentials.h"

namespace kernelserve::client::internal {
namespace {

constexpr const char* kUnix = "unix:";

bool IsHostAndPort(std::string_view address) {
  const size_t colon = address.rfind(':');
  if (colon == 0 || colon == std::string_view::npos) return false;
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(address.begin() + colon + 1, address.end(), port);
  return error == std::errc() && end == address.end() && IsPrintableWord(address) &&
         address.find('/') == std::string_view::npos;
}

Result<Endpoint> Parse(const std::string& written) {
  absl::string_view rest = written;
  if (absl::ConsumePrefix(&rest, kUnix) && !rest.empty()) {
    if (absl::StartsWith(rest, "///")) rest.remove_prefix(2);  // gRPC's other spelling.
    if (rest.size() < sizeof(sockaddr_un::sun_path)) return Endpoint{StrCat(kUnix, rest)};
    return InvalidArgument("the socket's path ", Quote(std::string(rest)),
                           " is longer than the limit of ", sizeof(sockaddr_un::sun_path) - 1,
                           " bytes");
  }
  const bool tls = absl::ConsumePrefix(&rest, "tls://");
  // "dns:PORT" is a host of that name.
  const bool every_record = absl::ConsumePrefix(&rest, "dns:///") ||
                            (rest.rfind(':') > 3 && absl::ConsumePrefix(&rest, "dns:"));
  if (IsHostAndPort(std::string(rest))) return Endpoint{std::string(rest), tls, every_record};
  return InvalidArgument(
      "the server's address must be HOST:PORT, tls://HOST:PORT, dns:///NAME:PORT or unix:PATH, "
      "but is ",
      Quote(written));
}

// Of one family, since a server with an address in each is still one replica.
Result<std::vector<std::string>> LookUp(const std::string& address) {
  const size_t colon = address.rfind(':');
  KS_ASSIGN_OR_RETURN(const HostRecords records, LookUpHost(address));
  std::vector<std::string> ipv4;
  std::vector<std::string> ipv6;
  for (const addrinfo* record = records.get(); record != nullptr; record = record->ai_next) {
    std::array<char, NI_MAXHOST> number{};
    if (getnameinfo(record->ai_addr, record->ai_addrlen, number.data(), number.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
      continue;
    }
    if (record->ai_family == AF_INET) {
      ipv4.push_back(StrCat(number.data(), address.substr(colon)));
    } else {
      ipv6.push_back(StrCat("[", number.data(), "]", address.substr(colon)));
    }
  }
  return ipv4.empty() ? ipv6 : ipv4;
}

// Left to gRPC, such a name could take each of a client's connections to another server. Behind
// a proxy, the records say nothing of what can be reached.
bool HasSeveralRecords(Endpoint endpoint, const ClientOptions& options) {
  if (!SocketPath(endpoint.address).empty()) return false;
  if (!options.resolver && (MayBeProxied(endpoint) || endpoint.address.starts_with("localhost:")))
    return false;
  endpoint.every_record = true;
  const Result<std::vector<Endpoint>> records = Resolve(endpoint, options);
  return records.ok() && records->size() > 1;
}

}  // namespace

Result<std::vector<Endpoint>> ParseAddresses(std::string_view list, const ClientOptions& options) {
  std::vector<Endpoint> endpoints;
  for (const absl::string_view written : absl::StrSplit(std::string(list), ',')) {
    KS_ASSIGN_OR_RETURN(Endpoint endpoint, Parse(std::string(absl::StripAsciiWhitespace(written))));
    endpoint.every_record = endpoint.every_record || HasSeveralRecords(endpoint, options);
    endpoints.push_back(std::move(endpoint));
  }
  return endpoints;
}

Result<std::vector<Endpoint>> Resolve(const Endpoint& endpoint, const ClientOptions& options) {
  if (!endpoint.every_record) return std::vector{endpoint};
  KS_ASSIGN_OR_RETURN(
      const std::vector<std::string> addresses,
      options.resolver ? options.resolver(endpoint.address) : LookUp(endpoint.address));
  std::vector<Endpoint> records;
  for (const std::string& address : addresses) {
    if (!IsHostAndPort(address)) {
      return InvalidArgument("the resolver gave ", Quote(address), "; expected HOST:PORT");
    }
    if (std::ranges::count(records, address, &Endpoint::address) > 0) continue;
    records.push_back({.address = address, .tls = endpoint.tls, .name = endpoint.address});
  }
  if (records.empty()) return Unavailable(Quote(endpoint.address), " has no records");
  return records;
}

bool MayBeProxied(const Endpoint& endpoint) {
  const auto is_local = [&](const char* start) { return endpoint.address.starts_with(start); };
  const auto is_set = [](const char* name) { return !Variable(name).empty(); };
  return endpoint.name.empty() &&
         std::ranges::none_of(std::array{"unix:", "localhost:", "127.", "[::1]"}, is_local) &&
         std::ranges::any_of(std::array{"grpc_proxy", "https_proxy", "http_proxy"}, is_set);
}

Result<HostRecords> LookUpHost(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* records = nullptr;
  if (const int error = getaddrinfo(host.c_str(), &address[colon + 1], &hints, &records)) {
    return Unavailable("cannot resolve ", Quote(host), ": ", gai_strerror(error));
  }
  return HostRecords(records, freeaddrinfo);
}

std::string_view SocketPath(std::string_view address) {
  return address.starts_with(kUnix) ? address.substr(address.find(':') + 1) : std::string_view();
}

}  // namespace kernelserve::client::internal
