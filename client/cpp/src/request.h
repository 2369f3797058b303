// One Run or Benchmark, from the caller's steps to the caller's result.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "client/cpp/src/input_packer.h"
#include "kernelserve/client/run.h"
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
                                    const CallOptions& options, const Scope& scope);

  const v1::RunRequest& request() const { return *request_; }
  // An empty message, which lives as long as this.
  v1::RunResponse& NewReply() { return arena_->Make<v1::RunResponse>(); }
  std::span<const wire::BorrowedBytes> payloads() const { return inputs_.payloads(); }

  void NoteFailure(const Status& status) const { inputs_.NoteFailure(status); }

  // Downloads and releases the large outputs.
  Result<RunResult> Finish(const v1::RunResponse& reply, std::span<const wire::Payload> payloads);

 private:
  PendingRun(Connection& connection, const Scope& scope)
      : connection_(&connection), scope_(&scope), inputs_(connection, scope) {}

  Status AddStep(const Step& step, bool last);
  Status PackInput(const Step& step, const std::string& name, const Input& input,
                   v1::Input& packed);
  StepResult UnpackStep(const v1::StepResult& step, std::span<const wire::Payload> payloads,
                        Status& error) const;
  Result<RegionTensor> UnpackShared(const v1::RegionTensor& tensor) const;
  Status DownloadOutputs(StepResult& step, Transfer& transfer);

  Connection* connection_;
  const Scope* scope_;
  Clock::time_point start_ = Clock::now();
  InputPacker inputs_;
  std::unique_ptr<MessageArena> arena_ = std::make_unique<MessageArena>();
  v1::RunRequest* request_ = &arena_->Make<v1::RunRequest>();
  std::vector<bool> keep_;  // By step.
  std::vector<Region> destinations_;
};

Result<BenchmarkResult> RunBenchmark(Connection& connection, const BenchmarkRequest& benchmark,
                                     const Scope& scope);

}  // namespace kernelserve::client::internal
