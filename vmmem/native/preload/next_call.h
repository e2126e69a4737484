/* Passing on a system call that this library watches. It goes to the next definition, because other
 * libraries, such as UCX, may be watching too. */
#pragma once

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

/* The definition is looked up at start-up, since dlsym is not safe in a signal handler or inside
 * another malloc. If there is none, the error is cleared, or the program would find it. */
#define DECLARE_NEXT(name)                                                                         \
    static __typeof__(name) *next_##name;                                                          \
    __attribute__((constructor)) static void find_##name(void) {                                   \
        if (!(next_##name = dlsym(RTLD_NEXT, #name)))                                              \
            dlerror();                                                                             \
    }

/* Until then the call goes straight to the kernel, whose number for it is `number`. */
#define CALL_NEXT(name, number, ...)                                                               \
    (next_##name ? next_##name(__VA_ARGS__) : (int)syscall(number, ##__VA_ARGS__))
