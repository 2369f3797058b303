// Reading and writing .npy, .npz and .safetensors files. Every error names its file.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/files/to_tensor.h"
#include "kernelserve/client/run.h"

namespace kernelserve::cli {

using NamedTensors = client::ByName<Tensor>;

// One of a file's tensors.
struct Reader {
  std::function<Result<Tensor>(Notes&)> read;
  // Fails if its header describes what no tensor can be, such as a dtype that kernelserve lacks.
  std::function<Status()> check_usable = [] { return Status(); };
};

using Readers = client::ByName<Reader>;

// Reads a tensor only when it is asked for, so a checkpoint's other tensors cost nothing and may
// be of any dtype. Tensors may outlive the TensorFile.
class TensorFile {
 public:
  // Goes by the file's content, whatever its extension. A checkpoint's folder or .json index opens
  // as one file.
  static Result<TensorFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  // Sorted. The one tensor of a .npy file has the empty name.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const { return readers_.contains(name); }

  // For one of names(). It reads none of the elements.
  Status CheckUsable(const std::string& name) const { return readers_.at(name).check_usable(); }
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
