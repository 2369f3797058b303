// Tensors that belong to the server itself.
#pragma once

#include <string>

#include "server/engine/engine.h"

namespace kernelserve::engine {

// Copies the tensor to the device, and waits for that. It stays for the engine's life, read-only,
// and every session can use `name` as its handle.
Status Preload(Engine& engine, const std::string& name, const TensorView& tensor);

}  // namespace kernelserve::engine
