// Copying on the host, to memory that this core will not read again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kernelserve {

#ifdef __x86_64__
namespace streaming {

inline constexpr size_t kLine = 64;
// The source is mostly in another core's cache, and the hardware's prefetcher stops at each page.
inline constexpr size_t kAhead = 2048;

// Each copies whole lines, to an aligned place.

[[gnu::target("avx512f")]] inline void CopyWide(char* to, const char* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kLine) {
    if (at + kAhead < bytes) _mm_prefetch(from + at + kAhead, _MM_HINT_T1);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

inline void CopyNarrow(char* to, const char* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kLine) {
    if (line + kAhead < bytes) _mm_prefetch(from + line + kAhead, _MM_HINT_T1);
    for (size_t at = line; at < line + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
}

}  // namespace streaming
#endif

// As memcpy, but a large copy's stores bypass the cache. They then need not fetch the lines that
// they overwrite, and leave the network's buffers cached.
inline void BulkCopy(void* destination, const void* source, size_t bytes) {
  auto* const to = static_cast<char*>(destination);
  const auto* const from = static_cast<const char*>(source);
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLeastBytes = 32 << 10;
  if (bytes >= kLeastBytes) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % streaming::kLine;
    done = bytes - (bytes - head) % streaming::kLine;
    std::memcpy(to, from, head);
    const auto copy =
        __builtin_cpu_supports("avx512f") ? streaming::CopyWide : streaming::CopyNarrow;
    copy(to + head, from + head, done - head);
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace kernelserve
