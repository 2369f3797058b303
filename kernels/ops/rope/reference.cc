#include "kernels/ops/rope/reference.h"

#include <cmath>
#include <map>

#include "kernels/harness/reference_tools.h"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

int64_t IndexAt(const ReferenceRequest& request, Input input, int64_t index) {
  return static_cast<int64_t>(request.Load(input, index));
}

std::map<int64_t, int64_t> TokenOfEachSlot(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const TensorSpec& positions = problem.input(kPositions);
  const int64_t page = problem.input(kKCache).dim(1);
  std::map<int64_t, int64_t> tokens;
  for (int64_t token = 0; token < positions.elements(); ++token) {
    const int64_t position = IndexAt(request, kPositions, token);
    if (position < 0) continue;
    if (problem.has_input(kSlots)) {
      tokens[IndexAt(request, kSlots, token)] = token;
      continue;
    }
    const int64_t sequence =
        positions.rank() == 1 ? IndexAt(request, kSequence, token) : token / positions.dim(1);
    const int64_t entry = sequence * problem.input(kBlockTable).dim(1) + position / page;
    tokens[IndexAt(request, kBlockTable, entry) * page + position % page] = token;
  }
  return tokens;
}

// `kind` is 'q', 'k' or 'v', and `head` counts those of that kind.
std::vector<double> HeadOf(const ReferenceRequest& request, char kind, int64_t token,
                           int64_t head) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const int64_t size = problem.output(0).dim(-1);
  std::vector<double> x(size);
  const int64_t position = IndexAt(request, kPositions, token);
  if (position < 0) return x;
  if (kind != 'q') head += problem.GetInt("q_heads");
  if (kind == 'v') head += ResultSpec(request).dim(-2);
  double squares = 0;
  for (int64_t i = 0; i < size; ++i) {
    x[i] = request.Load(kQkv, token * problem.input(kQkv).dim(-1) + head * size + i);
    squares = r.F32(squares + x[i] * x[i]);
  }
  if (kind == 'v') return x;
  if (const Input weight = kind == 'q' ? kQNormWeight : kKNormWeight; problem.has_input(weight)) {
    const double rms =
        r.F32(std::sqrt(squares / static_cast<double>(size) + problem.GetFloat("eps")));
    for (int64_t i = 0; i < size; ++i) x[i] = r.Stored(r.F32(x[i] / rms) * request.Load(weight, i));
  }
  std::vector<double> rotated = x;
  const int64_t half = problem.input(kCosSin).dim(1) / 2;
  const bool interleaved = problem.GetBool("interleaved");
  for (int64_t i = 0; i < 2 * half; ++i) {
    const int64_t angle = 2 * half * position + (interleaved ? i / 2 : i % half);
    const int64_t partner = interleaved ? i ^ 1 : (i + half) % (2 * half);
    rotated[i] = r.F32(x[i] * request.Load(kCosSin, angle)) +
                 r.F32((partner > i ? -1 : 1) * x[partner] * request.Load(kCosSin, angle + half));
  }
  return rotated;
}

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& result = ResultSpec(request);
  const int cache = request.problem.op->InputIndex(request.result);
  const auto tokens = cache >= 0 ? TokenOfEachSlot(request) : std::map<int64_t, int64_t>();
  const int64_t heads = result.dim(-2);
  const int64_t size = result.dim(-1);
  std::vector<double> values;
  for (const int64_t row : request.rows) {
    if (cache >= 0 && !tokens.contains(row / heads)) {
      for (int64_t i = 0; i < size; ++i) values.push_back(request.Load(cache, row * size + i));
      continue;
    }
    const int64_t token = cache >= 0 ? tokens.at(row / heads) : row / heads;
    const std::vector<double> head = HeadOf(request, request.result[0], token, row % heads);
    values.insert(values.end(), head.begin(), head.end());
  }
  return values;
}

}  // namespace kernelserve::rope
