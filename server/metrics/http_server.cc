#include "server/metrics/http_server.h"

#include <civetweb.h>

#include <array>
#include <exception>

namespace kernelserve::metrics {
namespace {

// Nothing may be thrown through civetweb, which is C.
int Answer(mg_connection* connection) try {
  const mg_request_info& request = *mg_get_request_info(connection);
  const auto& handler = *static_cast<const HttpServer::Handler*>(request.user_data);
  const std::string_view method = request.request_method;
  const HttpReply reply = method == "GET" || method == "HEAD"
                              ? handler(request.local_uri == nullptr ? "" : request.local_uri)
                              : HttpReply{.code = 405, .body = "expected GET or HEAD\n"};
  const std::string head =
      StrCat("HTTP/1.1 ", reply.code, " ", mg_get_response_code_text(connection, reply.code),
             "\r\nContent-Type: ", reply.type, "\r\nContent-Length: ", reply.body.size(),
             "\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n");
  mg_write(connection, head.data(), head.size());
  if (method != "HEAD") mg_write(connection, reply.body.data(), reply.body.size());
  return reply.code;
} catch (const std::exception&) {
  mg_send_http_error(connection, 500, "internal error");
  return 500;
}

}  // namespace

Result<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address, Handler handler) {
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(handler)));
  mg_callbacks callbacks = {};
  callbacks.begin_request = Answer;  // It takes every request, so no file is ever served.
  // The timeout keeps a silent connection from holding one of the few threads.
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "8",
                                        "request_timeout_ms", "2000"};
  server->context_ = mg_start(&callbacks, &server->handler_, options.data());
  if (server->context_ == nullptr) {
    return Unavailable("the port is in use, or the address is not this machine's");
  }
  return server;
}

HttpServer::~HttpServer() {
  if (context_ != nullptr) mg_stop(context_);
}

int HttpServer::port() const {
  mg_server_port bound = {};
  mg_get_server_ports(context_, 1, &bound);
  return bound.port;
}

}  // namespace kernelserve::metrics
