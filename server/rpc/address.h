// The HOST:PORT of a listener.
#pragma once

#include <string>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve {

struct Address {
  static Result<Address> Parse(std::string_view text);

  // True only for "localhost" and for numeric loopback addresses: any other name could resolve to
  // anything.
  bool IsLoopback() const;
  std::string WithPort(int other) const { return StrCat(host, ":", other); }

  std::string host;
  int port = 0;
};

}  // namespace kernelserve
