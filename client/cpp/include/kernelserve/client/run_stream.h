// Requests in a pipeline: each is sent without waiting for the replies to earlier ones.
#pragma once

#include <memory>
#include <vector>

#include "kernelserve/client/program.h"
#include "kernelserve/client/run.h"
#include "kernelserve/status.h"

namespace kernelserve::client {

// One thread may Send while another Receives. Replies wait in memory until they are received.
class RunStream {
 public:
  class Impl;

  // For the library. Streams come from Client::OpenRunStream.
  explicit RunStream(std::unique_ptr<Impl> impl);
  RunStream(RunStream&& other) noexcept;
  RunStream& operator=(RunStream&& other) noexcept;
  // Waits for the requests that were sent, and discards the results that were not received.
  ~RunStream();

  // Returns once the request is on its way. If it fails, the request has no reply to receive.
  Status Send(const Step& step);
  Status Send(const std::vector<Step>& steps);
  Status Send(const ProgramCall& call);

  // The result of the oldest request that has not been received. The error of one request does
  // not end the stream. FAILED_PRECONDITION when every request has been received.
  Result<RunResult> Receive();

  // Ends the stream now, from any thread. Requests that have no reply yet may or may not run. Their
  // outputs in shared memory are safe once Receive has given their errors, or the stream is
  // destroyed.
  void Cancel();

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace kernelserve::client
