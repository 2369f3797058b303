// Regions, and the Client's calls that make and use them.
#include "kernelserve/client/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "client/cpp/src/replica_set.h"
#include "kernels/core/file_descriptor.h"
#include "kernelserve/client.h"
#include "kernelserve/v1/region.pb.h"
#include "proto/wire_channel.h"

namespace kernelserve::client {
namespace internal {

// What the copies of one Region share.
class Registration {
 public:
  Registration(std::shared_ptr<Connection> connection, RegionInfo info,
               std::shared_ptr<void> mapping)
      : connection_(std::move(connection)), info_(std::move(info)), mapping_(std::move(mapping)) {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  ~Registration() {
    if (registered_) static_cast<void>(Unregister());
  }

  const RegionInfo& info() const { return info_; }
  const std::string& replica() const { return connection_->address(); }
  std::span<std::byte> memory() const {
    return {static_cast<std::byte*>(mapping_.get()), mapping_ ? info_.bytes : 0};
  }

  Status Unregister() {
    registered_ = false;
    return connection_->Unregister(info_.name);
  }

 private:
  std::shared_ptr<Connection> connection_;
  RegionInfo info_;
  std::shared_ptr<void> mapping_;
  std::atomic<bool> registered_ = true;
};

}  // namespace internal

namespace {

using internal::Connection;
using internal::Scope;

constexpr size_t kIpcHandleBytes = 64;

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
Result<std::string> HandOver(int memfd, Connection& connection, const Scope& scope) {
  const std::string_view socket_path = internal::SocketPath(connection.address());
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
    if (internal::Deadline::clock::now() >= scope.deadline) {
      return DeadlineExceeded("the deadline passed while memory was handed to ", Quote(path));
    }
    return connection.Diagnose(Unavailable("cannot hand memory to ", Quote(path), ": ", why));
  };

  const auto end =
      std::min(scope.deadline, internal::DeadlineAfter(connection.options().connect_timeout));
  const int64_t micros = std::max<int64_t>(
      std::chrono::ceil<std::chrono::microseconds>(end - internal::Deadline::clock::now()).count(),
      1);
  const timeval timeout = {micros / 1'000'000, micros % 1'000'000};
  const FileDescriptor link(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto* const peer = reinterpret_cast<const sockaddr*>(&address);
  if (link.get() < 0 ||
      setsockopt(link.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) != 0 ||
      setsockopt(link.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) != 0 ||
      TEMP_FAILURE_RETRY(connect(link.get(), peer, sizeof(address))) != 0 ||
      !SendDescriptor(link.get(), memfd)) {
    return failed(LastError());
  }
  std::string line;
  for (std::array<char, 1024> block{}; !line.ends_with('\n');) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(link.get(), block.data(), block.size()));
    if (size < 0) return failed(errno == EAGAIN ? "it gave no answer in time" : LastError());
    if (size == 0 || line.size() > block.size()) return failed("it answered " + Quote(line));
    line.append(block.data(), size);
  }
  line.pop_back();
  if (line.starts_with("ok ")) return line.substr(3);
  return FailedPrecondition("the server refused the memory: ", line.substr(line.find(' ') + 1));
}

RegionInfo FromProto(const v1::Region& region) {
  return {.name = region.name(),
          .on_device = region.kind() == v1::REGION_KIND_DEVICE,
          .offset = region.offset(),
          .bytes = region.bytes(),
          .key = region.key(),
          .pinned = region.pinned()};
}

// `request` has only its memory so far. With a `memfd`, that is a ticket for it.
Result<Region> Register(internal::ReplicaSet& replicas, v1::RegisterRegionRequest request,
                        uint64_t offset, uint64_t bytes, const CallOptions& options, int memfd = -1,
                        const std::shared_ptr<void>& mapping = nullptr) {
  request.set_offset(offset);
  request.set_bytes(bytes);
  const auto attempt = [&](Connection& connection, const Scope& scope) -> Result<Region> {
    // Other clients may be naming regions in this session.
    std::random_device random;
    request.set_name(StrCat("region-", random(), "-", random(), "-", random()));
    if (memfd >= 0) {
      KS_ASSIGN_OR_RETURN(*request.mutable_ticket(), HandOver(memfd, connection, scope));
    }
    v1::RegisterRegionResponse reply;
    KS_RETURN_IF_ERROR(connection.Call(wire::kRegisterRegionPath, request, reply, scope));
    RegionInfo info = FromProto(reply.region());
    info.bytes = mapping ? bytes : info.bytes;
    return Region(std::make_shared<internal::Registration>(connection.shared_from_this(),
                                                           std::move(info), mapping));
  };
  return replicas.Call<Region>({.at_home = true}, options, attempt);
}

}  // namespace

