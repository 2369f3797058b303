// Tables and figures for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernelserve/client/tensor.h"

namespace kernelserve::cli {

using Row = std::vector<std::string>;

// Columns are padded to their widest cell.
std::string Table(const std::vector<Row>& rows, std::string_view indent = "");

// The fewest digits that read back as the same value. For int64_t, float and double.
template <typename Number>
std::string Exact(Number value);

// What a report shows of a tensor. Integers stay integers, since a double would round them.
using Element = std::variant<int64_t, float>;
std::vector<Element> FirstElements(const client::Tensor& tensor);

// About four significant digits, for a measurement.
std::string Digits(double value);
std::string Time(double us);
std::string Size(uint64_t bytes);
std::string Rates(double tflops, double gbps);
// "gemm.sm90:CONFIG on cuda:0".
std::string Where(const std::string& kernel, const std::string& config, const std::string& device);

}  // namespace kernelserve::cli
