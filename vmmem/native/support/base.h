/* Arithmetic and compiler hints that all the native code uses. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "support/assert.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define NOINLINE __attribute__((noinline))
#define FLATTEN __attribute__((flatten))
#define ALWAYS_INLINE inline __attribute__((always_inline))

/* The initial-exec model saves a call on each access, but takes from a small area that all
 * dlopen-ed libraries share, so thread-local data must stay at a few words. Only glibc has one. */
#ifdef __GLIBC__
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#else
#define THREAD_LOCAL _Thread_local
#endif

#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

#define load_relaxed(object) atomic_load_explicit(object, memory_order_relaxed)
#define load_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define store_relaxed(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define store_release(object, value) atomic_store_explicit(object, value, memory_order_release)

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }

static inline size_t saturating_sub(size_t a, size_t b) { return a > b ? a - b : 0; }

static inline bool is_power_of_two(size_t value) { return value && !(value & (value - 1)); }

static inline size_t align_down(size_t value, size_t alignment) {
    ASSERT(is_power_of_two(alignment));
    return value & ~(alignment - 1);
}

static inline bool is_aligned(size_t value, size_t alignment) {
    return align_down(value, alignment) == value;
}

static inline size_t align_up(size_t value, size_t alignment) {
    return align_down(value + alignment - 1, alignment);
}

static inline unsigned floor_log2(size_t value) {
    ASSERT(value);
    return 63 - (unsigned)__builtin_clzll(value);
}
