// The models of `serve --models`, from their programs to what the server says of them.
#pragma once

#include <functional>
#include <string>

#include "server/engine/engine.h"
#include "server/rpc/model_signature.h"

namespace kernelserve {

struct StoredModel {
  std::string name;
  std::string path;  // Of the file that holds its steps.
  // Its weights are the program's payloads. Errors name their file.
  std::function<Result<engine::ProgramRequest>()> read;
};

// Puts the model on the device, where every session can call it by name.
Result<rpc::ModelSignature> LoadModel(engine::Engine& engine, const StoredModel& model);

}  // namespace kernelserve
