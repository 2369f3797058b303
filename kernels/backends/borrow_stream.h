// Streams for a caller that brings its own order of work.
#pragma once

#include <memory>

#include "kernels/core/device.h"

namespace kernelserve {

// Every device that OpenDevice gives is one.
class StreamBorrower : public Device {
 public:
  // On a GPU, `native` is a stream that the caller keeps, and null is the default one. On the CPU
  // it is ignored, and the stream does its work at once, on the calling thread.
  virtual std::unique_ptr<Stream> Borrow(void* native) = 0;
};

}  // namespace kernelserve
