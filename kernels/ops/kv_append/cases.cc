#include <map>

#include "kernels/harness/suite.h"

namespace kernelserve::kv_append {
namespace {

using enum DType;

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

struct Append {
  std::string name;
  DType dtype = kBF16;
  Shape tokens;  // {T} or {B, S}.
  int64_t pages = 5;
  int64_t page_size = 16;
  int64_t heads = 2;
  int64_t head_dim = 64;
  int64_t value_dim = 64;
  bool heads_first = false;
  Fill slots = nullptr;  // By default random, so some repeat; a few are -1.
  DType index_dtype = kI32;
  std::string error = {};
  Tier tier = Tier::kSmall;
};

Case MakeCase(const Append& a) {
  const auto spec = [&](Shape shape, int64_t dim) {
    shape.insert(shape.begin() + (a.heads_first ? 1 : std::ssize(shape)), a.heads);
    shape.push_back(dim);
    return TensorSpec{a.dtype, shape};
  };
  const Fill random_slots = [capacity = a.pages * a.page_size](int64_t token) {
    return token % 9 == 4 ? -1 : static_cast<double>(RandomBits(0, token) % capacity);
  };
  return {.name = StrCat(a.name, a.heads_first ? "_bhsd_" : "_", a.dtype),
          .inputs = {{"k", spec(a.tokens, a.head_dim)},
                     {"v", spec(a.tokens, a.value_dim)},
                     {"k_cache", spec({a.pages, a.page_size}, a.head_dim)},
                     {"v_cache", spec({a.pages, a.page_size}, a.value_dim)},
                     {"slots", {a.index_dtype, a.tokens}, a.slots ? a.slots : random_slots}},
          .attrs = {{"layout", a.heads_first ? "bhsd" : "bshd"}},
          .tier = a.tier,
          .error = a.error};
}

Fill Always(double slot) {
  return [slot](int64_t) { return slot; };
}

// The bad slot comes last, after good ones that must not be written.
Append Bad(const char* name, int64_t tokens, int64_t slot) {
  return {.name = StrCat(name, "_of_", tokens),
          .tokens = {tokens},
          .slots = [=](int64_t i) { return static_cast<double>(i == tokens - 1 ? slot : i % 80); },
          .index_dtype = kI64,
          .error = StrCat("slots[", tokens - 1, "] is ", slot)};
}

std::vector<Case> AllCases() {
  std::vector<Case> cases;
  for (const bool heads_first : {false, true}) {
    for (const DType dtype : {kF32, kF16, kBF16}) {
      cases.push_back(MakeCase({"tokens", dtype, {30}, 5, 16, 2, 128, 64, heads_first}));
      cases.push_back(MakeCase({"batch_odd", dtype, {3, 5}, 4, 7, 3, 37, 5, heads_first}));
    }
    cases.push_back(MakeCase({"many_tokens", kBF16, {3000}, 300, 16, 2, 8, 8, heads_first}));
  }
  const std::vector<Append> appends = {
      {.name = "page_of_one", .tokens = {8}, .pages = 20, .page_size = 1, .index_dtype = kI64},
      {.name = "one_slot", .tokens = {200}, .slots = Always(79)},
      {.name = "one_slot_many_tokens", .tokens = {2000}, .slots = Always(0)},
      {.name = "all_skipped", .tokens = {4}, .slots = Always(-1)},
      {.name = "no_tokens", .tokens = {0}},
      {.name = "no_pages", .tokens = {2}, .pages = 0, .slots = Always(-1)},
      {.name = "no_value_dim", .tokens = {9}, .value_dim = 0},
      {"tokens_66000", kF16, {66000}, 5000, 16, 1, 2, 2},
      {"heads_66000", kF16, {2}, 1, 2, 66000, 1, 1},
      Bad("slot_past_cache", 7, 80),
      Bad("slot_past_cache", 2000, 80),
      Bad("negative_slot", 7, -2),
      Bad("wrapping_slot", 7, int64_t{1} << 32),
      {.name = "prefill", .tokens = {8000}, .pages = 600, .heads = 8, .tier = Tier::kMedium},
      // Every slot of the last 16 pages, as sampled rows include the last ones.
      {.name = "cache_past_2_31",
       .tokens = {4096},
       .pages = 8208,
       .page_size = 256,
       .heads = 8,
       .head_dim = 128,
       .value_dim = 8,
       .slots = [](int64_t token) { return static_cast<double>(int64_t{8192} * 256 + token); },
       .tier = Tier::kLarge},
  };
  for (const Append& append : appends) cases.push_back(MakeCase(append));
  return cases;
}

const bool kRegistered = RegisterSuite({
    .op = "kv_append",
    .cases = AllCases,
    .reference = Reference,
    .tolerance = [](const Problem&) { return Tolerance(); },  // A copy is exact.
});

}  // namespace
}  // namespace kernelserve::kv_append
