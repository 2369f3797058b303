// Copying on the host, to memory that this core will not read again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kernelserve {

// As memcpy, but a large copy's stores bypass the cache. They then need not fetch the lines that
// they overwrite, and leave the network's buffers cached.
inline void BulkCopy(void* destination, const void* source, size_t bytes) {
  auto* to = static_cast<char*>(destination);
  const auto* from = static_cast<const char*>(source);
#ifdef __SSE2__
  constexpr size_t kLeastBytes = 32 << 10;
  constexpr size_t kLine = 64;
  if (bytes >= kLeastBytes) {
    size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from, done);
    for (; bytes - done >= kLine; done += kLine) {
      for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
      }
    }
    _mm_sfence();
    to += done;
    from += done;
    bytes -= done;
  }
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace kernelserve
