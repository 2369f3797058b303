#include "cli/bench/sweep.h"

#include <algorithm>
#include <cctype>

#include "cli/arguments.h"
#include "kernels/core/names.h"

namespace kernelserve::cli {
namespace {

constexpr size_t kMostPoints = 10'000;

bool IsName(std::string_view text) {
  return !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0 &&
         std::ranges::all_of(text,
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

Status AppendValues(std::string_view item, std::vector<std::string>& values) {
  const size_t dots = item.find("..");
  if (dots == std::string_view::npos) {
    values.emplace_back(item);
    return item.empty() ? InvalidArgument("a value is empty") : Status();
  }
  KS_ASSIGN_OR_RETURN(const int64_t first, ParseNumber<int64_t>(item.substr(0, dots)));
  KS_ASSIGN_OR_RETURN(const int64_t last, ParseNumber<int64_t>(item.substr(dots + 2)));
  if (first < 1 || last < first || last > kMaxElements) {
    return InvalidArgument(Quote(item), " is not a rising range of sizes, like 256..4096");
  }
  for (int64_t value = first; value < last; value *= 2) values.push_back(std::to_string(value));
  values.push_back(std::to_string(last));
  return {};
}

// Replaces whole words after the '=', so that a file's name is left alone.
std::string Replace(const std::string& argument, std::span<const std::string> names,
                    std::span<const std::string> values) {
  std::string replaced = argument.substr(0, std::min(argument.find('='), argument.size() - 1) + 1);
  for (size_t begin = replaced.size(); begin < argument.size();) {
    const size_t end = std::min(argument.find_first_of("[],: ", begin), argument.size());
    const std::string word = argument.substr(begin, end - begin);
    const auto name = std::ranges::find(names, word);
    replaced += name == names.end() ? word : values[name - names.begin()];
    replaced += argument.substr(end, 1);
    begin = end + 1;
  }
  return replaced;
}

Status AddVariable(std::string_view argument, std::span<const std::string> uses, Sweep& sweep) {
  const size_t equals = std::min(argument.find('='), argument.size());
  const std::string name(argument.substr(0, equals));
  std::vector<std::string> values;
  for (const std::string_view item :
       Split(argument.substr(std::min(equals + 1, argument.size())), ',')) {
    KS_RETURN_IF_ERROR(AppendValues(item, values));
  }
  if (!IsName(name) || values.empty()) {
    return InvalidArgument("expected NAME=VALUES, as in N=256,384 or N=256..4096");
  }
  if (std::ranges::count(sweep.names, name) > 0) return InvalidArgument(name, " is swept twice");
  const std::string nothing;
  const auto has_it = [&](const std::string& use) {
    return Replace(use, {&name, 1}, {&nothing, 1}) != use;
  };
  if (std::ranges::none_of(uses, has_it)) {
    return InvalidArgument("no input or attribute uses ", name, ", as a=f32[", name, ",64] would");
  }
  if (sweep.points.size() * values.size() > kMostPoints) {
    return InvalidArgument("the sweep would pass its limit of ", kMostPoints, " points");
  }
  std::vector<std::vector<std::string>> points;
  for (const std::vector<std::string>& point : sweep.points) {
    for (const std::string& value : values) points.emplace_back(point).push_back(value);
  }
  sweep.names.push_back(name);
  sweep.points = std::move(points);
  return {};
}

}  // namespace

Result<Sweep> Sweep::Parse(std::span<const std::string> arguments,
                           std::span<const std::string> uses) {
  Sweep sweep;
  for (const std::string& argument : arguments) {
    KS_RETURN_IF_ERROR(
        AddVariable(argument, uses, sweep).WithContext("--sweep " + Quote(argument)));
  }
  return sweep;
}

std::vector<std::string> Sweep::Apply(size_t point, std::vector<std::string> arguments) const {
  for (std::string& argument : arguments) argument = Replace(argument, names, points[point]);
  return arguments;
}

Result<std::vector<std::string>> ListVariants(const client::OpSchema& op, const std::string& named,
                                              Variants which) {
  std::vector<std::string> wanted;
  for (const std::string_view name : Split(named, ',')) wanted.emplace_back(name);
  if (wanted.empty() && (which == Variants::kNamed || op.kernels.empty())) {
    return std::vector<std::string>(1);
  }
  if (wanted.empty()) {
    for (const client::KernelSchema& kernel : op.kernels) wanted.push_back(kernel.name);
  }
  std::vector<std::string> variants;
  for (const std::string& name : wanted) {
    const std::string full = name.starts_with(op.name + ".") ? name : op.name + "." + name;
    const auto kernel =
        std::ranges::find(op.kernels, full.substr(0, full.find(':')), &client::KernelSchema::name);
    if (kernel == op.kernels.end()) {
      return InvalidArgument(op.name, " has no kernel ", Quote(name), " on this server; it has ",
                             JoinNames(op.kernels, &client::KernelSchema::name));
    }
    variants.push_back(full);
    if (which != Variants::kAllConfigs || full != kernel->name) continue;
    for (const std::string& config : kernel->configs) variants.push_back(StrCat(full, ":", config));
  }
  return variants;
}

}  // namespace kernelserve::cli
