// From the command line's arguments to an operator's inputs.
#pragma once

#include <string>
#include <vector>

#include "client/cli/files/tensor_file.h"
#include "kernelserve/client/info.h"

namespace kernelserve::cli {

struct InputArguments {
  // NAME=FILE, NAME=FILE:KEY, NAME=VALUES or NAME=SPEC. These win over `archives`.
  std::vector<std::string> named = {};
  // Files whose tensors are matched to the inputs by name.
  std::vector<std::string> archives = {};
  // In an archive that has names with this prefix, only those count.
  std::string prefix = {};
  // When not empty, floating tensors are cast to it.
  std::string dtype = {};
};

struct Inputs {
  NamedTensors tensors;
  client::ByName<client::RandomTensor> random;
};

// Fails if a required input is missing, with the nearest names that the archives have.
Result<Inputs> LoadInputs(const client::OpSchema& op, const InputArguments& arguments,
                          Notes& notes);

}  // namespace kernelserve::cli
