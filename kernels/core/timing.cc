#include "kernels/core/timing.h"

#include <algorithm>

namespace kernelserve {
namespace {

Result<double> TimeOnce(Stream& stream, Event& start, Event& stop,
                        const std::function<Status()>& launch, const TimingOptions& options) {
  // The write also keeps the device busy while the host enqueues, so the host's time is left out.
  if (options.eviction != nullptr) {
    KS_RETURN_IF_ERROR(stream.FillBytes(options.eviction, 0, options.eviction_bytes));
  }
  KS_RETURN_IF_ERROR(stream.Record(start));
  KS_RETURN_IF_ERROR(launch());
  KS_RETURN_IF_ERROR(stream.Record(stop));
  KS_RETURN_IF_ERROR(stop.Wait());
  return stop.MicrosSince(start);
}

}  // namespace

Result<std::vector<double>> TimeLaunches(Device& device, Stream& stream,
                                         const std::function<Status()>& launch,
                                         const TimingOptions& options) {
  KS_ASSIGN_OR_RETURN(const auto start, device.CreateEvent());
  KS_ASSIGN_OR_RETURN(const auto stop, device.CreateEvent());
  std::vector<double> samples;
  for (int i = -options.warmups; i < options.samples; ++i) {
    const Result<double> micros = TimeOnce(stream, *start, *stop, launch, options);
    if (!micros.ok()) {
      KS_RETURN_IF_ERROR(stream.Synchronize());
      return micros.status();
    }
    if (i >= 0) samples.push_back(*micros);
  }
  return samples;
}

double Median(std::vector<double> samples) {
  if (samples.empty()) return 0;
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace kernelserve