Region::Region(std::shared_ptr<internal::Registration> registration)
    : registration_(std::move(registration)) {}

const RegionInfo& Region::info() const { return registration_->info(); }
const std::string& Region::replica() const { return registration_->replica(); }
std::span<std::byte> Region::memory() const { return registration_->memory(); }
Status Region::Unregister() const { return registration_->Unregister(); }

Result<Region> Client::AllocateRegion(uint64_t bytes, const CallOptions& options) const {
  if (bytes == 0) return InvalidArgument("a region needs at least one byte");
  const FileDescriptor memfd(memfd_create("kernelserve", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* data = MAP_FAILED;
  if (memfd.get() >= 0 && ftruncate(memfd.get(), static_cast<off_t>(bytes)) == 0 &&
      fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd.get(), 0);
  }
  if (data == MAP_FAILED) {
    return ResourceExhausted("this process cannot share ", bytes, " bytes: ", LastError());
  }
  const std::shared_ptr<void> mapping(data, [bytes](void* mapped) { munmap(mapped, bytes); });
  return Register(*replicas_, {}, 0, bytes, options, memfd.get(), mapping);
}

Result<Region> Client::RegisterPosixRegion(const std::string& key, uint64_t offset, uint64_t bytes,
                                           const CallOptions& options) const {
  v1::RegisterRegionRequest request;
  request.set_key(key);
  return Register(*replicas_, std::move(request), offset, bytes, options);
}

Result<Region> Client::RegisterIpcRegion(std::span<const std::byte> handle, uint64_t offset,
                                         uint64_t bytes, const CallOptions& options) const {
  if (handle.size() != kIpcHandleBytes) {
    return InvalidArgument("a CUDA IPC handle has ", kIpcHandleBytes, " bytes, but this has ",
                           handle.size());
  }
  v1::RegisterRegionRequest request;
  request.set_ipc_handle(std::string(reinterpret_cast<const char*>(handle.data()), handle.size()));
  return Register(*replicas_, std::move(request), offset, bytes, options);
}

Result<std::vector<RegionInfo>> Client::ListRegions(const CallOptions& options) const {
  v1::ListRegionsResponse reply;
  KS_RETURN_IF_ERROR(
      replicas_->Route({.at_home = true}, options, [&](Connection& connection, const Scope& scope) {
        return connection.Call(wire::kListRegionsPath, v1::ListRegionsRequest(), reply, scope);
      }));
  std::vector<RegionInfo> regions;
  for (const v1::Region& region : reply.regions()) regions.push_back(FromProto(region));
  return regions;
}

Result<ResidentTensor> Client::Put(const RegionTensor& tensor, const CallOptions& options) const {
  KS_ASSIGN_OR_RETURN(const RunResult result,
                      Run(Step{.op = "copy", .inputs = {{"x", tensor}}, .keep = true}, options));
  if (!result.steps.back().kept.contains("out")) return Internal("the server kept no copy");
  return result.kept();
}

Status Client::GetInto(const ResidentTensor& tensor, const RegionRange& destination,
                       const CallOptions& options) const {
  const Step step = {.op = "copy", .inputs = {{"x", tensor}}, .into = {{"out", destination}}};
  return Run(step, options).status();
}

}  // namespace kernelserve::client
