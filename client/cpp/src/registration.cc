#include "client/cpp/src/registration.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "proto/wire_channel.h"

namespace kernelserve::client::internal {
namespace {

// A region's name on the server is its name for the user, and after a revocation this and a count.
constexpr char kRevocationMark = '#';
constexpr std::string_view kNamePrefix = "region-";

bool SendDescriptor(int socket, int descriptor) {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
  cmsghdr* const header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) == 1;
}

// Gives a memfd to the server's descriptor socket, and returns the ticket for it.
Result<std::string> HandOver(int memfd, Connection& connection, const CallContext& context) {
  const std::string_view socket_path = SocketPath(connection.address());
  if (socket_path.empty()) {
    return FailedPrecondition("memory is handed over a Unix socket, but the server's address is ",
                              Quote(connection.address()), "; connect to unix:PATH");
  }
  const std::string path = StrCat(socket_path, wire::kDescriptorSocketSuffix);
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return InvalidArgument("the path ", Quote(path), " is too long for a socket");
  }
  path.copy(address.sun_path, path.size());
  const auto failed = [&](const std::string& why) {
    if (absl::Now() >= context.deadline) {
      return DeadlineExceeded("the deadline passed while memory was handed to ", Quote(path));
    }
    return connection.HandleError(Unavailable("cannot hand memory to ", Quote(path), ": ", why));
  };

  const absl::Duration left =
      std::min(context.deadline - absl::Now(), ToDuration(connection.options().connect_timeout));
  const timeval timeout = absl::ToTimeval(std::max(left, absl::Microseconds(1)));
  const FileDescriptor fd_socket(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto* const peer = reinterpret_cast<const sockaddr*>(&address);
  if (fd_socket.get() < 0 ||
      setsockopt(fd_socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) != 0 ||
      setsockopt(fd_socket.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) != 0 ||
      TEMP_FAILURE_RETRY(connect(fd_socket.get(), peer, sizeof(address))) != 0 ||
      !SendDescriptor(fd_socket.get(), memfd)) {
    return failed(LastError());
  }
  std::string line;
  for (std::array<char, 1024> block{}; !line.ends_with('\n');) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(fd_socket.get(), block.data(), block.size()));
    if (size < 0) return failed(errno == EAGAIN ? "it gave no answer in time" : LastError());
    if (size == 0 || line.size() > block.size()) return failed("it answered " + Quote(line));
    line.append(block.data(), size);
  }
  line.pop_back();
  if (line.starts_with("ok ")) return line.substr(3);
  return FailedPrecondition("the server refused the memory: ", line.substr(line.find(' ') + 1));
}

Result<v1::Region> Register(Connection& connection, const SharedMemory& memory,
                            const std::string& name, const CallContext& context) {
  v1::RegisterRegionRequest request = memory.request;
  request.set_name(name);
  if (memory.memfd.valid()) {
    KS_ASSIGN_OR_RETURN(*request.mutable_ticket(),
                        HandOver(memory.memfd.get(), connection, context));
  }
  v1::RegisterRegionResponse reply;
  KS_RETURN_IF_ERROR(connection.Call(wire::kRegisterRegionPath, request, reply, context));
  return reply.region();
}

}  // namespace

RegionInfo FromProto(const v1::Region& region) {
  const std::string& name = region.name();
  return {.name = name.starts_with(kNamePrefix) ? name.substr(0, name.find(kRevocationMark)) : name,
          .on_device = region.kind() == v1::REGION_KIND_DEVICE,
          .offset = region.offset(),
          .bytes = region.bytes(),
          .key = region.key(),
          .pinned = region.pinned()};
}

Result<Region> Registration::Create(Connection& connection,
                                    std::shared_ptr<const SharedMemory> memory,
                                    const CallContext& context) {
  const std::string name = StrCat(kNamePrefix, RandomName());
  KS_ASSIGN_OR_RETURN(const v1::Region registered, Register(connection, *memory, name, context));
  return Region(std::make_shared<Registration>(connection, std::move(memory), registered));
}

Registration::Registration(Connection& connection, std::shared_ptr<const SharedMemory> memory,
                           const v1::Region& registered)
    : connection_(connection.shared_from_this()),
      memory_(std::move(memory)),
      info_(FromProto(registered)),
      name_(registered.name()),
      anchor_(connection.NewAnchor()) {
  // The size of this process's own mapping is not for the server to say.
  if (memory_->mapping) info_.bytes = memory_->request.bytes();
}

Registration::~Registration() { static_cast<void>(Unregister()); }

std::span<std::byte> Registration::memory() const {
  return {static_cast<std::byte*>(memory_->mapping.get()), memory_->mapping ? info_.bytes : 0};
}

Result<std::string> Registration::CurrentName(const CallContext& context) {
  const absl::MutexLock lock(&mutex_);
  if (unregistered_) return NotFound("region ", Quote(info_.name), " has been unregistered");
  if (!name_.empty()) return name_;
  const std::string name = StrCat(info_.name, kRevocationMark, ++revocations_);
  KS_RETURN_IF_ERROR(Register(*connection_, *memory_, name, context)
                         .status()
                         .WithContext("registering the region again after an abandoned call"));
  name_ = name;
  return name_;
}

bool Registration::WasRevoked(const std::string& name) const {
  const absl::MutexLock lock(&mutex_);
  return !unregistered_ && name != name_;
}

Status Registration::Revoke(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  if (name == name_) static_cast<void>(UnregisterCurrentName());
  const auto unconfirmed = unconfirmed_.find(name);
  return unconfirmed == unconfirmed_.end() ? Status() : unconfirmed->second;
}

Status Registration::Unregister() {
  const absl::MutexLock lock(&mutex_);
  unregistered_ = true;
  anchor_.reset();
  return name_.empty() ? Status() : UnregisterCurrentName();
}

Status Registration::UnregisterCurrentName() {
  const std::string name = std::exchange(name_, {});
  Status status = connection_->Unregister(name);
  // A server that does not know the region, as after a restart, cannot write to it. But the owner
  // of a joined session may have closed it, which stops no running request.
  const bool may_be_closed =
      status.reason() == ErrorReason::kSessionLost && connection_->options().session.has_value();
  if (!status.ok() && (may_be_closed || status.code() != StatusCode::kNotFound)) {
    unconfirmed_[name] = status;
  }
  return status;
}

Result<RegionUse> RegionUse::Of(const Region& region, const CallContext& context) {
  KS_ASSIGN_OR_RETURN(std::string name, Registration::Of(region).CurrentName(context));
  return RegionUse{region, std::move(name)};
}

}  // namespace kernelserve::client::internal
