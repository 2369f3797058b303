#include "cli/files/temp_file.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <random>

#include "kernels/core/file_descriptor.h"

namespace kernelserve::cli {
namespace {

std::atomic<int> deferred_signal = 0;

void DeferSignal(int signal) { deferred_signal = signal; }

}  // namespace

TempFile::TempFile(const std::string& destination) {
  // A symbolic link stays a link.
  std::error_code error;
  destination_ = std::filesystem::weakly_canonical(destination, error);
  if (error) destination_ = destination;
  path_ = destination_.parent_path() / StrCat(".kernelserve-", std::random_device()(), ".tmp");

  struct sigaction deferring = {};
  deferring.sa_handler = DeferSignal;
  deferring.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    sigaction(kStopSignals[i], nullptr, &earlier_actions_[i]);
    if (earlier_actions_[i].sa_handler != SIG_IGN) sigaction(kStopSignals[i], &deferring, nullptr);
  }
}

TempFile::~TempFile() {
  std::error_code ignored;
  std::filesystem::remove(path_, ignored);
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    sigaction(kStopSignals[i], &earlier_actions_[i], nullptr);
  }
  if (const int signal = deferred_signal.exchange(0)) static_cast<void>(std::raise(signal));
}

bool TempFile::Interrupted() { return deferred_signal != 0; }

Status TempFile::Write(std::string_view header, std::span<const client::Tensor> data) const {
  constexpr int64_t kBlockBytes = 16 << 20;
  std::ofstream out(path_, std::ios::binary);
  if (!out) return InvalidArgument(LastError());
  out << header;
  for (const client::Tensor& tensor : data) {
    const int64_t bytes = tensor.spec().bytes();
    for (int64_t at = 0; at < bytes; at += kBlockBytes) {
      if (Interrupted()) return Cancelled("it was interrupted");
      out.write(static_cast<const char*>(tensor.data()) + at, std::min(kBlockBytes, bytes - at));
    }
  }
  out.close();
  return out ? Status() : FailedPrecondition(LastError());
}

Status TempFile::Commit() const {
  std::error_code error;
  const std::filesystem::file_status replaced = std::filesystem::status(destination_, error);
  if (exists(replaced)) std::filesystem::permissions(path_, replaced.permissions(), error);
  std::filesystem::rename(path_, destination_, error);
  return error ? FailedPrecondition(error.message()) : Status();
}

}  // namespace kernelserve::cli
