#include <cmath>
#include <map>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

using enum DType;

enum class Target : uint8_t { kOutputs, kSlots, kTable };

struct Rotation {
  std::string name;
  DType dtype = kBF16;
  Shape tokens = {3, 5};  // {B, S}, or {T} for three sequences that take turns.
  int64_t q_heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 64;
  int64_t rotary_dim = head_dim;
  Target target = Target::kTable;
  bool norms = false;
  bool interleaved = false;
  int64_t page = 4;
  DType index_dtype = kI32;
  Tier tier = Tier::kSmall;
};

// A sequence starts at a position of its own, and has its pages in falling order, between those
// of the others. Every seventh token is padding, and holds NaN.
Case MakeCase(const Rotation& r) {
  const bool packed = r.tokens.size() == 1;
  const int64_t batch = packed ? 3 : r.tokens[0];
  const int64_t length = packed ? CeilDiv(r.tokens[0], batch) : r.tokens[1];
  const int64_t columns = CeilDiv(length + 10, r.page);
  const int64_t pages = batch * columns + 1;
  const int64_t width = (r.q_heads + 2 * r.kv_heads) * r.head_dim;
  const auto pads = [](int64_t token) { return token % 7 == 3; };
  const auto sequence = [=](int64_t token) { return packed ? token % batch : token / length; };
  const auto position = [=](int64_t token) {
    return pads(token) ? -1
                       : (sequence(token) * 5 + 2) % 11 + (packed ? token / batch : token % length);
  };
  const auto angles = [half = r.rotary_dim / 2](int64_t i) {
    const int64_t row = i / half / 2;
    const double angle = static_cast<double>(row) * std::pow(100.0, -static_cast<double>(i % half) /
                                                                        static_cast<double>(half));
    return i / half % 2 == 0 ? std::cos(angle) : std::sin(angle);
  };
  const auto qkv = [=, normal = Pooled({})](int64_t i) {
    return pads(i / width) ? kNaN : normal(i);
  };
  Shape qkv_shape = r.tokens;
  qkv_shape.push_back(width);
  Case test = {
      .name = StrCat(r.name, "_", r.dtype, "_d", r.head_dim, "_r", r.rotary_dim,
                     r.interleaved ? "_interleaved" : ""),
      .inputs = {{"qkv", {r.dtype, qkv_shape}, qkv},
                 {"positions", {r.index_dtype, r.tokens}, position},
                 {"cos_sin", {kF32, {columns * r.page + 2, r.rotary_dim}}, angles}},
      .attrs = {{"q_heads", r.q_heads}, {"kv_heads", r.kv_heads}, {"interleaved", r.interleaved}},
      .tier = r.tier};
  const auto add = [&](const char* name, DType dtype, const Shape& shape, Fill fill = nullptr) {
    test.inputs.push_back({name, {dtype, shape}, std::move(fill)});
  };
  if (r.norms) {
    add("q_norm_weight", r.dtype, {r.head_dim});
    add("k_norm_weight", r.dtype, {r.head_dim});
  }
  if (r.target != Target::kTable) test.outputs = {"k", "v"};
  if (r.target == Target::kOutputs) return test;
  add("k_cache", r.dtype, {pages, r.page, r.kv_heads, r.head_dim}, Pooled({.seed = 1}));
  add("v_cache", r.dtype, {pages, r.page, r.kv_heads, r.head_dim}, Pooled({.seed = 2}));
  if (r.target == Target::kSlots) {
    add("slots", r.index_dtype, r.tokens,
        [last = pages * r.page - 1](int64_t token) { return token % 5 == 1 ? -1 : last - token; });
    return test;
  }
  add("block_table", r.index_dtype, {batch, columns},
      [=](int64_t i) { return pages - 1 - i % columns * batch - i / columns; });
  if (packed) {
    add("sequence", r.index_dtype, r.tokens,
        [=](int64_t token) { return pads(token) ? -1 : sequence(token); });
  }
  return test;
}

