// The results as text and as CSV. Their JSON is with the other subcommands'.
#include "cli/bench/results.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "cli/arguments.h"
#include "cli/text.h"

namespace kernelserve::cli {
namespace {

constexpr std::string_view kFloorWarning = "BELOW THE PHYSICAL FLOOR";

std::string Percent(double share) {
  return StrCat(std::fixed, std::setprecision(share < 0.0995 ? 1 : 0), 100 * share, "%");
}

std::string PeaksText(const Roofline& roofline) {
  const auto tflops = [](const Peak& peak) { return Digits(peak.per_second / 1e12) + " TFLOP/s"; };
  const std::string flops = roofline.f32_flops.stated
                                ? tflops(roofline.f32_flops) + " as given"
                                : StrCat(tflops(roofline.f32_flops), " in f32, ",
                                         tflops(roofline.bf16_flops), " in bf16");
  return StrCat(flops, ", ", Digits(roofline.bytes.per_second / 1e9), " GB/s",
                roofline.bytes.stated ? " as given" : "");
}

std::string OutcomeText(const Measurement& one) {
  return StrCat(one.outcome_name(), one.below_floor() ? StrCat(", ", kFloorWarning) : "",
                one.message.empty() ? "" : ": ", one.message);
}

std::string SingleText(const BenchResults& results) {
  const Measurement& one = results.measurements[0];
  const client::BenchmarkResult& timing = *one.timing;
  const auto [fastest, slowest] = std::ranges::minmax(timing.samples_us);
  std::vector<Row> rows = {
      {"kernel", Where(timing.kernel, timing.config, timing.device)},
      {"median", StrCat(Time(timing.median_us), ", ", Rates(timing.tflops, timing.gbps))},
      {"samples",
       StrCat(timing.samples_us.size(), ", from ", Time(fastest), " to ", Time(slowest))},
      {"workspace", Size(timing.workspace_bytes)}};
  if (one.roof) {
    rows.push_back({"peaks", PeaksText(*results.roofline)});
    rows.push_back({"roofline", StrCat(Percent(one.share()), ", bound by ", one.roof->bound())});
  }
  rows.push_back({"result", OutcomeText(one)});
  return Table(rows);
}

std::string SweepText(const BenchResults& results) {
  std::vector<Row> rows = {results.sweep.names};
  rows[0].insert(rows[0].end(), {"KERNEL", "MEDIAN", "TFLOP/s", "GB/s"});
  if (results.roofline) rows[0].emplace_back("ROOFLINE");
  rows[0].emplace_back("RESULT");
  for (const Measurement& one : results.measurements) {
    Row row = results.sweep.points[one.point];
    row.push_back(one.kernel_name());
    if (const auto& timing = one.timing) {
      row.insert(row.end(),
                 {Time(timing->median_us), Digits(timing->tflops), Digits(timing->gbps)});
    }
    if (one.roof) row.push_back(StrCat(Percent(one.share()), " of ", one.roof->bound()));
    row.resize(rows[0].size() - 1, "-");
    row.push_back(OutcomeText(one));
    rows.push_back(std::move(row));
  }
  return StrCat(results.op, " on ", results.device.id, " (", results.device.name, ")",
                results.roofline ? "; peaks: " + PeaksText(*results.roofline) : "", "\n",
                Table(rows));
}

// A spreadsheet runs a cell that starts with one of these as a formula, even in quotes. An
// apostrophe before it keeps it text.
std::string AsText(const std::string& cell) {
  const Result<double> number = ParseNumber<double>(cell);
  const bool is_number = number.ok() && std::isfinite(*number);
  return cell.find_first_of("=+-@\t\r\n") == 0 && !is_number ? "'" + cell : cell;
}

// By RFC 4180. Some spreadsheets also split at semicolons and tabs.
std::string CsvLine(const Row& row) {
  std::ostringstream line;
  for (const std::string& cell : row) {
    if (&cell != row.data()) line << ',';
    if (cell.find_first_of(",;\t\"\r\n") == std::string::npos) {
      line << AsText(cell);
    } else {
      line << std::quoted(AsText(cell), '"', '"');
    }
  }
  return line.str() + "\r\n";
}

Row CsvFigures(const Measurement& one) {
  Row cells;
  if (const auto& timing = one.timing) {
    const auto [fastest, slowest] = std::ranges::minmax(timing->samples_us);
    cells = {timing->kernel, timing->config};
    for (const double value : {timing->median_us, fastest, slowest, timing->tflops, timing->gbps,
                               timing->flops, timing->bytes}) {
      cells.push_back(Exact(value));
    }
  }
  if (one.roof) {
    cells.insert(cells.end(), {Exact(one.share()), std::string(one.roof->bound()),
                               Exact(one.roof->floor_us), one.below_floor() ? "true" : "false"});
  }
  return cells;
}

}  // namespace

std::string_view Measurement::outcome_name() const {
  constexpr std::array<std::string_view, 5> kNames = {"ok", "unchecked", "wrong", "declined",
                                                      "failed"};
  return kNames[static_cast<size_t>(outcome)];
}

std::string Measurement::kernel_name() const {
  if (!timing || variant.find(':') != std::string::npos) return variant.empty() ? "-" : variant;
  return timing->config.empty() ? timing->kernel
                                : StrCat(timing->kernel, " (", timing->config, ")");
}

std::string BenchText(const BenchResults& results) {
  return results.is_sweep ? SweepText(results) : SingleText(results);
}

std::string BenchCsv(const BenchResults& results) {
  Row header = results.sweep.names;
  header.insert(header.end(), {"op", "device", "variant", "result", "kernel", "config", "median_us",
                               "min_us", "max_us", "tflops", "gbps", "flops", "bytes",
                               "roofline_share", "bound", "floor_us", "below_floor", "message"});
  std::string text = CsvLine(header);
  for (const Measurement& one : results.measurements) {
    Row row = results.sweep.points[one.point];
    row.insert(row.end(),
               {results.op, results.device.id, one.variant, std::string(one.outcome_name())});
    std::ranges::move(CsvFigures(one), std::back_inserter(row));
    row.resize(header.size());
    row.back() = one.message;
    text += CsvLine(row);
  }
  return text;
}

}  // namespace kernelserve::cli
