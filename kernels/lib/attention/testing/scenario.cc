#include "kernels/lib/attention/testing/scenario.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/core/arith.h"
#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/harness/rng.h"

namespace kernelserve::attention {
namespace {

using Ints = std::vector<int64_t>;

int64_t Longest(const Ints& lengths) { return lengths.empty() ? 0 : std::ranges::max(lengths); }

Ints Offsets(const Ints& lengths) {
  Ints offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

// The token axes of q, or of k and v, and which of those tokens the call uses.
struct Tokens {
  std::optional<int64_t> outer;  // Nothing when packed.
  int64_t length = 0;
  std::vector<bool> used;

  Tokens(std::optional<int64_t> outer_size, int64_t token_count)
      : outer(outer_size), length(token_count), used(outer_size.value_or(1) * token_count) {}

  void Use(int64_t first, int64_t count) { std::fill_n(used.begin() + first, count, true); }
};

class Builder {
 public:
  explicit Builder(const Scenario& scenario) : s_(scenario), batch_(std::ssize(s_.queries)) {
    if (!s_.packed_q) std::ranges::fill(s_.queries, Longest(s_.queries));
    if (s_.storage == KeyStorage::kDense) std::ranges::fill(s_.keys, Longest(s_.keys));
    used_keys_.resize(s_.keys.size());
    for (int64_t i = 0; i < batch_; ++i) {
      if (s_.queries[i] > 0) used_keys_[Source(i)] = s_.keys[Source(i)];
    }
  }

  Case Build() && {
    case_ = {.name = StrCat(s_.name, "_", s_.dtype), .attrs = s_.attrs, .tier = s_.tier};
    if (s_.lse) case_.outputs = {"lse"};
    AddOperand("q", QueryTokens(), s_.q_heads, s_.head_dim);
    const Tokens keys = KeyTokens();
    AddOperand("k", keys, s_.kv_heads, s_.head_dim);
    AddOperand("v", keys, s_.kv_heads, s_.value_dim.value_or(s_.head_dim));
    if (s_.storage != KeyStorage::kDense && s_.storage != KeyStorage::kPacked) {
      Ints lengths(batch_);
      for (int64_t i = 0; i < batch_; ++i) lengths[i] = s_.keys[Source(i)];
      AddIndices("kv_lens", lengths);
    }
    if (!s_.kv_index.empty()) AddIndices("kv_index", s_.kv_index);
    if (s_.mask) AddMask(*s_.mask);
    return std::move(case_);
  }

 private:
  int64_t Source(int64_t sequence) const {
    return s_.kv_index.empty() ? sequence : s_.kv_index[sequence];
  }

  void AddIndices(const char* name, const Ints& values) {
    case_.inputs.push_back({name,
                            {s_.index_dtype, {std::ssize(values)}},
                            Values(std::vector<double>(values.begin(), values.end()))});
  }

  Tokens QueryTokens() {
    const Ints offsets = Offsets(s_.queries);
    if (s_.packed_q) AddIndices("cu_seqlens_q", offsets);
    Tokens tokens = s_.packed_q ? Tokens(std::nullopt, offsets.back() + s_.padding)
                                : Tokens(batch_, Longest(s_.queries));
    for (int64_t i = 0; i < batch_; ++i) {
      if (s_.keys[Source(i)] > 0) tokens.Use(offsets[i], s_.queries[i]);
    }
    return tokens;
  }

  Tokens KeyTokens() {
    if (s_.storage == KeyStorage::kPaged) return PagedTokens();
    const bool packed =
        s_.storage == KeyStorage::kPacked || s_.storage == KeyStorage::kPackedPadded;
    Ints stored = s_.keys;
    if (!packed) std::ranges::fill(stored, Longest(s_.keys));
    for (int64_t& length : stored) {
      if (s_.storage == KeyStorage::kPackedPadded) length += 3;
    }
    const Ints offsets = Offsets(stored);
    if (packed) AddIndices("cu_seqlens_k", offsets);
    Tokens tokens = packed ? Tokens(std::nullopt, offsets.back() + s_.padding)
                           : Tokens(stored.size(), Longest(stored));
    for (size_t i = 0; i < stored.size(); ++i) tokens.Use(offsets[i], used_keys_[i]);
    return tokens;
  }

  Tokens PagedTokens() {
    const int64_t size = s_.page_size;
    Ints pages;
    for (const int64_t keys : s_.keys) {
      for (int64_t key = 0; key < keys; key += size) {
        pages.push_back(s_.idle_pages + std::ssize(pages));
      }
    }
    std::ranges::sort(pages, {}, [](int64_t page) { return RandomBits(0, page); });

    Tokens tokens(s_.idle_pages + std::ssize(pages), size);
    const int64_t columns = CeilDiv(Longest(s_.keys), size);
    Ints table;
    auto next = pages.begin();
    for (size_t i = 0; i < s_.keys.size(); ++i) {
      for (int64_t key = 0; key < columns * size; key += size) {
        const int64_t out_of_range = table.size() % 2 == 0 ? -1 : 1 << 30;
        table.push_back(key < s_.keys[i] ? *next++ : out_of_range);
        if (key < used_keys_[i]) tokens.Use(table.back() * size, std::min(size, s_.keys[i] - key));
      }
    }
    AddIndices("block_table", table);
    case_.inputs.back().spec.shape = {std::ssize(s_.keys), columns};
    return tokens;
  }

  void AddOperand(const char* name, const Tokens& tokens, int64_t heads, int64_t dim) {
    const auto layout = s_.attrs.find("layout");
    const bool heads_first =
        tokens.outer && layout != s_.attrs.end() && layout->second == AttrValue("bhsd");
    Shape shape = heads_first ? Shape{heads, tokens.length, dim} : Shape{tokens.length, heads, dim};
    if (tokens.outer) shape.insert(shape.begin(), *tokens.outer);
    const RandomFill random = {.seed = std::hash<std::string>()(s_.name + name)};
    const Fill fill = [=](int64_t index) {
      const int64_t row = index / dim;
      const int64_t token = heads_first
                                ? row / tokens.length / heads * tokens.length + row % tokens.length
                                : row / heads;
      return tokens.used[token] ? RandomValue(random, index) : kNaN;
    };
    case_.inputs.push_back({name, {s_.dtype, shape}, fill});
  }

  void AddMask(const MaskScenario& mask) {
    const Shape full = {batch_, s_.q_heads, Longest(s_.queries), Longest(s_.keys)};
    Shape shape(full.end() - std::ssize(mask.axes), full.end());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (mask.axes[axis] == '1') shape[axis] = 1;
    }
    const int64_t width = shape.empty() ? 1 : shape.back();
    const Fill fill = [width, dtype = mask.dtype](int64_t index) -> double {
      const bool hidden = RandomBits(1, index) % 3 == 0 || index / width % 7 == 6;
      if (IsFloat(dtype)) {
        return hidden ? -kInf : RandomValue({.seed = 2}, index);
      }
      // A wide integer must count as non-zero even when its low bytes are zero.
      const double attends = dtype == DType::kI64 ? 0x1p32 : (dtype == DType::kI32 ? -256 : 1);
      return hidden ? 0 : attends;
    };
    case_.inputs.push_back({"mask", {mask.dtype, shape}, mask.fill ? mask.fill : fill});
  }

  Scenario s_;
  int64_t batch_;
  Ints used_keys_;  // Of each key sequence: none if no query reads it.
  Case case_;
};

Ints RandomLengths(Rng& rng, int64_t count, int64_t longest) {
  Ints lengths(count);
  for (int64_t& length : lengths) length = rng.OneIn(8) ? 0 : rng.Between(1, longest);
  return lengths;
}

Attrs RandomAttrs(Rng& rng) {
  Attrs attrs;
  if (rng.OneIn(2)) attrs["layout"] = "bhsd";
  if (rng.OneIn(2)) attrs["causal"] = true;
  if (rng.OneIn(4)) attrs["causal_align"] = "top_left";
  if (rng.OneIn(3)) attrs["window_left"] = rng.Between(0, 150);
  if (rng.OneIn(4)) attrs["window_right"] = rng.Between(0, 50);
  if (rng.OneIn(4)) attrs["softcap"] = rng.Pick({1.5, 30.0});
  if (rng.OneIn(4)) attrs["scale"] = rng.Pick({0.0625, 0.25, -0.125});
  return attrs;
}

}  // namespace

Case MakeCase(const Scenario& scenario) { return Builder(scenario).Build(); }

Scenario RandomScenario(uint64_t seed) {
  Rng rng(seed);
  Scenario s = {.name = StrCat("random", seed)};
  s.dtype = rng.Pick({DType::kF32, DType::kF16, DType::kBF16, DType::kBF16});
  const int64_t batch = rng.Between(1, 4);
  s.queries = RandomLengths(rng, batch, rng.Pick({1, 4, 40, 140}));
  const int64_t kv_batch = rng.OneIn(4) ? rng.Between(1, 4) : batch;
  s.keys = RandomLengths(rng, kv_batch, rng.Pick({20, 150, 300}));
  for (int64_t i = 0; i < batch && kv_batch != batch; ++i) {
    s.kv_index.push_back(rng.Between(0, kv_batch - 1));
  }
  s.kv_heads = rng.Between(1, 2);
  s.q_heads = s.kv_heads * rng.Pick({1, 1, 2, 3, 4});
  s.head_dim = rng.OneIn(4) ? rng.Between(1, 100) : 8 * rng.Between(1, 16);
  if (rng.OneIn(4)) s.value_dim = rng.OneIn(2) ? rng.Between(1, 100) : 8 * rng.Between(1, 20);
  s.packed_q = rng.OneIn(2);
  s.storage = static_cast<KeyStorage>(rng.Between(0, 4));
  s.page_size = rng.Pick({1, 3, 16, 48, 64});
  if (rng.OneIn(3)) {
    s.mask = {rng.Pick({DType::kBool, DType::kU8, DType::kI32, DType::kF32, s.dtype}),
              rng.Pick({"bhqk", "qk", "b11k", "h1k", "b1q1"})};
  }
  s.index_dtype = rng.Pick({DType::kI32, DType::kI64});
  s.attrs = RandomAttrs(rng);
  s.lse = rng.OneIn(2);
  return s;
}

void MakeScoresOneHot(const Scenario& s, Case& test) {
  const auto scale = s.attrs.find("scale");
  const double sign = scale != s.attrs.end() && std::get<double>(scale->second) < 0 ? -1 : 1;
  const auto fill = [&](int64_t group, double factor) -> Fill {
    return [=, dim = s.head_dim](int64_t i) {
      return factor * RandomValue({}, i / dim / group * dim + i % dim);
    };
  };
  InputOf(test, "q").fill = fill(s.q_heads / s.kv_heads, 3000 * sign);
  InputOf(test, "k").fill = fill(1, 3000);
}

void MakeScoresHugeAndEqual(Case& test) {
  InputOf(test, "q").fill = InputOf(test, "k").fill = Constant(4096);
}

Fill FiniteBias(int64_t keys, double hidden) {
  return [=](int64_t i) { return i / keys % 3 != 0 && i % keys % 3 == 0 ? 0 : hidden; };
}

std::vector<std::pair<DType, double>> HidingValues() {
  return {{DType::kF32, std::numeric_limits<float>::lowest()},
          {DType::kF32, -1e9},
          {DType::kF16, -0x1.ffcp15},
          {DType::kBF16, -0x1.fep127}};
}

}  // namespace kernelserve::attention
