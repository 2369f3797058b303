// An inference request as one step, or one call of a stored model, for the engine.
#pragma once

#include <string>
#include <vector>

#include "server/rpc/kserve/models.h"

namespace kernelserve::rpc::kserve {

// Starts the parameter that names an input's resident tensor, or gives a kept output's handle.
inline constexpr std::string_view kResident = "resident.";

// The parameters of a tensor in shared memory.
inline constexpr const char* kSharedRegion = "shared_memory_region";
inline constexpr const char* kSharedOffset = "shared_memory_offset";
inline constexpr const char* kSharedBytes = "shared_memory_byte_size";

struct Inference {
  engine::RunRequest run;
  std::vector<std::string> release;  // Handles, for when it has succeeded.
};

// `raw` is the request's raw_input_contents. A timeout or a priority among the parameters changes
// the caller.
Result<Inference> Translate(const inference::ModelInferRequest& request,
                            std::vector<wire::Payload> raw, const Model& model,
                            engine::TensorStore& store, engine::Caller& caller);

}  // namespace kernelserve::rpc::kserve
