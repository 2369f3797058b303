#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/pairformer/cpu_lanes.h"

namespace kernelserve::pairformer {
namespace {

// A step's runs of eight suit a GPU's thread, and are too short for a CPU's vectors. So the two
// steps that pass over whole activations take longer pieces here.
constexpr int64_t kPiece = 1024;
using Piece = std::array<float, kPiece>;

row_math::Row LoadPiece(const Strided& from, const Line& line, int64_t column, row_math::Row to) {
  if (from.present() && from.along == 1) {
    row_math::Load(from.tensor.data, from.tensor.dtype, from.Offset(line, column), to);
  } else if (!from.present() || from.along == 0) {
    std::ranges::fill(to, from.present() ? from.Load<OneLane>(line, column) : 0);
  } else {
    for (float& value : to) value = from.Load<OneLane>(line, column++);
  }
  return to;
}

// Writes make(column, values, spare), which fills `values`, all along a line of the output.
template <typename Work, typename Make>
void StorePieces(const Work& step, const Line& line, const Make& make) {
  Piece values;
  Piece spare;
  for (int64_t column = 0; column < step.lines.width; column += kPiece) {
    const int64_t count = std::min(kPiece, step.lines.width - column);
    const row_math::Row row(values.data(), count);
    make(column, row, row_math::Row(spare.data(), count));
    row_math::Store(row, step.out.tensor.data, step.out.tensor.dtype,
                    step.out.Offset(line, column));
  }
}

struct CombinePieces : Combine {
  void operator()(OneLane /*lane*/, const Line& line) const {
    StorePieces(*this, line, [&](int64_t column, row_math::Row row, row_math::Row spare) {
      const auto load = [&](const Strided& from) { return LoadPiece(from, line, column, spare); };
      LoadPiece(value, line, column, row);
      if (gate.present()) {
        row_math::Sigmoid(load(gate));
        row_math::MultiplyBy(row, spare.data());
      }
      if (factor.present()) row_math::MultiplyBy(row, load(factor).data());
      row_math::Add(row, load(residual).data());
    });
  }
};

struct NormalizePiece : Normalize {
  void operator()(OneLane lane, const Line& line) const {
    if (lines.width > kPiece) return Normalize::operator()(lane, line);
    StorePieces(*this, line, [&](int64_t /*column*/, row_math::Row row, row_math::Row spare) {
      const double variance = row_math::Center(LoadPiece(x, line, 0, row));
      row_math::Affine(row, static_cast<float>(1 / std::sqrt(variance + eps)));
      row_math::MultiplyBy(row, LoadPiece(weight, line, 0, spare).data());
      row_math::Add(row, LoadPiece(bias, line, 0, spare).data());
    });
  }
};

template <typename Work>
Work ForCpu(const Work& step) {
  return step;
}
CombinePieces ForCpu(const Combine& step) { return {step}; }
NormalizePiece ForCpu(const Normalize& step) { return {step}; }

}  // namespace

Status RunOnCpu(const LaunchArgs& args, const Step& any) {
  return OnCpuStream([=](const LaunchArgs&) {
    std::visit([](const auto& step) { RunLinesOnHost(ForCpu(step)); }, any);
  })(args);
}

bool RegisterOnCpu(const std::string& op, const char* doc, Composition plan) {
  return RegisterCpuKernel(op, doc, std::bind_front(plan, RunOnCpu));
}

}  // namespace kernelserve::pairformer
