// Makes ThreadSanitizer usable with a gRPC that was built without it. Linked into each program of
// the tsan preset.
//
// The sanitizer cannot see gRPC's locks, so it would report every object that passes through a
// completion queue. The functions here stand in for gRPC's, and tell it the order that gRPC
// promises and no more: an operation starts before its tag comes back, and a slice is made before
// it is destroyed. Two calls that merely share a queue stay unordered, so their races still show.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/slice.h>
#include <sanitizer/tsan_interface.h>

#include <memory>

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

}  // namespace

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
// We use neither Abseil's containers nor upb, and no handler runs beneath a frame of gRPC's.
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
