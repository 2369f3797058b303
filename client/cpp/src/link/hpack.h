// As much of HTTP/2's header coding as gRPC's own servers use: all but Huffman's code.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>

namespace kernelserve::client::internal {

// In the literal form, which leaves the receiver's table alone.
void AppendHeader(std::string_view name, std::string_view value, std::string& block);

// For one connection. Entries of the static table and Huffman-coded strings come out empty.
class HeaderDecoder {
 public:
  using Visit = std::function<void(std::string_view name, std::string_view value)>;

  // False for a malformed block.
  bool Decode(std::string_view block, const Visit& visit);

 private:
  struct Entry {
    std::string name;
    std::string value;
  };

  // Null if there is none.
  const Entry* Find(size_t index) const;

  // Indices count from the newest, so entries that the sender has evicted do no harm.
  std::deque<Entry> table_;
};

}  // namespace kernelserve::client::internal
