#include "kernels/lib/cpu/blas.h"

#include <cblas.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

namespace kernelserve {
namespace {

// OpenBLAS takes sizes and strides as 32-bit integers, and rounds some of them up.
constexpr int64_t kMaxBlasSize = int64_t{1} << 30;

// OpenBLAS has a fixed table of buffers, sized by the MAX_THREADS it was built with, and ends
// the process when callers exhaust it. A serial build names no limit and may have no locks.
int MaxCallers() {
  constexpr const char* kKey = "MAX_THREADS=";
  const char* found = std::strstr(openblas_get_config(), kKey);
  if (found == nullptr) return 1;
  return std::max(1, static_cast<int>(std::strtol(found + std::strlen(kKey), nullptr, 10)));
}

// Admits a bounded number of threads to OpenBLAS.
class Gate {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [this] { return free_ > 0; });
    --free_;
    // An OpenMP build keeps this setting for each thread.
    thread_local bool configured = false;
    if (!std::exchange(configured, true)) openblas_set_num_threads(1);
  }

  void unlock() {
    const std::scoped_lock lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int free_ = MaxCallers();
};

// A stride that is too long stands for a single stored row here, where any legal one will do.
blasint BlasStride(int64_t stride, int64_t row_length) {
  return static_cast<blasint>(stride > kMaxBlasSize ? row_length : std::max(stride, row_length));
}

// A single row, for which copying b into panels would take longer than the sums.
void MultiplyRow(const MatrixProduct& p) {
  if (!p.accumulate) std::fill_n(p.out, p.n, 0.0F);
  const auto rows = static_cast<blasint>(p.b.transposed ? p.n : p.k);
  const auto columns = static_cast<blasint>(p.b.transposed ? p.k : p.n);
  cblas_sgemv(CblasRowMajor, p.b.transposed ? CblasNoTrans : CblasTrans, rows, columns, 1, p.b.data,
              BlasStride(p.b.stride, columns), p.a.data, 1, 1, p.out, 1);
}

void CallBlas(const MatrixProduct& p) {
  static auto* const gate = new Gate;  // Never destroyed: pool threads outlive main.
  const std::scoped_lock admitted(*gate);
  if (p.m == 1 && !p.a.transposed) return MultiplyRow(p);
  cblas_sgemm(CblasRowMajor, p.a.transposed ? CblasTrans : CblasNoTrans,
              p.b.transposed ? CblasTrans : CblasNoTrans, static_cast<blasint>(p.m),
              static_cast<blasint>(p.n), static_cast<blasint>(p.k), 1, p.a.data,
              BlasStride(p.a.stride, p.a.transposed ? p.m : p.k), p.b.data,
              BlasStride(p.b.stride, p.b.transposed ? p.k : p.n), p.accumulate ? 1 : 0, p.out,
              BlasStride(p.out_stride, p.n));
}

MatrixView From(MatrixView view, int64_t row, int64_t column) {
  view.data += view.transposed ? column * view.stride + row : row * view.stride + column;
  return view;
}

// How far one call may reach along an axis: a single step, if its stride does not fit.
int64_t Reach(bool stride_too_long) { return stride_too_long ? 1 : kMaxBlasSize; }

}  // namespace

void Multiply(const MatrixProduct& product) {
  const auto& [m, n, k, a, b, out, out_stride, accumulate] = product;
  if (k == 0 && !accumulate) {
    for (int64_t i = 0; i < m; ++i) std::fill_n(out + i * out_stride, n, 0.0F);
  }
  const bool long_a = a.stride > kMaxBlasSize;
  const bool long_b = b.stride > kMaxBlasSize;
  const int64_t m_step = Reach((long_a && !a.transposed) || out_stride > kMaxBlasSize);
  const int64_t n_step = Reach(long_b && b.transposed);
  const int64_t k_step = Reach((long_a && a.transposed) || (long_b && !b.transposed));
  for (int64_t i = 0; i < m; i += m_step) {
    for (int64_t j = 0; j < n; j += n_step) {
      for (int64_t l = 0; l < k; l += k_step) {
        CallBlas({.m = std::min(m_step, m - i),
                  .n = std::min(n_step, n - j),
                  .k = std::min(k_step, k - l),
                  .a = From(a, i, l),
                  .b = From(b, l, j),
                  .out = out + i * out_stride + j,
                  .out_stride = out_stride,
                  .accumulate = accumulate || l > 0});
      }
    }
  }
}

}  // namespace kernelserve
