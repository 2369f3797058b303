#include "cli/files/near_names.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/core/names.h"

namespace kernelserve::cli {
namespace {

constexpr size_t kShown = 5;

// Compares only the ends of very long names, which bounds the time.
size_t EditDistance(std::string_view a, std::string_view b) {
  constexpr size_t kCompared = 128;
  a.remove_prefix(a.size() - std::min(a.size(), kCompared));
  b.remove_prefix(b.size() - std::min(b.size(), kCompared));
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best =
          std::min({diagonal + (letter == b[j] ? 0 : 1), row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

std::string NearNames(std::string_view wanted, std::string_view suffix,
                      std::span<const std::string> names) {
  std::vector<std::tuple<bool, size_t, std::string_view>> ranked;
  for (const std::string& name : names) {
    ranked.emplace_back(!name.ends_with(suffix), EditDistance(wanted, name), name);
  }
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), kShown));
  return JoinNames(ranked, [](const auto& item) { return Quote(std::get<2>(item)); });
}

std::string SomeNames(std::span<const std::string> names) {
  const std::string shown = JoinNames(names.first(std::min(names.size(), kShown)), Quote);
  return names.size() > kShown ? StrCat(shown, " and ", names.size() - kShown, " more") : shown;
}

}  // namespace kernelserve::cli
