// A region's registration with a server.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <memory>
#include <span>
#include <string>

#include "client/cpp/src/connection.h"
#include "kernels/core/file_descriptor.h"
#include "kernelserve/client/region.h"
#include "kernelserve/v1/region.pb.h"

namespace kernelserve::client::internal {

// Everything that it takes to register some memory, now or later.
struct SharedMemory {
  v1::RegisterRegionRequest request;  // Without a name or a ticket.
  FileDescriptor memfd = FileDescriptor();
  std::shared_ptr<void> mapping = nullptr;  // Of the memfd.
};

RegionInfo FromProto(const v1::Region& region);

// What the copies of one Region share. Thread-safe.
//
// A request that the caller has given up on may still be running, or on its way. Revoke stops it
// from writing: it unregisters the name that the request has, and waits for the server to let go.
// The next request registers the memory again, under a name that the old one does not have.
class Registration {
 public:
  static Result<Region> Create(Connection& connection, std::shared_ptr<const SharedMemory> memory,
                               const CallContext& context);
  static Registration& Of(const Region& region) { return *region.registration_; }

  Registration(Connection& connection, std::shared_ptr<const SharedMemory> memory,
               const v1::Region& registered);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

  const RegionInfo& info() const { return info_; }
  const std::string& replica() const { return connection_->address(); }
  std::span<std::byte> memory() const;

  // The name for a new request to use.
  Result<std::string> CurrentName(const CallContext& context);
  bool WasRevoked(const std::string& name) const;
  // Succeeds once no request that has this name can touch the memory.
  Status Revoke(const std::string& name);
  // For good.
  Status Unregister();

 private:
  Status UnregisterCurrentName() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<const SharedMemory> memory_;
  RegionInfo info_;

  mutable absl::Mutex mutex_;
  std::string name_ ABSL_GUARDED_BY(mutex_);  // Empty while the memory is not registered.
  int revocations_ ABSL_GUARDED_BY(mutex_) = 0;
  bool unregistered_ ABSL_GUARDED_BY(mutex_) = false;
  Connection::Anchor anchor_ ABSL_GUARDED_BY(mutex_);
  // The names that the server did not confirm that it has let go of.
  absl::flat_hash_map<std::string, Status> unconfirmed_ ABSL_GUARDED_BY(mutex_);
};

// A region as one request names it.
struct RegionUse {
  Region region;
  std::string name;

  static Result<RegionUse> Of(const Region& region, const CallContext& context);
  bool was_revoked() const { return Registration::Of(region).WasRevoked(name); }
};

}  // namespace kernelserve::client::internal
