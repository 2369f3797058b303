#include "tests/e2e/process.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

namespace kernelserve::test {
namespace {

// Of two settings of one variable, the earlier counts.
Arguments ServerEnvironment(Arguments settings, const std::string& ready_file) {
  const char* device = std::getenv("KERNELSERVE_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  settings.insert(settings.end(),
                  {"KERNELSERVE_LISTEN=127.0.0.1:0", "KERNELSERVE_METRICS_LISTEN=127.0.0.1:0",
                   StrCat("KERNELSERVE_DEVICE=", device != nullptr ? device : "auto"),
                   "KERNELSERVE_READY_FILE=" + ready_file});
  return settings;
}

// A letter for each thread, as `ps` shows them.
std::string ThreadStates(pid_t pid) {
  std::string states;
  std::error_code gone;
  for (std::filesystem::directory_iterator thread(StrCat("/proc/", pid, "/task"), gone);
       thread != std::filesystem::directory_iterator(); thread.increment(gone)) {
    std::string line;
    std::getline(std::ifstream(thread->path() / "stat"), line);
    if (!line.empty()) states += line[line.rfind(')') + 2];
  }
  return states;
}

}  // namespace

int Process::Wait() {
  Eventually([this] { return HasEnded(); });
  const std::optional<int> status = child_.status();
  if (!status) throw std::runtime_error("the command did not end; it said: " + err());
  return *status;
}

Server::Server(const Arguments& settings)
    : process_({"serve"}, ServerEnvironment(settings, dir_ / "ready")) {
  const auto ready = [this] { return std::filesystem::exists(dir_ / "ready"); };
  Eventually([&] { return ready() || process_.HasEnded(); });
  if (!ready()) throw std::runtime_error("the server did not start: " + process_.err());
  const auto addresses = nlohmann::json::parse(ReadFile(dir_ / "ready"));
  address_ = addresses.value("listen", "");
  metrics_address_ = addresses.value("metrics", "");
  worker_ = addresses.at("pid");
}

void Server::Freeze() const {
  kill(worker_, SIGSTOP);
  Eventually([this] { return ThreadStates(worker_).find_first_not_of('T') == std::string::npos; });
}

void Server::Kill() {
  process_.Signal(SIGKILL);
  process_.Wait();
  Eventually([this] { return ThreadStates(worker_).find_first_not_of('Z') == std::string::npos; });
}

void Server::Resume() const { kill(worker_, SIGCONT); }

client::Client Server::Connect(const client::ClientOptions& options) const {
  return Must(client::Client::Connect(address_, options));
}

client::Usage Server::Usage() const {
  return Must(Connect({.session = client::kDefaultSession}).GetServerInfo()).usage;
}

std::string Server::Metrics() const {
  const int port = std::stoi(metrics_address_.substr(metrics_address_.rfind(':') + 1));
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const std::string_view request = "GET /metrics HTTP/1.0\r\n\r\n";
  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0) throw std::runtime_error("cannot open a socket");
  std::string reply;
  if (connect(connection, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      send(connection, request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    std::array<char, 4096> block{};
    for (ssize_t size = 0; (size = read(connection, block.data(), block.size())) > 0;) {
      reply.append(block.data(), size);
    }
  }
  close(connection);
  const size_t body = reply.find("\r\n\r\n");
  if (body == std::string::npos) throw std::runtime_error("/metrics gave " + Quote(reply));
  return reply.substr(body + 4);
}

}  // namespace kernelserve::test
