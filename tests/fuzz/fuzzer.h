// What the fuzzers share. Each defines Fuzz and Seeds, and fuzzer.cc joins those to libFuzzer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/harness/suite.h"
#include "kernelserve/status.h"

namespace kernelserve::fuzz {

// Tries one input. A finding ends the process.
void Fuzz(std::string_view input);

// Valid inputs to start from, which --write-seeds=FOLDER saves. --mutants=N adds N changed ones.
std::vector<std::string> Seeds();

void Require(bool holds, std::string_view what);

// Success, or a refusal that blames the input and says why.
void RequirePlainAnswer(const Status& status);

struct OpCase {
  const OpDef* op = nullptr;
  Case test;
};

// The selftest's valid cases with the smallest inputs, at most `count` of each operator.
std::vector<OpCase> SmallestCases(size_t count);

double InputBytes(const Case& test);

}  // namespace kernelserve::fuzz
