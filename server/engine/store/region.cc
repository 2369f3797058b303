// Copying to and from a region.
#include "server/engine/store/region.h"

#include <sys/stat.h>

#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {
namespace {

// Repeats pread or pwrite until all of `bytes` has moved.
template <typename Byte, typename Move>
Status MoveAll(const Region& region, Move move, int file, std::span<Byte> bytes, int64_t position) {
  while (!bytes.empty()) {
    const ssize_t moved = move(file, bytes.data(), bytes.size(), position);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      return FailedPrecondition("cannot use region ", Quote(region.info().name), ": ",
                                moved == 0 ? "its object has shrunk" : LastError());
    }
    bytes = bytes.subspan(moved);
    position += moved;
  }
  return {};
}

}  // namespace

std::shared_ptr<Region> Region::OfThisProcess(uint64_t id, std::string name, bool on_device) {
  auto region = std::make_shared<Region>();
  region->id_ = id;
  region->object_ = name;
  region->info_ = {.name = std::move(name), .on_device = on_device, .bytes = int64_t{1} << 62};
  region->data_ = reinterpret_cast<std::byte*>(kBase);  // NOLINT(performance-no-int-to-ptr)
  return region;
}

Status Region::CopyIn(StreamWorker& worker, std::byte* device, int64_t offset,
                      int64_t bytes) const {
  if (bytes == 0) return {};
  if (info_.on_device) return worker.stream().CopyOnDevice(device, data_ + offset, bytes);
  if (!file_.valid()) return worker.stream().CopyToDevice(device, data_ + offset, bytes);
  return worker.Upload(device, bytes, [&](int64_t done, std::span<std::byte> chunk) {
    return MoveAll(*this, pread, file_.get(), chunk, info_.offset + offset + done);
  });
}

Status Region::CopyOut(StreamWorker& worker, int64_t offset, const std::byte* device,
                       int64_t bytes) const {
  if (bytes == 0) return {};
  if (info_.on_device) return worker.stream().CopyOnDevice(data_ + offset, device, bytes);
  if (!file_.valid()) return worker.stream().CopyToHost(data_ + offset, device, bytes);
  return worker.Download(device, bytes, [&](int64_t done, std::span<const std::byte> chunk) {
    KS_RETURN_IF_ERROR(CheckSize(offset + bytes));
    return MoveAll(*this, pwrite, file_.get(), chunk, info_.offset + offset + done);
  });
}

// Writing would silently grow the object again, into pages that the client no longer maps.
Status Region::CheckSize(int64_t end) const {
  struct stat file = {};
  if (fstat(file_.get(), &file) == 0 && file.st_size >= info_.offset + end) return {};
  return FailedPrecondition("cannot use region ", Quote(info_.name), ": its object has shrunk");
}

}  // namespace kernelserve::engine
