// Makes ThreadSanitizer usable with a gRPC and an Abseil that were built without it. Linked into
// each program of the tsan preset.
//
// The sanitizer cannot see gRPC's locks, so it would report every object that passes through a
// completion queue. The functions here stand in for gRPC's, and tell it the order that gRPC
// promises and no more: an operation starts before its tag comes back, and a slice is made before
// it is destroyed. Two calls that merely share a queue stay unordered, so their races still show.
//
// Nor can it see absl::Mutex, so the functions that lock, unlock and wait have stand-ins too.
#include <absl/cleanup/cleanup.h>
#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/slice.h>
#include <link.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <cstring>
#include <memory>
#include <span>

#define KS_ORIGINAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);

namespace {

// gRPC shares our instrumented copies of the standard library's templates. While this lives, the
// thread's reads and writes go unchecked.
struct InsideGrpc {
  InsideGrpc() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~InsideGrpc() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
};

void Started(void* tag) {
  if (tag != nullptr) __tsan_release(tag);
}

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

struct SliceOwner {
  void (*destroy)(void*);
  void* user_data;
};

void DestroySlice(void* address) {
  __tsan_acquire(address);
  const std::unique_ptr<SliceOwner> owner(static_cast<SliceOwner*>(address));
  owner->destroy(owner->user_data);
}

// The code of gRPC's libraries, as pairs of begin and end.
using Ranges = std::array<std::pair<uintptr_t, uintptr_t>, 16>;

Ranges FindGrpcCode() {
  Ranges ranges = {};
  auto* next = ranges.data();
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* cursor) {
    const char* const name = library->dlpi_name;
    if (std::strstr(name, "/libgrpc") == nullptr && std::strstr(name, "/libgpr") == nullptr)
      return 0;
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
      const uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
      *(*static_cast<Ranges::pointer*>(cursor))++ = {begin, begin + segment.p_memsz};
    }
    return 0;
  };
  dl_iterate_phdr(visit, static_cast<void*>(&next));
  return ranges;
}

// What the sanitizer is told about one call on an absl::Mutex. It hears nothing of gRPC's own
// calls, which would order all of the server's threads, and so hide their races.
class MutexCall {
 public:
  MutexCall(absl::Mutex* mutex, void* caller) : mutex_(IsInGrpc(caller) ? nullptr : mutex) {}

  void Release() const {
    if (mutex_ != nullptr) __tsan_release(mutex_);
  }
  void Acquire() const {
    if (mutex_ != nullptr) __tsan_acquire(mutex_);
  }

 private:
  static bool IsInGrpc(void* code) {
    static const Ranges ranges = FindGrpcCode();
    const auto address = reinterpret_cast<uintptr_t>(code);
    for (const auto& [begin, end] : ranges) {
      if (address >= begin && address < end) return true;
    }
    return false;
  }

  absl::Mutex* mutex_;
};

// Abseil's function of the same name as the one that calls this.
[[gnu::noinline]] void* OriginalOfCaller() {
  Dl_info caller = {};
  dladdr(__builtin_return_address(0), &caller);
  return dlsym(RTLD_NEXT, caller.dli_sname);
}

template <typename Result, typename... Arguments>
Result CallOriginal(void* function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

// The body of a stand-in. `before` and `after` say what the call does to the mutex.
#define KS_STAND_IN(mutex, before, after, Result, ...)      \
  static void* const original = OriginalOfCaller();         \
  const MutexCall call(mutex, __builtin_return_address(0)); \
  before;                                                   \
  const absl::Cleanup afterwards = [&] { after; };          \
  return CallOriginal<Result>(original, __VA_ARGS__)
#define KS_LOCKS(Result, ...) KS_STAND_IN(this, , call.Acquire(), Result, __VA_ARGS__)
#define KS_UNLOCKS() KS_STAND_IN(this, call.Release(), , void, this)
#define KS_WAITS(mutex, Result, ...) \
  KS_STAND_IN(mutex, call.Release(), call.Acquire(), Result, __VA_ARGS__)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma clang diagnostic ignored "-Wthread-safety-analysis"
namespace absl {

void Mutex::Lock() { KS_LOCKS(void, this); }
void Mutex::ReaderLock() { KS_LOCKS(void, this); }
bool Mutex::TryLock() { KS_LOCKS(bool, this); }
void Mutex::LockWhen(const Condition& ready) { KS_LOCKS(void, this, &ready); }
bool Mutex::LockWhenWithTimeout(const Condition& ready, Duration timeout) {
  KS_LOCKS(bool, this, &ready, timeout);
}
bool Mutex::LockWhenWithDeadline(const Condition& ready, Time deadline) {
  KS_LOCKS(bool, this, &ready, deadline);
}
void Mutex::Unlock() { KS_UNLOCKS(); }
void Mutex::ReaderUnlock() { KS_UNLOCKS(); }
void Mutex::Await(const Condition& ready) { KS_WAITS(this, void, this, &ready); }
bool Mutex::AwaitWithTimeout(const Condition& ready, Duration timeout) {
  KS_WAITS(this, bool, this, &ready, timeout);
}
bool Mutex::AwaitWithDeadline(const Condition& ready, Time deadline) {
  KS_WAITS(this, bool, this, &ready, deadline);
}
void CondVar::Wait(Mutex* mutex) { KS_WAITS(mutex, void, this, mutex); }
bool CondVar::WaitWithTimeout(Mutex* mutex, Duration timeout) {
  KS_WAITS(mutex, bool, this, mutex, timeout);
}
bool CondVar::WaitWithDeadline(Mutex* mutex, Time deadline) {
  KS_WAITS(mutex, bool, this, mutex, deadline);
}

}  // namespace absl
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// NOLINTBEGIN(readability-identifier-naming): these names are gRPC's and the sanitizer's.
extern "C" {

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto original = KS_ORIGINAL(grpc_call_start_batch);
  Started(tag);
  const InsideGrpc inside;
  return original(call, ops, nops, tag, reserved);
}

grpc_call_error grpc_server_request_call(grpc_server* server, grpc_call** call,
                                         grpc_call_details* details, grpc_metadata_array* metadata,
                                         grpc_completion_queue* call_queue,
                                         grpc_completion_queue* notified_queue, void* tag) {
  static const auto original = KS_ORIGINAL(grpc_server_request_call);
  Started(tag);
  const InsideGrpc inside;
  return original(server, call, details, metadata, call_queue, notified_queue, tag);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static const auto original = KS_ORIGINAL(grpc_completion_queue_next);
  const InsideGrpc inside;
  return Completed(original(queue, deadline, reserved));
}

grpc_slice grpc_slice_new_with_user_data(void* data, size_t size, void (*destroy)(void*),
                                         void* user_data) {
  static const auto original = KS_ORIGINAL(grpc_slice_new_with_user_data);
  auto* const owner = new SliceOwner{destroy, user_data};
  __tsan_release(owner);
  return original(data, size, DestroySlice, owner);
}

const char* __tsan_default_options() { return "halt_on_error=1 allow_addr2line=1"; }

// What these libraries do among themselves is ordered by locks that the sanitizer cannot see.
// No handler runs beneath a frame of gRPC's, and of our code only a mutex's conditions run beneath
// one of Abseil's.
// called_from_lib spares the cost of a report, but must name exactly one library.
const char* __tsan_default_suppressions() {
  return "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libupb.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libabsl_time.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "race:libabsl_*.so\n"
         "race:libgpr.so\n"
         "race:libgrpc*.so\n";
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
