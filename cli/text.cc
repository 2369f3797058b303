#include "cli/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>

#include "cli/arguments.h"
#include "kernelserve/convert.h"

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

template <typename Number>
std::string Exact(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template std::string Exact(int64_t);
template std::string Exact(float);
template std::string Exact(double);

std::vector<Element> FirstElements(const client::Tensor& tensor) {
  constexpr int64_t kShown = 6;
  const DType dtype = tensor.spec().dtype;
  std::vector<Element> elements;
  for (int64_t i = 0; i < std::min(kShown, tensor.spec().elements()); ++i) {
    const double value = LoadElement(tensor.data(), dtype, i);
    if (dtype == DType::kI64) {
      elements.emplace_back(static_cast<const int64_t*>(tensor.data())[i]);
    } else if (dtype == DType::kI32 || dtype == DType::kU8 || dtype == DType::kBool) {
      elements.emplace_back(static_cast<int64_t>(value));
    } else {
      elements.emplace_back(static_cast<float>(value));
    }
  }
  return elements;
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
