#include "server/rpc/listener.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>

#include "server/rpc/address.h"

namespace kernelserve::rpc {
namespace {

using engine::Clock;

constexpr auto kCountInterval = std::chrono::milliseconds(20);
constexpr auto kWarningInterval = std::chrono::seconds(1);
constexpr int kProbeSeconds = 30;

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

// It is at the same place in both families' addresses.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

// Port 0 is replaced by the one found. After a failure, errno says why.
bool ListenAt(const FileDescriptor& socket, addrinfo& record, int& port) {
  SetOption(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (record.ai_family == AF_INET6) SetOption(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  PortOf(record.ai_addr) = htons(port);
  if (bind(socket.get(), record.ai_addr, record.ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), record.ai_addr, &record.ai_addrlen) != 0) {
    return false;
  }
  port = ntohs(PortOf(record.ai_addr));
  return true;
}

// As getaddrinfo takes it.
std::string NodeOf(const std::string& host) {
  if (host == "0.0.0.0" || host == "[::]") {
    return FileDescriptor(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)).valid() ? "::"
                                                                                   : "0.0.0.0";
  }
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

bool IsRepeat(const addrinfo* first, const addrinfo* record) {
  const auto bytes = [](const addrinfo* of) {
    return std::string_view(reinterpret_cast<const char*>(of->ai_addr), of->ai_addrlen);
  };
  PortOf(record->ai_addr) = PortOf(first->ai_addr);
  while (bytes(first) != bytes(record)) first = first->ai_next;
  return first != record;
}

ino_t InodeOf(int descriptor) {
  struct stat facts = {};
  return fstat(descriptor, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

}  // namespace

Result<std::unique_ptr<Listener>> Listener::Bind(const std::string& address) {
  KS_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  const auto failure = [&](std::string_view why) {
    return Unavailable("cannot listen on ", Quote(address), ": ", why);
  };
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(NodeOf(parsed.host).c_str(), nullptr, &hints, &found)) {
    return failure(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> records(found, freeaddrinfo);
  auto listener = std::make_unique<Listener>();
  listener->port_ = parsed.port;
  for (addrinfo* record = found; record != nullptr; record = record->ai_next) {
    if (IsRepeat(found, record)) continue;
    FileDescriptor made(socket(record->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (made.valid() && ListenAt(made, *record, listener->port_)) {
      listener->sockets_.push_back(std::move(made));
    } else if (errno == EADDRINUSE) {
      return failure("the port is in use");
    } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
      return failure(LastError());
    }
  }
  if (listener->sockets_.empty()) return failure("the address is not this machine's");
  return listener;
}

std::unique_ptr<Listener> Listener::Adopt(FileDescriptor socket) {
  auto listener = std::make_unique<Listener>();
  listener->sockets_.push_back(std::move(socket));
  return listener;
}

bool Listener::HasUnsentReplies() const {
  constexpr int kHeartbeatBytes = 4096;  // What an idle connection to a vanished host may hold.
  return std::ranges::any_of(handed_over_, [](const auto& one) {
    int unsent = 0;
    return InodeOf(one.first) == one.second && ioctl(one.first, SIOCOUTQ, &unsent) == 0 &&
           unsent > kHeartbeatBytes;
  });
}

void Listener::Start(size_t limit, double silent_seconds, Receiver receiver) {
  silent_ms_ = static_cast<int>(std::clamp(silent_seconds, 60.0, 1e6) * 1e3);
  limit_ = limit;
  receiver_ = std::move(receiver);
  thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
}

void Listener::Serve(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] {
    for (const FileDescriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  });
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  for (const FileDescriptor& socket : sockets_) watched.push_back({socket.get(), POLLIN, 0});
  while (!stop.stop_requested()) {
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    for (const pollfd& socket : watched) {
      if ((socket.revents & POLLIN) != 0) AcceptFrom(socket.fd);
    }
  }
}

void Listener::AcceptFrom(int listener) {
  const int connection = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    // The connection stays queued, so trying again at once would spin.
    if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
      std::this_thread::sleep_for(kCountInterval);
    }
    return;
  }
  handed_over_.erase(connection);
  if (!HasRoom()) {
    close(connection);
    if (Clock::now() < next_warning_) return;
    next_warning_ = Clock::now() + kWarningInterval;
    return receiver_.on_full();
  }
  // A Unix socket ignores these options.
  SetOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  // The peer's kernel answers these probes even while its process is paused.
  SetOption(connection, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(connection, IPPROTO_TCP, TCP_KEEPIDLE, kProbeSeconds);
  SetOption(connection, IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  SetOption(connection, IPPROTO_TCP, TCP_USER_TIMEOUT, silent_ms_);
  handed_over_[connection] = InodeOf(connection);
  receiver_.take(listener, connection);
}

// Counting takes a system call for each connection, so a flood does not get it done each time.
bool Listener::HasRoom() {
  if (handed_over_.size() >= limit_ && Clock::now() >= next_count_) {
    absl::erase_if(handed_over_, [](const auto& one) { return InodeOf(one.first) != one.second; });
    if (handed_over_.size() >= limit_) next_count_ = Clock::now() + kCountInterval;
  }
  return handed_over_.size() < limit_;
}

}  // namespace kernelserve::rpc
