#include "server/rpc/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "proto/wire_channel.h"
#include "server/engine/store/random_name.h"
#include "server/engine/store/region.h"

namespace kernelserve::rpc {
namespace {

using engine::Clock;

// Both limits apply to unused tickets, and to clients that have connected but sent nothing.
constexpr auto kTimeout = std::chrono::seconds(10);
constexpr size_t kMaxWaiting = 128;
constexpr int kPollMs = 100;

std::string DescriptorPath(const std::string& path) { return path + wire::kDescriptorSocketSuffix; }

FileDescriptor NewSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Calls bind or connect. The path's length has been checked.
template <typename Function>
bool WithAddress(Function function, const FileDescriptor& socket, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return function(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

Status ClearPath(const std::string& path) {
  struct stat facts = {};
  if (lstat(path.c_str(), &facts) != 0) return {};
  if (!S_ISSOCK(facts.st_mode)) return FailedPrecondition(Quote(path), " is not a socket");
  const FileDescriptor probe = NewSocket();
  if (WithAddress(connect, probe, path) || errno == EAGAIN) {
    return Unavailable("another server is listening there");
  }
  if (errno == ECONNREFUSED && unlink(path.c_str()) == 0) return {};
  return FailedPrecondition(LastError());
}

// The kernel closes any descriptors beyond those that there is room for.
Result<FileDescriptor> ReceiveDescriptor(const FileDescriptor& connection) {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const bool read = recvmsg(connection.get(), &message, MSG_CMSG_CLOEXEC) > 0;
  const cmsghdr* const header = read ? CMSG_FIRSTHDR(&message) : nullptr;
  if (header == nullptr || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS ||
      header->cmsg_len != CMSG_LEN(sizeof(int))) {
    return InvalidArgument("expected one byte with one descriptor (SCM_RIGHTS)");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof(number));
  return FileDescriptor(number);
}

}  // namespace

Result<std::unique_ptr<LocalSocket>> LocalSocket::Claim(const std::string& path, unsigned mode) {
  const std::string context = "cannot listen on the socket " + Quote(path);
  constexpr size_t kMaxBytes =
      sizeof(sockaddr_un::sun_path) - 1 - std::string_view(wire::kDescriptorSocketSuffix).size();
  // gRPC's clients read the path as a part of a URI.
  if (path.size() > kMaxBytes || path.find_first_of("%?#") != std::string::npos) {
    return InvalidArgument(context, ": a path has at most ", kMaxBytes, " bytes, and none of %?#");
  }
  KS_RETURN_IF_ERROR(ClearPath(path).WithContext(context));
  KS_RETURN_IF_ERROR(ClearPath(DescriptorPath(path)).WithContext(context));
  std::unique_ptr<LocalSocket> claimed(new LocalSocket(path, mode));
  KS_RETURN_IF_ERROR(claimed->Start().WithContext(context));
  return claimed;
}

LocalSocket::~LocalSocket() {
  if (!thread_.joinable()) return;  // The files are someone else's.
  unlink(path_.c_str());
  unlink(DescriptorPath(path_).c_str());
}

Result<FileDescriptor> LocalSocket::Listen(const std::string& path) const {
  FileDescriptor made = NewSocket();
  // Nobody can connect before `listen`, so the file never lets in more than its mode allows.
  if (WithAddress(bind, made, path) && chmod(path.c_str(), mode_) == 0 &&
      listen(made.get(), SOMAXCONN) == 0) {
    return made;
  }
  return FailedPrecondition(LastError());
}

// Only one of two servers that start together can bind the first path, so that guards the second.
Status LocalSocket::Start() {
  KS_ASSIGN_OR_RETURN(listener_, Listen(DescriptorPath(path_)));
  thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
  KS_ASSIGN_OR_RETURN(call_listener_, Listen(path_));
  return {};
}

Result<FileDescriptor> LocalSocket::Redeem(std::string_view ticket) {
  const absl::MutexLock lock(&mutex_);
  const auto found = tickets_.find(ticket);
  if (found != tickets_.end()) return std::move(tickets_.extract(found).mapped().file);
  return NotFound("the ticket is unknown, used, or older than ", kTimeout.count(), " seconds");
}

void LocalSocket::Serve(const std::stop_token& stop) {
  std::vector<Waiting> connections;
  while (!stop.stop_requested()) {
    std::vector<pollfd> events;
    events.reserve(connections.size() + 1);
    for (const Waiting& connection : connections) events.push_back({connection.file.get(), POLLIN});
    if (connections.size() < kMaxWaiting) events.push_back({listener_.get(), POLLIN});
    poll(events.data(), events.size(), kPollMs);

    const Clock::time_point now = Clock::now();
    for (size_t i = 0; i < connections.size(); ++i) {
      if (events[i].revents == 0) continue;
      const Result<std::string> ticket = Receive(connections[i].file);
      const std::string line =
          ticket.ok() ? "ok " + *ticket + "\n" : "error " + ticket.status().message() + "\n";
      send(connections[i].file.get(), line.data(), line.size(), MSG_NOSIGNAL);
      connections[i].expiry = {};
    }
    if (events.size() > connections.size() && events.back().revents != 0) {
      FileDescriptor next(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (next.valid()) {
        connections.push_back({std::move(next), now + kTimeout});
      } else {
        poll(nullptr, 0, kPollMs);  // Out of descriptors, so the listener stays ready.
      }
    }
    std::erase_if(connections, [&](const Waiting& connection) { return connection.expiry < now; });
    const absl::MutexLock lock(&mutex_);
    std::erase_if(tickets_, [&](const auto& ticket) { return ticket.second.expiry < now; });
  }
}

Result<std::string> LocalSocket::Receive(const FileDescriptor& connection) {
  KS_ASSIGN_OR_RETURN(FileDescriptor file, ReceiveDescriptor(connection));
  KS_RETURN_IF_ERROR(engine::CheckSealed(file));
  std::string ticket = engine::RandomHex();
  const absl::MutexLock lock(&mutex_);
  if (tickets_.size() >= kMaxWaiting) {
    return ResourceExhausted(kMaxWaiting, " tickets are already waiting to be used");
  }
  tickets_[ticket] = {std::move(file), Clock::now() + kTimeout};
  return ticket;
}

}  // namespace kernelserve::rpc
