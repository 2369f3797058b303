// The parts of the engine that plans and jobs work with. They outlive every job.
#pragma once

#include "kernels/core/registry.h"
#include "server/engine/common/limits.h"

namespace kernelserve::engine {

class AutotuneCache;
class MemoryManager;
class PlanCache;
class RegionMapper;
class StepCache;
class TensorStore;

struct Context {
  const Registry& registry;
  const DeviceInfo& device;
  const Limits& limits;
  MemoryManager& memory;
  TensorStore& store;
  RegionMapper& regions;
  AutotuneCache& autotuned;
  StepCache& steps;
  PlanCache& plans;
};

}  // namespace kernelserve::engine
