// Opening and closing regions.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <climits>

#include "server/engine/store/region.h"

namespace kernelserve::engine {
namespace {

constexpr int64_t kMaxRegions = 16'384;

// The other half is for connections.
int64_t HalfOfTheFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur / 2, kMaxRegions));
}

Status CheckWithin(const RegionInfo& info, int64_t size, std::string_view what) {
  if (info.offset <= size && info.bytes <= size - info.offset) return {};
  return OutOfRange(info.bytes, " bytes at offset ", info.offset, " pass the end of the ", what,
                    ", which has ", size, " bytes");
}

Result<struct stat> Examine(const FileDescriptor& file) {
  struct stat facts = {};
  if (fstat(file.get(), &facts) == 0 && S_ISREG(facts.st_mode)) return facts;
  return InvalidArgument("it is not a shared-memory object");
}

std::string ObjectName(const struct stat& facts) { return StrCat(facts.st_dev, ":", facts.st_ino); }

Result<FileDescriptor> OpenKey(const std::string& key) {
  const std::string name = key.starts_with('/') ? key.substr(1) : key;
  if (name.empty() || name.size() > NAME_MAX || name.find('/') != std::string::npos ||
      name.find('\0') != std::string::npos) {
    return InvalidArgument("key ", Quote(key), " is not a POSIX shared-memory name, as /frames is");
  }
  // Without O_NONBLOCK, opening something other than a file could wait.
  FileDescriptor file(shm_open(("/" + name).c_str(), O_RDWR | O_NONBLOCK, 0));
  if (file.valid()) return file;
  const StatusCode code = errno == ENOENT   ? StatusCode::kNotFound
                          : errno == EACCES ? StatusCode::kPermissionDenied
                                            : StatusCode::kInvalidArgument;
  const std::string reason = LastError();
  return Status(code, StrCat("cannot open key ", Quote(key), ": ", reason));
}

}  // namespace

Status CheckSealed(const FileDescriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return InvalidArgument("the descriptor is not a memfd that is sealed with F_SEAL_SHRINK");
  }
  // Touching a huge page kills the process when the system has none left.
  struct statfs system = {};
  if (fstatfs(file.get(), &system) == 0 && system.f_type != HUGETLBFS_MAGIC) return {};
  return InvalidArgument("a memfd of huge pages (MFD_HUGETLB) cannot be shared");
}

RegionMapper::RegionMapper(Device& device, const Limits& limits)
    : device_(device),
      regions_(kMaxRegions),
      open_files_(HalfOfTheFileLimit()),
      mapped_bytes_(limits.shared_bytes) {}

Result<std::shared_ptr<Region>> RegionMapper::Open(uint64_t id, const RegionRequest& request) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 56;
  if (request.bytes == 0) return InvalidArgument("a region needs at least one byte");
  if (request.offset > kMostBytes || request.bytes > kMostBytes) {
    return OutOfRange(request.bytes, " bytes at offset ", request.offset,
                      " pass the end of any memory");
  }
  CloseRetired();  // They may hold what this one needs.
  auto region = std::make_unique<Region>();
  region->id_ = id;
  region->info_ = {.name = request.name,
                   .offset = static_cast<int64_t>(request.offset),
                   .bytes = static_cast<int64_t>(request.bytes)};
  KS_ASSIGN_OR_RETURN(region->shares_.emplace_back(), regions_.Reserve(1, "more regions"));
  KS_RETURN_IF_ERROR(
      std::visit([&](const auto& memory) { return Attach(memory, *region); }, request.memory));
  return std::shared_ptr<Region>(region.release(), [this](Region* unused) {
    const absl::MutexLock lock(&retired_mutex_);
    retired_.emplace_back(unused);
  });
}

void RegionMapper::CloseRetired() {
  const absl::MutexLock closing(&closing_mutex_);
  std::vector<std::unique_ptr<Region>> closed;  // Dies after the lock below has ended.
  const absl::MutexLock lock(&retired_mutex_);
  closed.swap(retired_);
}

Status RegionMapper::Attach(const PosixKey& key, Region& region) {
  KS_ASSIGN_OR_RETURN(region.shares_.emplace_back(), open_files_.Reserve(1, "more open objects"));
  KS_ASSIGN_OR_RETURN(region.file_, OpenKey(key.key));
  KS_ASSIGN_OR_RETURN(const struct stat facts, Examine(region.file_));
  if (facts.st_uid != geteuid()) {
    return PermissionDenied("key ", Quote(key.key), " belongs to another user than the server's");
  }
  region.object_ = ObjectName(facts);
  region.info_.key = key.key;
  return CheckWithin(region.info_, facts.st_size, "object");
}

Status RegionMapper::Attach(const FileDescriptor& file, Region& region) {
  KS_RETURN_IF_ERROR(CheckSealed(file));
  KS_ASSIGN_OR_RETURN(const struct stat facts, Examine(file));
  KS_RETURN_IF_ERROR(CheckWithin(region.info_, facts.st_size, "memfd"));
  KS_ASSIGN_OR_RETURN(region.shares_.emplace_back(),
                      mapped_bytes_.Reserve(region.info_.bytes, "more bytes of shared memory"));
  const int64_t lead = region.info_.offset % sysconf(_SC_PAGESIZE);
  const int64_t length = lead + region.info_.bytes;
  void* const pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                           region.info_.offset - lead);
  if (pages == MAP_FAILED) return InvalidArgument("cannot map it for writing: ", LastError());
  region.mapping_ = Memory(pages, [length](void* mapped) { munmap(mapped, length); });
  region.data_ = static_cast<std::byte*>(pages) + lead;
  region.object_ = ObjectName(facts);
  // Pages that cannot be pinned are only slower to copy, and the reply says so.
  if (Result<Memory> pin = device_.Pin(pages, length); pin.ok()) {
    region.pin_ = *std::move(pin);
    region.info_.pinned = true;
  }
  return {};
}

Status RegionMapper::Attach(const IpcHandle& handle, Region& region) {
  KS_ASSIGN_OR_RETURN(ForeignMemory foreign, device_.OpenIpcHandle(handle.bytes));
  KS_RETURN_IF_ERROR(CheckWithin(region.info_, foreign.bytes, "allocation"));
  region.mapping_ = std::move(foreign.memory);
  region.data_ = static_cast<std::byte*>(region.mapping_.get()) + region.info_.offset;
  region.object_ = handle.bytes;
  region.info_.on_device = true;
  return {};
}

}  // namespace kernelserve::engine
