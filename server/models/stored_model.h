// From a model's folder to a program on the device, and to what a server says of it.
#pragma once

#include "server/engine/engine.h"
#include "server/models/model_folder.h"
#include "server/models/model_signature.h"

namespace kernelserve::models {

// Puts the model on the device, where every session can call it by name. Errors name the model and
// its file. `note` hears why a signature lacks the outputs' shapes.
Result<ModelSignature> LoadModel(engine::Engine& engine, const ModelFolder& model, Remark note);

}  // namespace kernelserve::models