void AddShapes(std::vector<Case>& cases) {
  const auto add = [&](const Rotation& r) -> Case& { return cases.emplace_back(MakeCase(r)); };
  for (const bool interleaved : {false, true}) {
    for (const DType dtype : FloatDTypes()) {
      add({.name = "batch", .dtype = dtype, .interleaved = interleaved});
      add({"packed_norms", dtype, {20}, 3, 1, 128, 128, Target::kTable, true, interleaved});
      add({"odd", dtype, {2, 4}, 3, 3, 38, 22, Target::kSlots, true, interleaved, 3, kI64});
    }
    add({"partial", kBF16, {9}, 2, 1, 80, 32, Target::kSlots, true, interleaved});
    add({"smallest", kF16, {40}, 1, 1, 2, 2, Target::kOutputs, false, interleaved});
    add({"largest", kBF16, {5}, 2, 1, 1024, 1022, Target::kTable, true, interleaved});
  }
  add({.name = "decode", .tokens = {1, 1}, .q_heads = 32, .kv_heads = 8, .page = 64});
  add({.name = "decode", .tokens = {32, 1}, .head_dim = 128, .page = 1, .index_dtype = kI64});
  for (const Target target : {Target::kSlots, Target::kTable}) {
    Case& test = add({.name = target == Target::kSlots ? "bhsd_slots" : "bhsd", .target = target});
    test.attrs["layout"] = "bhsd";
    for (const char* cache : {"k_cache", "v_cache"})
      InputOf(test, cache).spec.shape = {13, 2, 4, 64};
  }
  for (const Rotation& r :
       {Rotation{"latent", kBF16, {3, 2}, 4, 1, 576, 64, Target::kTable, false, true},
        Rotation{"latent", kF32, {9}, 3, 1, 38, 22},
        Rotation{"latent_outputs", kF16, {5}, 2, 1, 48, 16, Target::kOutputs}}) {
    Case& test = add(r);
    test.attrs["latent"] = true;
    test.inputs[0] = {"qkv", test.inputs[0].spec};
    test.inputs[0].spec.shape.back() -= r.head_dim;
    std::erase_if(test.inputs, [](const CaseInput& input) { return input.name == "v_cache"; });
  }
  add({.name = "no_rotation", .rotary_dim = 0, .norms = true});
  add({.name = "no_keys", .kv_heads = 0, .target = Target::kOutputs});
  add({.name = "no_tokens", .tokens = {3, 0}});
  add({.name = "equal_heads", .q_heads = 2}).attrs.erase("kv_heads");
  InputOf(add({.name = "flat_slots", .target = Target::kSlots}), "slots").spec.shape = {15};
  Case& keys = add({.name = "key_norm", .norms = true});
  std::erase_if(keys.inputs, [](const CaseInput& input) { return input.name == "q_norm_weight"; });
  keys.attrs["eps"] = 0.5;
  // Each square passes f16's range.
  InputOf(add({.name = "outliers", .dtype = kF16, .norms = true}), "qkv").fill =
      Random({.scale = 5000});

  for (const bool norms : {false, true}) {
    add({"prefill",
         kBF16,
         {2048},
         32,
         8,
         norms ? 128 : 64,
         64,
         Target::kTable,
         norms,
         false,
         64,
         kI32,
         Tier::kMedium});
  }
  add({.name = "long_batch", .tokens = {70'001, 1}, .head_dim = 16, .tier = Tier::kMedium});
  add({"long_offsets",
       kBF16,
       {2'110'000},
       1,
       1,
       1024,
       16,
       Target::kTable,
       false,
       false,
       256,
       kI32,
       Tier::kLarge});
}

void AddErrors(std::vector<Case>& cases) {
  // Token 0 is at position 2 of sequence 0, and there are 13 pages of 4 slots.
  const auto bad_value = [&](const char* input, int64_t value, const char* expected) {
    const Target target = std::string_view(input) == "slots" ? Target::kSlots : Target::kTable;
    Case& test = cases.emplace_back(MakeCase({.name = StrCat("bad_", input, value),
                                              .tokens = {15},
                                              .target = target,
                                              .index_dtype = kI64}));
    Fill& fill = InputOf(test, input).fill;
    fill = Except(fill, {{0, static_cast<double>(value)}});
    test.error =
        StrCat("'", input, "' holds ", value, " at position 0; expected one of the ", expected);
  };
  for (const int64_t value : {int64_t{-2}, int64_t{52}, int64_t{1} << 32}) {
    bad_value("positions", value, "18 rows of 'cos_sin'");
    bad_value("slots", value, "cache's 52 slots");
  }
  bad_value("positions", 18, "18 rows of 'cos_sin'");
  bad_value("positions", 16, "places in a row of 'block_table', which has 4 pages of 4 tokens");
  for (const int64_t value : {-1, 3}) bad_value("sequence", value, "3 rows of 'block_table'");
  for (const int64_t value : {-1, 13}) bad_value("block_table", value, "cache's 13 pages");

  const auto refused = [&](const char* name, const char* error) -> Case& {
    Case& test = cases.emplace_back(MakeCase({.name = name, .tokens = {15}}));
    test.error = error;
    return test;
  };
  refused("bad_heads", "with q_heads = 5, kv_heads = 2").attrs["q_heads"] = int64_t{5};
  refused("no_heads", "attribute 'q_heads' is missing").attrs.erase("q_heads");
  refused("no_sequence", "input 'sequence' is needed").inputs.pop_back();
  refused("one_cache", "expected 'k_cache' and 'v_cache'").inputs.resize(4);
  InputOf(refused("wide_table", "R of at most D = 64"), "cos_sin").spec.shape = {18, 128};
  InputOf(refused("bad_cache", "Hk = 2 and D = 64"), "k_cache").spec.shape = {13, 2, 4, 64};
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddShapes(cases);
  AddErrors(cases);
  return cases;
}

int64_t IndexAt(const ReferenceRequest& request, Input input, int64_t index) {
  return static_cast<int64_t>(request.Load(input, index));
}

bool HeadsFirst(const Problem& problem) { return problem.GetString("layout") == "bhsd"; }

std::map<int64_t, int64_t> TokenOfEachSlot(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const TensorSpec& positions = problem.input(kPositions);
  const int64_t page = problem.input(kKCache).dim(HeadsFirst(problem) ? 2 : 1);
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
  if (kind == 'v') head += problem.GetInt(problem.has_attr("kv_heads") ? "kv_heads" : "q_heads");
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
  const int64_t first = problem.GetBool("latent") ? size - 2 * half : 0;
  const bool interleaved = problem.GetBool("interleaved");
  for (int64_t i = 0; i < 2 * half; ++i) {
    const int64_t angle = 2 * half * position + (interleaved ? i / 2 : i % half);
    const int64_t partner = interleaved ? i ^ 1 : (i + half) % (2 * half);
    rotated[first + i] =
        r.F32(x[first + i] * request.Load(kCosSin, angle)) +
        r.F32((partner > i ? -1 : 1) * x[first + partner] * request.Load(kCosSin, angle + half));
  }
  return rotated;
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& result = ResultSpec(request);
  const int cache = request.problem.op->InputIndex(request.result);
  const auto tokens = cache >= 0 ? TokenOfEachSlot(request) : std::map<int64_t, int64_t>();
  // The slots that lie between one head's row and the next head's.
  const int64_t run = cache >= 0 && HeadsFirst(request.problem) ? result.dim(2) : 1;
  const int64_t heads = result.dim(cache >= 0 && HeadsFirst(request.problem) ? 1 : -2);
  const int64_t size = result.dim(-1);
  std::vector<double> values;
  for (const int64_t row : request.rows) {
    const int64_t slot = row / run / heads * run + row % run;
    if (cache >= 0 && !tokens.contains(slot)) {
      for (int64_t i = 0; i < size; ++i) values.push_back(request.Load(cache, row * size + i));
      continue;
    }
    const int64_t token = cache >= 0 ? tokens.at(slot) : slot;
    const std::vector<double> head = HeadOf(request, request.result[0], token, row / run % heads);
    values.insert(values.end(), head.begin(), head.end());
  }
  return values;
}

const bool kRegistered = RegisterSuite({.op = "rope", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::rope
