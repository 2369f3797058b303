// Operators and stored models, as KServe's models.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "inference/inference.pb.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc::kserve {

inline constexpr const char* kModelVersion = "1";

// "OP", or "OP_DTYPE" for tools that take their inputs' dtypes from a model's description. The two
// differ only in that description. A stored model hides an operator of its name, so that a release
// which adds an operator takes no model away.
struct Model {
  const OpDef* op = nullptr;
  std::optional<DType> dtype = std::nullopt;
  const models::ModelSignature* stored = nullptr;  // Then `op` is its schema.

  std::string name() const { return dtype ? StrCat(op->name, "_", *dtype) : op->name; }
};

Result<Model> FindModel(const Registry& registry, const models::ModelSignatures& stored,
                        std::string_view name, std::string_view version);

struct Datatype {
  DType dtype;
  std::string_view name;
  inference::DataType number;
};

// The protocol has no 8-bit floats, so those travel as their codes.
const Datatype& DatatypeOf(DType dtype);
Result<DType> ParseDatatype(std::string_view name);

// Safe to call from any thread.
class Statistics {
 public:
  void Record(const Model& model, const Result<engine::RunResult>& result, Clock::duration time);
  inference::ModelStatistics Of(const Model& model);

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, inference::ModelStatistics> by_model_ ABSL_GUARDED_BY(mutex_);
  // Calls that ran as one add up to one.
  absl::flat_hash_map<std::string, double> executions_ ABSL_GUARDED_BY(mutex_);
};

// For a handler that takes the statistics after its call.
template <typename HandlerType>
auto MakeWith(const std::shared_ptr<Statistics>& statistics) {
  return [statistics](Call& call) { return std::make_unique<HandlerType>(call, statistics); };
}

std::vector<Method> InferMethods(const std::shared_ptr<Statistics>& statistics);
std::vector<Method> SharedMemoryMethods();

}  // namespace kernelserve::rpc::kserve
