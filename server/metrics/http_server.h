// Answers HTTP GET and HEAD on a few threads of its own.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kernelserve/status.h"

struct mg_context;

namespace kernelserve::metrics {

struct HttpReply {
  int code = 200;
  const char* type = "text/plain; charset=utf-8";
  std::string body;
};

class HttpServer {
 public:
  // Called on several threads at once.
  using Handler = std::function<HttpReply(std::string_view path)>;

  static Result<std::unique_ptr<HttpServer>> Start(const std::string& address, Handler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  // Waits for the handlers that are running.
  ~HttpServer();

  int port() const;

 private:
  explicit HttpServer(Handler handler) : handler_(std::move(handler)) {}

  Handler handler_;
  mg_context* context_ = nullptr;
};

}  // namespace kernelserve::metrics
