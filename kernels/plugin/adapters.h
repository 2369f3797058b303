// From a plug-in's C declarations to the core's types.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernelserve/plugin.h"

namespace kernelserve::plugin {

Result<OpDef> AdaptOp(const KsOp& op);
Result<Kernel> AdaptKernel(const KsKernel& kernel);

inline std::string Text(const char* text) { return text == nullptr ? "" : text; }
// Split at spaces.
std::vector<std::string> Words(const char* text);
// Names become metrics' labels and parts of command lines, so they are short and plain: letters,
// digits, '_' and `extra`.
Result<std::string> Name(std::string_view kind, const char* name, std::string_view extra = "");

// Checks `count` structs that all start with the same struct_size, and returns that.
Result<size_t> CheckStructs(std::string_view type, const void* first, size_t count,
                            size_t our_size);

// An array of the plug-in's structs, which may be smaller or larger than ours.
template <typename Struct>
Result<std::vector<Struct>> ReadStructs(std::string_view type, const Struct* first, size_t count) {
  KS_ASSIGN_OR_RETURN(const size_t size, CheckStructs(type, first, count, sizeof(Struct)));
  std::vector<Struct> copies(count);
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(&copies[i], reinterpret_cast<const std::byte*>(first) + i * size,
                std::min(size, sizeof(Struct)));
  }
  return copies;
}

// A Problem as a KsCall. It borrows the problem.
class CallView {
 public:
  CallView(const Problem& problem, void* user_data);
  CallView(const CallView&) = delete;
  CallView& operator=(const CallView&) = delete;

  // For `infer`: every output is there, with nothing set but its name.
  void AddBlankOutputs();
  // In schema order.
  void SetData(std::span<const void* const> inputs, std::span<void* const> outputs);

  const KsCall* get() const { return &call_; }
  // What KsFail wrote.
  std::string message() const;

 private:
  const OpDef& op_;
  std::vector<KsTensor> tensors_;  // The inputs, and then the outputs.
  std::vector<KsTensor*> present_;
  std::vector<KsAttr> attrs_;
  std::vector<const KsAttr*> present_attrs_;
  std::array<char, 512> message_ = {};
  KsCall call_;
};

}  // namespace kernelserve::plugin
