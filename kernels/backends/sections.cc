#include "kernels/backends/sections.h"

#include <utility>

namespace kernelserve {
namespace {

thread_local SectionScope* current_scope = nullptr;

}  // namespace

SectionScope::SectionScope(Source source)
    : source_(std::move(source)), outer_(std::exchange(current_scope, this)) {}

SectionScope::~SectionScope() { current_scope = outer_; }

Result<SectionCounters*> SectionScope::Counters() {
  if (current_scope == nullptr) return static_cast<SectionCounters*>(nullptr);
  return current_scope->source_();
}

}  // namespace kernelserve
