// From the command line's arguments to an operator's inputs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/files/tensor_file.h"
#include "kernels/core/op.h"
#include "kernelserve/client/info.h"

namespace kernelserve::cli {

struct InputArguments {
  // NAME=FILE, NAME=FILE:KEY, NAME=@TENSOR, NAME=VALUES or NAME=SPEC. These win over `archives`.
  std::vector<std::string> named = {};
  // Files whose tensors are matched to the inputs by name, or @PREFIX for the server's.
  std::vector<std::string> archives = {};
  // In an archive that has names with this prefix, only those count.
  std::string prefix = {};
  // When not empty, floating tensors are cast to it.
  std::string dtype = {};
};

struct Inputs {
  NamedSpecs Specs() const;

  NamedTensors tensors;
  client::ByName<client::RandomTensor> random;
  client::ByName<client::ResidentTensor> preloaded;
};

// The prefix as it stands before a name: with a dot, unless it is empty or has a separator.
std::string WithSeparator(std::string prefix);

// Looks a name up on the server.
using FindPreloaded = std::function<Result<client::ResidentTensor>(const std::string&)>;

// Fails if a required input is missing, with the nearest names that the archives have.
Result<Inputs> LoadInputs(const client::OpSchema& op, const InputArguments& arguments, Notes& notes,
                          const FindPreloaded& find);

}  // namespace kernelserve::cli
