// A block's shared memory, which starts as NaN in every floating type.
//
// `__shared__` is `thread_local` here, and nothing else in this library is. So the library's
// thread-local storage is the static shared memory of all its kernels.
#pragma once

#include <cstddef>
#include <span>

namespace kernelserve::emulator {

void* DynamicShared();

// For one launch, on the thread that runs it.
class SharedMemory {
 public:
  explicit SharedMemory(int dynamic_bytes);

  // False if the block wrote past its dynamic memory.
  bool ResetAfterBlock();

 private:
  std::span<std::byte> static_;
  std::span<std::byte> dynamic_;
  bool narrowed_ = false;
};

}  // namespace kernelserve::emulator
