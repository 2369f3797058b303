// Reading and writing .npy, .npz and .safetensors files. Every error names its file.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/files/stored_array.h"
#include "kernelserve/client/run.h"

namespace kernelserve::cli {

using NamedTensors = client::ByName<Tensor>;

// A file's tensors, each as the function that reads it.
using Readers = client::ByName<std::function<Result<Tensor>(Notes&)>>;

// Reads a tensor only when it is asked for, so a checkpoint's other tensors cost nothing and may
// be of any dtype. Tensors may outlive the TensorFile.
class TensorFile {
 public:
  // Goes by the file's content, whatever its extension.
  static Result<TensorFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  // Sorted. The one tensor of a .npy file has the empty name.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const { return readers_.contains(name); }

  // On a miss, the error lists the nearest names.
  Result<Tensor> Read(std::string_view name, Notes& notes) const;

 private:
  std::string path_;
  Readers readers_;
};

// Fails if `count` tensors could not be written there. Leaves nothing behind.
Status CheckOutputPath(const std::string& path, size_t count);

// The extension chooses the format. The file appears whole or not at all, and one that was
// already there survives a failure.
Status WriteTensors(const std::string& path, const NamedTensors& tensors, Notes& notes);

// The same two for a text file of any name.
Status CheckWritable(const std::string& path);
Status WriteText(const std::string& path, std::string_view text);

}  // namespace kernelserve::cli
