// The measurements of kernelserve-transport. docs/performance/transport.md has their method.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "kernelserve/client.h"

namespace kernelserve::bench {

using Clock = std::chrono::steady_clock;
using client::Client;
using client::Seconds;
using client::Tensor;

inline constexpr const char* kProgram = "kernelserve-transport";

// Each measurement has defaults of its own, in main.cc.
struct Options {
  std::string device = "auto";
  int64_t bytes = 0;
  int64_t tensor_bytes = 0;
  int64_t requests = 0;
  double seconds = 0;
  int64_t clients = 0;
  int64_t repeats = 0;
  std::string server = {};
  std::string tls = {};  // A PEM file with a key, and its self-signed certificate for 127.0.0.1.
};

Status Bulk(const Options& options);
Status Shared(const Options& options);
Status Latency(const Options& options);
Status OneCall(const Options& options);
Status Rate(const Options& options);
Status Soak(const Options& options);
Status Mixed(const Options& options);
Status Replicas(const Options& options);

// Rate's children. Each calls for `seconds`, and prints its count, its start and its end.
Status GemmCaller(const Options& options);
Status EchoCaller(const Options& options);

inline double SecondsSince(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

inline double Mebibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

// Runs body(0) to body(count - 1) at once, and returns the first of their errors.
inline Status InThreads(int64_t count, const std::function<Status(int64_t)>& body) {
  std::vector<Status> outcomes(count);
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back([&, i] { outcomes[i] = body(i); });
  for (std::thread& thread : threads) thread.join();
  const auto failed = std::ranges::find_if_not(outcomes, &Status::ok);
  return failed == outcomes.end() ? Status() : *failed;
}

// Our own servers need no credentials, and must not be shown the user's.
inline Result<Client> Connect(const std::string& address, client::ClientOptions options = {}) {
  options.use_environment = false;
  return Client::Connect(address, options);
}

}  // namespace kernelserve::bench
