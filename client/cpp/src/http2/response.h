// The status of a gRPC call, from what HTTP/2 said of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "client/cpp/src/call.h"

namespace kernelserve::client::internal {

// Gathers a response's headers and trailers.
class ResponseHeaders {
 public:
  void Add(std::string_view name, std::string_view value);

  // False when a proxy or a web server has answered with a page of its own.
  bool is_grpc() const { return http_status_ == 200 && has_grpc_content_; }
  // For a response that has ended, or that is not gRPC.
  Status ToStatus(absl::Time deadline) const;

 private:
  int http_status_ = 0;
  bool has_grpc_content_ = false;
  std::optional<int> grpc_status_;
  std::string message_;
  ErrorDetails details_;
};

// For a stream that was closed with this HTTP/2 error code before its response had ended.
Status StatusOfReset(uint32_t error_code, absl::Time deadline);

}  // namespace kernelserve::client::internal
