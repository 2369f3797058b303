// How the references of attention and its variants read a call: by name, and with nothing from
// params.h or sequence.h, so that a mistake there cannot hide in both.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention::reference {

struct Query {
  static constexpr int64_t kPadding = -1;  // The sequence of a token after the last offset.

  int64_t sequence = 0;
  int64_t position = 0;  // Inside the sequence.
  int64_t head = 0;
  int64_t result = 0;  // Where its values go in the reply.
};

// The call's inputs, addressed by meaning.
class Call {
 public:
  explicit Call(const ReferenceRequest& request)
      : request_(request),
        heads_first_(request.problem.has_attr("layout") &&
                     request.problem.GetString("layout") == "bhsd"),
        key_offsets_(Index("cu_seqlens_k") < 0 ? "cu_seqlens_q" : "cu_seqlens_k") {}

  bool Has(std::string_view input) const {
    return Index(input) >= 0 && request_.problem.has_input(Index(input));
  }
  const TensorSpec& Spec(std::string_view input) const {
    return request_.problem.input(Index(input));
  }
  int64_t Heads(std::string_view input) const {
    return Spec(input).dim(heads_first_ || Packed(input) ? 1 : 2);
  }
  int64_t Tokens(std::string_view input) const {
    if (Packed(input)) return Spec(input).dim(0);
    return Spec(input).dim(heads_first_ ? 2 : 1);
  }

  int64_t Queries(int64_t sequence) const {
    if (!Packed("q")) return Tokens("q");
    return Int("cu_seqlens_q", sequence + 1) - Int("cu_seqlens_q", sequence);
  }

  int64_t Keys(int64_t sequence) const {
    if (Has("kv_lens")) return Int("kv_lens", sequence);
    if (!Packed("k")) return Tokens("k");
    return Int(key_offsets_, Source(sequence) + 1) - Int(key_offsets_, Source(sequence));
  }

  // The token and head behind a row of a tensor that is laid out like `input`: "q" or "k".
  Query OfRow(std::string_view input, int64_t row) const {
    const int64_t heads = Heads(input);
    const int64_t tokens = Tokens(input);
    if (Packed(input)) return OfPackedToken(input, row / heads, row % heads);
    if (heads_first_) return {row / tokens / heads, row % tokens, row / tokens % heads};
    return {row / heads / tokens, row / heads % tokens, row % heads};
  }

  Query OfLseElement(int64_t row, int64_t token) const {
    if (Packed("q")) return OfPackedToken("q", token, row);
    return {row / Heads("q"), token, row % Heads("q")};
  }

  // `input` is "q", or laid out like it.
  std::vector<float> QueryVector(const Query& query, std::string_view input = "q") const {
    return Vector(input, query.sequence, Token(query), query.head);
  }

  double Lse(const Query& query) const {
    const int64_t row = (Packed("q") ? 0 : query.sequence * Heads("q")) + query.head;
    return request_.Load(Index("lse"), row * Tokens("q") + Token(query));
  }

  // `input` is "k" or "v".
  std::vector<float> KeyVector(std::string_view input, int64_t sequence, int64_t key,
                               int64_t head) const {
    const int64_t source = Source(sequence);
    if (Packed(input)) return Vector(input, 0, Int(key_offsets_, source) + key, head);
    if (!Has("block_table")) return Vector(input, source, key, head);
    const int64_t page_size = Tokens(input);
    const int64_t page = Int("block_table", source * Spec("block_table").dim(1) + key / page_size);
    return Vector(input, page, key % page_size, head);
  }

  // The index of one pair's element in `input`: "mask" or "bias".
  int64_t MaskIndex(const Query& query, int64_t key, std::string_view input = "mask") const {
    const Shape& shape = Spec(input).shape;
    const int64_t entry = shape.size() == 4 ? query.sequence * shape[0] / Sequences() : 0;
    const std::array<int64_t, 4> at = {entry, query.head, query.position, key};
    int64_t index = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      index = index * shape[axis] + at.at(4 - shape.size() + axis) % shape[axis];
    }
    return index;
  }

  // Its elements for one query.
  std::vector<double> MaskRow(const Query& query, int64_t keys,
                              std::string_view input = "mask") const {
    std::vector<double> values(keys);
    if (keys == 0) return values;
    const int mask = Index(input);
    const int64_t first = MaskIndex(query, 0, input);
    const int64_t step = MaskIndex(query, 1, input) - first;
    for (int64_t j = 0; j < keys; ++j) values[j] = request_.Load(mask, first + j * step);
    return values;
  }

  int64_t Int(std::string_view input, int64_t i) const {
    return static_cast<int64_t>(request_.Load(Index(input), i));
  }
  // The key sequence that a query sequence reads.
  int64_t Source(int64_t sequence) const {
    return Has("kv_index") ? Int("kv_index", sequence) : sequence;
  }

 private:
  int Index(std::string_view input) const { return request_.problem.op->InputIndex(input); }
  bool Packed(std::string_view input) const { return Spec(input).rank() == 3; }
  int64_t Sequences() const {
    return Packed("q") ? Spec("cu_seqlens_q").dim(0) - 1 : Spec("q").dim(0);
  }
  int64_t Token(const Query& query) const {
    return (Packed("q") ? Int("cu_seqlens_q", query.sequence) : 0) + query.position;
  }

  Query OfPackedToken(std::string_view input, int64_t token, int64_t head) const {
    const int offsets = Index(input == "q" ? "cu_seqlens_q" : key_offsets_);
    const int64_t batch = request_.problem.input(offsets).dim(0) - 1;
    if (request_.Load(offsets, batch) <= static_cast<double>(token)) return {Query::kPadding};
    int64_t sequence = 0;
    while (request_.Load(offsets, sequence + 1) <= static_cast<double>(token)) ++sequence;
    return {sequence, token - static_cast<int64_t>(request_.Load(offsets, sequence)), head};
  }

  std::vector<float> Vector(std::string_view input, int64_t outer, int64_t token,
                            int64_t head) const {
    int64_t row = token * Heads(input) + head;
    if (!Packed(input)) {
      if (heads_first_) row = head * Tokens(input) + token;
      row += outer * Heads(input) * Tokens(input);
    }
    const TensorSpec& spec = Spec(input);
    std::vector<float> values(spec.dim(-1));
    ToFloats(request_.inputs[Index(input)], spec.dtype, row * spec.dim(-1), spec.dim(-1),
             values.data());
    return values;
  }

  const ReferenceRequest& request_;
  bool heads_first_;
  std::string_view key_offsets_;
};

}  // namespace kernelserve::attention::reference
