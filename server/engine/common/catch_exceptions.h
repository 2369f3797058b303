// The boundary at which an exception becomes one request's error.
#pragma once

#include <exception>
#include <new>

#include "kernelserve/status.h"

namespace kernelserve::engine {

template <typename Body>
Status CatchExceptions(const Body& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return ResourceExhausted("the server is out of host memory");
  } catch (const std::exception& error) {
    return Internal("unexpected exception: ", Quote(error.what()));
  }
}

}  // namespace kernelserve::engine
