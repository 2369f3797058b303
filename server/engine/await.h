// Waits for one of the engine's answers, for callers that have a thread to spare.
#pragma once

#include <future>
#include <memory>

#include "kernelserve/status.h"

namespace kernelserve::engine {

// `submit` takes the callback, and returns whether the request was admitted.
template <typename T, typename Submit>
Result<T> Await(const Submit& submit) {
  const auto promise = std::make_shared<std::promise<Result<T>>>();
  std::future<Result<T>> future = promise->get_future();
  KS_RETURN_IF_ERROR(
      submit([promise](Result<T> result) { promise->set_value(std::move(result)); }));
  return future.get();
}

}  // namespace kernelserve::engine
