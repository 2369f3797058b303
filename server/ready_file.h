// The file that says where the server listens: a line of JSON for each device.
#pragma once

#include <map>
#include <string>

#include "server/assignment.h"
#include "server/serve.h"

namespace kernelserve {

class ReadyFile {
 public:
  explicit ReadyFile(const ServeOptions& options) : options_(options) {}
  ReadyFile(const ReadyFile&) = delete;
  ReadyFile& operator=(const ReadyFile&) = delete;
  ~ReadyFile() { Withdraw(); }

  // Notes that a worker serves, and writes the file if one has for every device.
  Status Update(const Assignment& worker, int pid);
  // Removes it, for good.
  void Withdraw();
  bool exists() const { return exists_; }

 private:
  const ServeOptions& options_;
  std::map<int, std::string> lines_;
  bool exists_ = false;
  bool withdrawn_ = false;
};

}  // namespace kernelserve
