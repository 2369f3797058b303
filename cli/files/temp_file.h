// Writing a file so that it appears whole or not at all.
#pragma once

#include <array>
#include <csignal>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "kernelserve/client/tensor.h"

namespace kernelserve::cli {

// A new file beside its destination, which is removed unless it is moved there. While it lives,
// Ctrl-C and the other signals that stop a program only end the writing, and take their usual
// effect once the file is gone. There may be only one at a time.
class TempFile {
 public:
  explicit TempFile(const std::string& destination);
  TempFile(const TempFile&) = delete;
  TempFile& operator=(const TempFile&) = delete;
  ~TempFile();

  // For a writer that uses the path itself, and should then give up.
  static bool Interrupted();
  const std::filesystem::path& path() const { return path_; }

  Status Write(std::string_view header, std::span<const client::Tensor> data) const;
  Status Commit() const;

 private:
  static constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP};

  std::filesystem::path destination_;
  std::filesystem::path path_;
  std::array<struct sigaction, kStopSignals.size()> earlier_actions_{};
};

}  // namespace kernelserve::cli
