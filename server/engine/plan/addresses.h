// Where a plan's values lie in one call, and so what each of its launches is given.
#pragma once

#include <cstddef>

#include "server/engine/plan/plan.h"

namespace kernelserve::engine {

struct Addresses {
  const ProgramPlan& plan;
  const Bindings& bindings;
  std::byte* scratch = nullptr;
  std::byte* reply = nullptr;  // Pinned.

  std::byte* Of(int value) const;
  ErrorWord* ErrorWords() const;
  // The caller supplies packed weights that do not lie in scratch.
  LaunchArgs Arguments(Stream& stream, size_t index) const;
};

}  // namespace kernelserve::engine
