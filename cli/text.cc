#include "cli/text.h"

#include <algorithm>
#include <iomanip>

#include "cli/arguments.h"

namespace kernelserve::cli {

std::string Table(const std::vector<Row>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    text += indent;
    for (size_t i = 0; i < row.size(); ++i) {
      text += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    while (text.ends_with(' ')) text.pop_back();
    text += '\n';
  }
  return text;
}

std::string Digits(double value) { return StrCat(std::setprecision(value < 9999 ? 4 : 6), value); }

std::string Time(double us) {
  if (us < 1e3) return Digits(us) + " us";
  return us < 1e6 ? Digits(us / 1e3) + " ms" : Digits(us / 1e6) + " s";
}

std::string Size(uint64_t bytes) { return FormatSize(static_cast<double>(bytes)); }

std::string Rates(double tflops, double gbps) {
  return StrCat(Digits(tflops), " TFLOP/s, ", Digits(gbps), " GB/s");
}

std::string Where(const std::string& kernel, const std::string& config, const std::string& device) {
  return StrCat(kernel, config.empty() ? "" : ":", config, " on ", device);
}

}  // namespace kernelserve::cli
