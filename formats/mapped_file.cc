#include "formats/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "kernels/core/file_descriptor.h"

namespace kernelserve::formats {

Result<Bytes> MapFile(const std::string& path) {
  // Opening a pipe would otherwise wait for a writer.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) return InvalidArgument(LastError());
  if (!S_ISREG(info.st_mode)) return InvalidArgument("it is not a regular file");
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return InvalidArgument("it is empty");
  // Tensors are writable, so the mapping is too; nothing written to it reaches the file.
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) return ResourceExhausted("it cannot be mapped: ", LastError());
  Bytes bytes = {{data, [size](void* mapped) { munmap(mapped, size); }}, size};
  if (!bytes.view().starts_with("version https://git-lfs")) return bytes;
  return InvalidArgument("it is a Git LFS pointer; fetch the file with `git lfs pull`");
}

}  // namespace kernelserve::formats
