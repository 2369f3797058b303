#include "server/ready_file.h"

#include <array>
#include <cstdio>
#include <fstream>
#include <utility>

#include "server/json_line.h"

namespace kernelserve {

Status ReadyFile::Update(const Assignment& worker, int pid) {
  const ServeOptions own = worker.Narrow(options_);
  const std::array<Field, 6> fields = {{{"listen", own.listen},
                                        {"metrics", own.metrics_listen},
                                        {"socket", own.socket},
                                        {"pid", int64_t{pid}},
                                        {"device", own.device},
                                        {"restarts", int64_t{worker.restarts}}}};
  lines_[worker.index] = JsonLine(fields);
  const std::string& path = options_.ready_file;
  if (path.empty() || withdrawn_ || std::ssize(lines_) < worker.count) return {};

  // Renamed into place, so that a reader never sees half of it.
  const std::string partial = path + ".partial";
  std::ofstream file(partial);
  for (const auto& [index, line] : lines_) file << line;
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) {
    exists_ = true;
    return {};
  }
  std::ignore = std::remove(partial.c_str());
  return FailedPrecondition("cannot write the ready file ", Quote(path));
}

void ReadyFile::Withdraw() {
  withdrawn_ = true;
  if (std::exchange(exists_, false)) std::ignore = std::remove(options_.ready_file.c_str());
}

}  // namespace kernelserve
