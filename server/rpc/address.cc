#include "server/rpc/address.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

namespace kernelserve {

Result<Address> Address::Parse(std::string_view text) {
  const std::string_view host = text.substr(0, text.rfind(':'));
  const bool plain_host = !host.empty() && std::ranges::all_of(host, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_:[]", c);
  });
  if (plain_host && host.size() < text.size()) {
    const std::string_view digits = text.substr(host.size() + 1);
    uint16_t port = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
    if (error == std::errc() && end == digits.end()) return Address{std::string(host), port};
  }
  return InvalidArgument(Quote(text), " is not HOST:PORT, as in 127.0.0.1:50051");
}

bool Address::IsLoopback() const {
  if (in_addr v4 = {}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  if (in6_addr v6 = {}; host.starts_with('[') && host.ends_with(']') &&
                        inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &v6) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&v6);
  }
  return host == "localhost";
}

}  // namespace kernelserve
