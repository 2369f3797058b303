// One call of an operator, ready on the server to be timed and checked on any kernel.
#pragma once

#include <string>

#include "cli/commands.h"
#include "kernelserve/client.h"

namespace kernelserve::cli {

class Workload {
 public:
  // The arguments must outlive it. Unless `flags.bench.no_check`, random inputs are made here and
  // sent, since the reference needs them too.
  static Result<Workload> Prepare(const client::Client& client, const client::OpSchema& op,
                                  const Flags& flags, Notes& noted);

  Result<client::BenchmarkResult> Time(const std::string& kernel) const;

  bool checkable() const { return checkable_; }
  // Runs it once more. Empty if sampled rows agree with the reference, and otherwise what is wrong.
  Result<std::string> Check(const std::string& kernel) const;

  // Of the first input that holds floating numbers.
  DType dtype() const { return dtype_; }

 private:
  Workload(const client::Client& client, const client::OpSchema& op) : client_(client), op_(op) {}

  Status Mirror(Inputs inputs);

  const client::Client& client_;
  const client::OpSchema& op_;
  client::BenchmarkRequest request_;
  DType dtype_ = DType::kF32;
  bool checkable_ = false;
  NamedTensors on_host_;
};

}  // namespace kernelserve::cli
