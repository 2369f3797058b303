// AddressSanitizer's and UndefinedBehaviorSanitizer's settings. Linked into each program of the
// asan preset.

// NOLINTBEGIN(readability-identifier-naming): these names are the sanitizers'.
extern "C" {

// The code handles a failed allocation, and tests ask for impossible ones.
const char* __asan_default_options() { return "allocator_may_return_null=1 allow_addr2line=1"; }

// Debian's c-ares leaks a few bytes each time that gRPC sets it up to resolve a name.
const char* __lsan_default_suppressions() { return "leak:libcares.so\n"; }

const char* __ubsan_default_options() { return "print_stacktrace=1"; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
