// Tensors and programs that belong to the server itself.
#pragma once

#include <string>

#include "server/engine/engine.h"

namespace kernelserve::engine {

// Copies the tensor to the device, and waits for that. It stays for the engine's life, read-only,
// and every session can use `name` as its handle.
Status Preload(Engine& engine, const std::string& name, const TensorView& tensor);

// Makes a program that every session can call by `name`, for the engine's life, and waits for that.
// Its weights are best given as InlineInputs: their payloads may be of any size, are read only
// until this returns, and become tensors that have no public name and that no step may change. A
// ResidentInput names a preloaded tensor. After an error nothing stays.
Result<ProgramInfo> PreloadModel(Engine& engine, const std::string& name, ProgramRequest request);

}  // namespace kernelserve::engine
