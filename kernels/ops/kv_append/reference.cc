#include "kernels/ops/kv_append/reference.h"

#include <map>

namespace kernelserve::kv_append {

std::vector<double> Reference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const int cache = problem.op->InputIndex(request.result);
  const int source = problem.op->InputIndex(request.result == "k_cache" ? "k" : "v");
  const int slots = problem.op->InputIndex("slots");

  std::map<int64_t, int64_t> last_token;
  for (int64_t token = 0; token < problem.input(slots).elements(); ++token) {
    last_token[static_cast<int64_t>(request.Load(slots, token))] = token;
  }

  const bool heads_first = problem.GetString("layout") == "bhsd";
  const Shape& to = problem.input(cache).shape;
  const Shape& from = problem.input(source).shape;
  std::vector<double> values;
  for (const int64_t row : request.rows) {
    const int64_t head = heads_first ? row / to[2] % to[1] : row % to[2];
    const int64_t slot = heads_first ? row / to[2] / to[1] * to[2] + row % to[2] : row / to[2];
    int input = cache;
    int64_t input_row = row;
    if (const auto written = last_token.find(slot); written != last_token.end()) {
      const int64_t token = written->second;
      input = source;
      input_row = heads_first && from.size() == 4
                      ? (token / from[2] * from[1] + head) * from[2] + token % from[2]
                      : token * from[from.size() - 2] + head;
    }
    for (int64_t c = 0; c < to[3]; ++c)
      values.push_back(request.Load(input, input_row * to[3] + c));
  }
  return values;
}

}  // namespace kernelserve::kv_append
