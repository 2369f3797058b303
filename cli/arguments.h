// The small languages of the command line: sizes, attributes, specs and lists of values.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/client/run.h"

namespace kernelserve::cli {

// The parts are trimmed. Empty text has none.
std::vector<std::string_view> Split(std::string_view text, char separator);
// For int64_t and double.
template <typename Number>
Result<Number> ParseNumber(std::string_view text);

// "4096", "8g", "8GiB" or "1.5 GB", in any case. As in Docker, k, m, g and t are powers of 1024,
// like KiB; kB, MB, GB and TB are powers of 1000.
Result<int64_t> ParseSize(std::string_view text);
// "1.5 GiB".
std::string FormatSize(double bytes);

// A number from 0 to 10^9, with an optional "s".
Result<double> ParseSeconds(std::string_view text);

// Each is NAME=VALUE, or NAME alone for true. Values stay text, which the server converts.
Result<Attrs> ParseAttrs(std::span<const std::string> arguments);

// Whether it has the form of a dtype followed by a shape, valid or not.
bool LooksLikeSpec(std::string_view text);
// "bf16[4096,4096]", then optionally ":DISTRIBUTION", ":SCALE" and ":OFFSET".
Result<client::RandomTensor> ParseRandomTensor(std::string_view text);

// Whether it is a list in brackets, or numbers and commas alone.
bool LooksLikeValues(std::string_view text);
// "3,0,5" or "[3,0,5]" as a vector: i64 for integers where `allowed` has it, else f32, unless
// it allows just one dtype. One floating value without brackets is a scalar.
Result<client::Tensor> ParseValues(std::string_view text, std::span<const DType> allowed);

}  // namespace kernelserve::cli
