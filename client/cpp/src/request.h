// One Run or Benchmark, from the caller's steps or program to the caller's result.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "client/cpp/src/input_packer.h"
#include "client/cpp/src/placement.h"
#include "kernelserve/client/program.h"
#include "kernelserve/v1/run.pb.h"

namespace kernelserve::client::internal {

// Memory for a run's two messages, so that a small one's fields cost no allocations.
class MessageArena {
 public:
  MessageArena() : arena_(first_block_.data(), first_block_.size()) {}

  template <typename Message>
  Message& Make() {
    // In Protobuf 3, Arena::Create would leave the message's fields on the heap.
    return *Message::default_instance().New(&arena_);
  }

 private:
  alignas(std::max_align_t) std::array<char, 4096> first_block_;
  google::protobuf::Arena arena_;
};

class PendingRun {
 public:
  // Uploads the large inputs. They are released by Finish, or else on destruction.
  static Result<PendingRun> Prepare(Connection& connection, std::span<const Step> steps,
                                    const CallOptions& options, const CallContext& context);
  // Also stores the program, if the server lacks it.
  static Result<PendingRun> Prepare(Connection& connection, const ProgramCall& call,
                                    const CallOptions& options, const CallContext& context);
  void SetLoop(const Loop& loop);

  const v1::RunRequest& request() const { return *request_; }
  // An empty message, which lives as long as this.
  v1::RunResponse& NewReply() { return arena_->Make<v1::RunResponse>(); }
  std::span<const wire::BorrowedBytes> payloads() const { return inputs_.payloads(); }

  // For a request that was sent and failed. Makes sure that the server will not write to the
  // request's regions later, and returns the error for the caller.
  Status Fail(const Status& status) const;

  // Downloads and releases the large outputs.
  Result<RunResult> Finish(const v1::RunResponse& reply, std::span<const wire::Payload> payloads);
  // The same for one round of a loop, whose later rounds still need the inputs.
  Result<RunResult> Read(const v1::RunResponse& reply, std::span<const wire::Payload> payloads);

 private:
  using Outputs = google::protobuf::RepeatedPtrField<v1::Output>;

  PendingRun(Connection& connection, const CallOptions& options, const CallContext& context);

  Status AddCall(const ProgramCall& call);
  void NoteChanges(const Placement& placement);
  // Of a step or a program's call.
  template <typename Work, typename Proto>
  Status AddOutputs(const Work& work, bool by_default, Proto& proto);
  void UnpackOutputs(const Outputs& given, bool keep, std::span<const wire::Payload> payloads,
                     StepResult& result, Status& error) const;
  Result<RegionTensor> UnpackShared(const v1::RegionTensor& tensor) const;
  Status DownloadOutputs(StepResult& step, Transfer& transfer);

  Connection* connection_;
  const CallContext* context_;
  absl::Time start_ = absl::Now();
  InputPacker inputs_;
  std::unique_ptr<MessageArena> arena_ = std::make_unique<MessageArena>();
  v1::RunRequest* request_ = &arena_->Make<v1::RunRequest>();
  std::vector<bool> keep_;  // By step, or one for a program's call.
  std::optional<Program> program_;
  bool changes_from_regions_ = false;  // It reads shared memory, and may change a tensor.
  std::vector<RegionUse> destinations_;
};

Result<BenchmarkResult> RunBenchmark(Connection& connection, const BenchmarkRequest& benchmark,
                                     const CallContext& context);

}  // namespace kernelserve::client::internal
