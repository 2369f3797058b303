// Reading a resident tensor at one version.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "server/engine/memory/bytes.h"
#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

struct ReadRequest {
  std::string handle;
  uint64_t offset = 0;
  std::optional<uint64_t> length = std::nullopt;
  std::optional<uint64_t> version = std::nullopt;
};

// A range of a tensor that stays as it is while this lives: later changes wait for it. It must
// not outlive the engine.
struct Snapshot {
  std::shared_ptr<const Tensor> tensor;
  ByteRange range;
  std::shared_ptr<void> turn;
};

}  // namespace kernelserve::engine
