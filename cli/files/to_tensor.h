// From a file's array to the client's tensor.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "formats/stored_array.h"
#include "kernelserve/client/tensor.h"

namespace kernelserve::cli {

using client::Tensor;
using formats::Bytes;

// Things to tell the user, each of them once.
using Notes = std::set<std::string>;

inline Result<Tensor> ToTensor(const formats::StoredArray& array, Notes& notes) {
  KS_ASSIGN_OR_RETURN(Bytes bytes, formats::TensorBytes(array));
  if (array.type.foreign == formats::Foreign::kF64) {
    notes.insert("float64 inputs are computed as f32");
  }
  return Tensor::Share(array.spec(), std::move(bytes.memory));
}

}  // namespace kernelserve::cli
