// For plain loops that the compiler should vectorise. A file that includes this belongs among the
// vectorised sources of kernels/CMakeLists.txt, which gives it the flags for that.
#pragma once

// A KS_WIDE function, with all that it calls inlined, has one copy for each generation of CPU. The
// loader picks one. It does so before ThreadSanitizer has started, and clang's copies cannot be
// called from other files.
#if defined(__x86_64__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define KS_HAS_WIDE
#define KS_WIDE [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define KS_WIDE
#endif
