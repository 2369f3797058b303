#include "kernels/harness/plugin_suites.h"

#include <charconv>
#include <map>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/host_call.h"
#include "kernels/harness/suite.h"
#include "kernels/plugin/adapters.h"
#include "kernels/plugin/loader.h"

namespace kernelserve {
namespace plugin {
namespace {

double Load(const KsTensor* input, int64_t element) {
  return LoadElement(input->data, static_cast<DType>(input->dtype), element);
}

double Round(int32_t dtype, double value) { return RoundTo(static_cast<DType>(dtype), value); }

std::vector<double> Reference(const KsOp& op, const ReferenceRequest& request) {
  const std::vector<ResultDef> results = ResultsOf(request.problem);
  const int64_t length =
      RowLength(std::ranges::find(results, request.result, &ResultDef::name)->spec);
  std::vector<double> values(request.rows.size() * length);
  ParallelRanges(std::ssize(request.rows), 16, [&](int64_t begin, int64_t end) {
    CallView call(request.problem, op.user_data);
    call.SetData(request.inputs, {});
    for (int64_t i = begin; i < end; ++i) {
      const KsRow row = {.struct_size = sizeof(KsRow),
                         .result = request.result.c_str(),
                         .index = request.rows[i],
                         .length = length,
                         .values = values.data() + i * length,
                         .plain = request.arithmetic == Arithmetic::kPlain ? 1 : 0,
                         .load = Load,
                         .round_to = Round};
      op.reference(call.get(), &row);
    }
  });
  return values;
}

// "a=f32[3,5]".
Result<CaseInput> ParseInput(const std::string& word) {
  const Status malformed = InvalidArgument(Quote(word), " is not an input like a=f32[3,5]");
  const size_t equals = word.find('=');
  const size_t open = word.find('[', equals);
  if (open == std::string::npos || !word.ends_with(']')) return malformed;
  CaseInput input = {.name = word.substr(0, equals)};
  KS_ASSIGN_OR_RETURN(input.spec.dtype, ParseDType(word.substr(equals + 1, open - equals - 1)));
  const char* const last = &word.back();
  for (const char* next = &word[open + 1]; next < last;) {
    const auto [end, error] = std::from_chars(next, last, input.spec.shape.emplace_back());
    if (error != std::errc() || (end != last && *end != ',')) return malformed;
    next = end + 1;
  }
  KS_RETURN_IF_ERROR(input.spec.Validate());
  return input;
}

Status AdaptArguments(const KsCase& test, Case& adapted) {
  for (const std::string& word : Words(test.inputs)) {
    KS_ASSIGN_OR_RETURN(CaseInput input, ParseInput(word));
    if (test.fill != nullptr) {
      input.fill = [fill = test.fill, name = input.name,
                    normal = RandomFill{.seed = adapted.inputs.size()}](int64_t index) {
        return fill(name.c_str(), index, RandomValue(normal, index));
      };
    }
    adapted.inputs.push_back(std::move(input));
  }
  for (const std::string& word : Words(test.attrs)) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) return InvalidArgument(Quote(word), " is not NAME=VALUE");
    adapted.attrs[word.substr(0, equals)] = word.substr(equals + 1);
  }
  if (test.tier < KS_TIER_SMALL || test.tier > KS_TIER_LARGE) {
    return InvalidArgument("its tier is ", test.tier, "; expected one of KS_TIER_*");
  }
  adapted.tier = static_cast<Tier>(test.tier);
  return {};
}

// The suite has no cases yet.
OpSuite AdaptReference(const KsOp& op) {
  OpSuite suite = {.op = op.name, .cases = [] { return std::vector<Case>(); }};
  suite.reference = [op](const ReferenceRequest& request) { return Reference(op, request); };
  if (op.absolute_tolerance != 0 || op.relative_tolerance != 0) {
    suite.tolerance = [op](const Problem&) {
      return Tolerance{op.absolute_tolerance, op.relative_tolerance};
    };
  }
  return suite;
}

Result<Case> AdaptCase(const KsCase& test) {
  Case adapted = {.outputs = Words(test.outputs), .error = Text(test.error)};
  KS_ASSIGN_OR_RETURN(adapted.name, Name("a case", test.name, ".-"));
  KS_RETURN_IF_ERROR(AdaptArguments(test, adapted).WithContext("case " + Quote(adapted.name)));
  return adapted;
}

// An operator's new cases become one more suite, with the reference of its first.
Status AddCases(const KsPlugin& declared) {
  KS_ASSIGN_OR_RETURN(const auto cases, ReadStructs("KsCase", declared.cases, declared.case_count));
  std::map<std::string, std::vector<Case>> cases_of;
  for (const KsCase& test : cases) {
    KS_ASSIGN_OR_RETURN(cases_of[Text(test.op)].emplace_back(), AdaptCase(test));
  }
  for (const auto& [op, own] : cases_of) {
    const Result<const OpSuite*> first = FindSuite(op);
    if (!first.ok()) {
      return InvalidArgument("case ", Quote(own[0].name), ": no operator ", Quote(op),
                             " has a reference");
    }
    OpSuite suite = **first;
    suite.cases = [own] { return own; };
    RegisterSuite(std::move(suite));
  }
  return {};
}

Status AddSuites(const KsPlugin& declared) {
  KS_ASSIGN_OR_RETURN(const auto ops, ReadStructs("KsOp", declared.ops, declared.op_count));
  for (const KsOp& op : ops) {
    if (op.reference != nullptr) RegisterSuite(AdaptReference(op));
  }
  return AddCases(declared);
}

}  // namespace
}  // namespace plugin

Status LoadPluginsWithSuites(std::span<const std::string> paths) {
  return LoadPlugins(paths, plugin::AddSuites);
}

}  // namespace kernelserve
