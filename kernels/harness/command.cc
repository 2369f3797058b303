// The selftest's command line. It uses getopt, so that kernels/ builds with few packages.
#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>
#include <sstream>

#include "kernels/harness/selftest.h"

namespace kernelserve {
namespace {

constexpr std::string_view kUsage =
    R"(Checks every kernel of a device against its operator's reference.

  --device NAME    auto (the default), cpu, cuda:N or hip:N
  --plugin FILE    also a plug-in's operators, kernels and cases; may be repeated
  --op LIST        only these operators
  --kernel LIST    only these kernels: gemm.sm90, sm90 or sm90:CONFIG
  --case LIST      only cases whose names contain one of these
  --tier LIST      small, medium, large; by default small, and on a GPU medium too
  --shard I/N      only the I-th of N parts of the cases, counted from 1
  --all-configs    also every configuration of each kernel
  --rows N         rows to check in medium and large cases (64); 0 checks all
  -v, --verbose    a line for each pass, with the share of the tolerance used
  --json           one JSON document instead of lines

A LIST is separated by commas.
)";

constexpr std::array<option, 13> kFlags = {{{"device", required_argument, nullptr, 'd'},
                                            {"plugin", required_argument, nullptr, 'p'},
                                            {"op", required_argument, nullptr, 'o'},
                                            {"kernel", required_argument, nullptr, 'k'},
                                            {"case", required_argument, nullptr, 'c'},
                                            {"tier", required_argument, nullptr, 't'},
                                            {"shard", required_argument, nullptr, 's'},
                                            {"all-configs", no_argument, nullptr, 'a'},
                                            {"rows", required_argument, nullptr, 'r'},
                                            {"verbose", no_argument, nullptr, 'v'},
                                            {"json", no_argument, nullptr, 'j'},
                                            {"help", no_argument, nullptr, 'h'},
                                            {}}};

void AppendList(const std::string& list, std::vector<std::string>& items) {
  std::istringstream in(list);
  for (std::string item; std::getline(in, item, ',');) items.push_back(item);
}

Status AppendTiers(const std::string& list, std::vector<Tier>& tiers) {
  std::vector<std::string> names;
  AppendList(list, names);
  for (const std::string& name : names) {
    KS_ASSIGN_OR_RETURN(const Tier tier, ParseTier(name));
    tiers.push_back(tier);
  }
  return {};
}

Status ParseRows(std::string_view text, int64_t& rows) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), rows);
  if (error == std::errc() && end == text.end() && rows >= 0) return {};
  return InvalidArgument("--rows is ", Quote(text), "; expected a whole number, 0 or more");
}

Status ParseShard(const std::string& text, SelftestOptions& options) {
  std::istringstream in(text);
  int64_t part = 0;
  int64_t parts = 0;
  char slash = 0;
  if (!(in >> part >> slash >> parts) || !in.eof() || slash != '/' || part < 1 || part > parts) {
    return InvalidArgument("--shard is ", Quote(text), "; expected I/N, with I from 1 to N");
  }
  options.shard = part - 1;
  options.shards = parts;
  return {};
}

Status ApplyFlag(int flag, const std::string& value, SelftestOptions& options) {
  if (flag == 'd') options.device = value;
  if (flag == 'p') options.plugins.push_back(value);
  if (flag == 'o') AppendList(value, options.ops);
  if (flag == 'k') AppendList(value, options.kernels);
  if (flag == 'c') AppendList(value, options.cases);
  if (flag == 't') return AppendTiers(value, options.tiers);
  if (flag == 's') return ParseShard(value, options);
  if (flag == 'a') options.all_configs = true;
  if (flag == 'r') return ParseRows(value, options.sampled_rows);
  if (flag == 'v') options.verbose = true;
  if (flag == 'j') options.json = true;
  return flag == '?' ? InvalidArgument("see --help") : Status();
}

Result<int> RunCommand(int argc, char** argv) {
  SelftestOptions options;
  optind = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  for (int flag = 0; (flag = getopt_long(argc, argv, "vh", kFlags.data(), nullptr)) != -1;) {
    if (flag == 'h') {
      std::cout << kUsage;
      return 0;
    }
    KS_RETURN_IF_ERROR(ApplyFlag(flag, optarg == nullptr ? "" : optarg, options));
  }
  if (optind < argc) {
    return InvalidArgument("unexpected argument ", Quote(argv[optind]), "; see --help");
  }
  KS_ASSIGN_OR_RETURN(const SelftestResult result, RunSelftest(options, std::cout));
  return result.ok() ? 0 : 1;
}

}  // namespace

int SelftestMain(int argc, char** argv) {
  const Result<int> status = RunCommand(argc, argv);
  if (status.ok()) return *status;
  std::cerr << "selftest: " << status.status().message() << '\n';
  if (std::count(argv, argv + argc, std::string_view("--json")) > 0) {
    std::cout << ErrorJson(status.status());
  }
  return 2;
}

}  // namespace kernelserve
