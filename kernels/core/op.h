// What an operator is, apart from any back end: its schema, its shape rules and its cost.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/error_word.h"
#include "kernelserve/attrs.h"
#include "kernelserve/status.h"
#include "kernelserve/tensor.h"

namespace kernelserve {

inline constexpr int kMaxInputs = 32;
inline constexpr int kMaxOutputs = 8;

// The dtypes that an input may have.
std::vector<DType> FloatDTypes();
std::vector<DType> IndexDTypes();
std::vector<DType> MaskDTypes();

struct InputDef {
  std::string name;
  std::vector<DType> dtypes;
  std::string doc;
  bool optional = false;
  bool in_place = false;  // The operator changes it, so it must be a resident tensor.
  bool usual = false;     // It is optional only because an attribute can stand in for it.
};

struct OutputDef {
  std::string name;
  std::string doc;
  bool on_request = false;  // Computed only when asked for by name.
};

enum class AttrType : uint8_t { kBool, kInt, kFloat, kString, kDType };

// "bool", "int", "float", "string" or "dtype".
std::string_view AttrTypeName(AttrType type);

struct AttrDef {
  std::string name;
  AttrType type = AttrType::kBool;
  std::optional<AttrValue> default_value;  // Without one, the attribute may be absent.
  std::string doc;
  std::vector<std::string> choices = {};  // For kString and kDType; empty allows anything.
};

// Doubles, as products of legal sizes can pass 2^63.
struct Cost {
  double flops = 0;
  double bytes = 0;  // The least that must move through the device's memory.
};

struct OpDef;

// One validated call of an operator, without its data. Inputs and outputs are in schema order.
struct Problem {
  const OpDef* op = nullptr;
  std::vector<std::optional<TensorSpec>> inputs;
  std::vector<std::optional<TensorSpec>> outputs;
  Attrs attrs;  // In their declared types, with defaults filled in.
  Cost cost;
  // By input, in elements and not negative, for those that are not dense. Only a caller in the same
  // process has any, and it uses a plan for them only if that sets Plan::follows_strides.
  std::map<int, Shape> strides = {};

  bool has_input(int index) const { return inputs[index].has_value(); }
  bool has_output(int index) const { return outputs[index].has_value(); }
  bool has_attr(std::string_view name) const { return attrs.contains(name); }

  // These need the input, output or attribute to be present.
  const TensorSpec& input(int index) const;
  const TensorSpec& output(int index) const;
  bool GetBool(std::string_view name) const;
  int64_t GetInt(std::string_view name) const;
  double GetFloat(std::string_view name) const;
  const std::string& GetString(std::string_view name) const;

  DType GetDType(std::string_view name, DType if_absent) const;

  // "gemm a=bf16[2,3] b=bf16[3,4] alpha=1 ...": equal exactly for equal dense problems.
  std::string ToString() const;
};

struct Inferred {
  std::vector<TensorSpec> outputs;  // One for each OutputDef, asked for or not.
  double flops = 0;
  std::optional<double> bytes = std::nullopt;  // By default, every input and output once.
};

// How an operator reads an input. Here a row is an index along the first axis.
enum class RowUse : uint8_t {
  kWhole,      // Any row of the outputs may depend on all of it.
  kRows,       // It has a row for each row of the outputs.
  kRowsOrOne,  // The same, or one row that stands for all.
};

// The claim that each row of every output depends only on the same row of `inputs`, and on the
// whole of the other inputs: not on other rows, on their number, or on where the row stands.
struct RowRule {
  std::vector<std::string> inputs;
  // Set when the claim holds only for some problems, which `needs` describes. It must also answer
  // for a problem that has nothing but its attributes and the rank of its first input.
  std::function<bool(const Problem&)> holds = nullptr;
  std::string needs = {};
  // For one of `inputs` that is present. Without it, each is kRows.
  std::function<RowUse(const Problem&, int input)> use = nullptr;
};

struct OpDef {
  std::string name;
  std::string doc;
  std::vector<InputDef> inputs;
  std::vector<OutputDef> outputs;
  std::vector<AttrDef> attrs;

  // Checks what the schema cannot (ranks, matching sizes, attribute ranges). It sees `inputs`
  // and `attrs` only, and its errors need not name the operator.
  std::function<Result<Inferred>(const Problem&)> infer;

  // Set when kernels check input values on the device: the message for a reported ErrorWord.
  std::function<std::string(const Problem&, const ErrorWord&)> describe_error = nullptr;
  // It reports nothing about a problem that has no i32 or i64 input.
  bool checks_only_indices = false;

  // Set when the one output can be a run of the first input's bytes: where that run starts, for a
  // problem in which it is. The engine may then make the step a view, with no launch.
  std::function<std::optional<int64_t>(const Problem&)> view_offset = nullptr;

  // Without one, the operator is taken to mix the rows of a batch.
  std::optional<RowRule> rows = std::nullopt;

  // -1 when there is none of that name.
  int InputIndex(std::string_view input) const;
  int OutputIndex(std::string_view output) const;
};

using NamedSpecs = std::map<std::string, TensorSpec, std::less<>>;

// Validates a call and infers its outputs: every default one, plus those in `wanted_outputs`.
// Errors are INVALID_ARGUMENT and start with the operator's name.
Result<Problem> MakeProblem(const OpDef& op, const NamedSpecs& inputs, const Attrs& attrs,
                            std::span<const std::string> wanted_outputs = {});

// Success for a clean word; otherwise INVALID_ARGUMENT in the operator's own words.
Status ErrorWordStatus(const Problem& problem, const ErrorWord& word);

}  // namespace kernelserve
