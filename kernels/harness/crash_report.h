#pragma once

#include <csignal>
#include <map>
#include <string>

namespace kernelserve {

// While one lives, a process that crashes, or is ended because it hangs, first says on standard
// error what it was running.
class CrashReport {
 public:
  CrashReport();
  ~CrashReport();
  CrashReport(const CrashReport&) = delete;
  CrashReport& operator=(const CrashReport&) = delete;

  static void Set(const std::string& what);

 private:
  std::map<int, struct sigaction> replaced_;
};

}  // namespace kernelserve
