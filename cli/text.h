// Tables and figures for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kernelserve::cli {

using Row = std::vector<std::string>;

// Columns are padded to their widest cell.
std::string Table(const std::vector<Row>& rows, std::string_view indent = "");

// About four significant ones.
std::string Digits(double value);
std::string Time(double us);
std::string Size(uint64_t bytes);
std::string Rates(double tflops, double gbps);
// "gemm.sm90:CONFIG on cuda:0".
std::string Where(const std::string& kernel, const std::string& config, const std::string& device);

}  // namespace kernelserve::cli
