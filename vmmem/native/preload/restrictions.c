/* Calls with which a program restricts itself, in ways that the pool could break or be broken by.
 *
 * The pool sets many GiB of addresses aside, keeps freed memory, has a thread, and makes system
 * calls that glibc's malloc does not. A program that was written for glibc expects none of that. So
 * the pool steps aside while such a restriction holds, and the next malloc gets every request. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "preload/large_blocks.h"
#include "preload/next_call.h"

DECLARE_NEXT(prlimit64)
DECLARE_NEXT(mlockall)
DECLARE_NEXT(munlockall)
DECLARE_NEXT(prctl)
DECLARE_NEXT(unshare)
DECLARE_NEXT(setns)

/* ---- Whose pool it is ----
 *
 * A child of vfork shares its parent's pool, and a child of a bare clone may find it locked for
 * good. Neither runs the fork handlers, which is how they are recognised. They leave the pool
 * alone.
 */

static pid_t owner;

static bool owns_pool(void) { return getpid() == owner; }

static void after_fork_in_child(void) {
    owner = getpid();
    large_resume(MEMORY_IS_LOCKED); /* A child does not inherit that. */
}

static bool addresses_are_limited(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

__attribute__((constructor)) static void note_inherited_restrictions(void) {
    owner = getpid();
    pthread_atfork(NULL, NULL, after_fork_in_child);
    if (addresses_are_limited())
        large_step_aside(ADDRESSES_ARE_LIMITED);
}

/* ---- A limit on address space ---- */

EXPORT int prlimit64(pid_t pid, __rlimit_resource_t resource, const struct rlimit64 *limit,
                     struct rlimit64 *former) {
    bool matters = resource == RLIMIT_AS && limit && owns_pool() && (!pid || pid == owner);
    /* This comes first, because a process that is over its limit cannot even map over its pages. */
    if (matters)
        large_step_aside(ADDRESSES_ARE_LIMITED);
    int result = CALL_NEXT(prlimit64, SYS_prlimit64, pid, resource, limit, former);
    if (matters && !addresses_are_limited())
        large_resume(ADDRESSES_ARE_LIMITED);
    return result;
}

_Static_assert(sizeof(struct rlimit) == sizeof(struct rlimit64), "the four calls are really one");

EXPORT int prlimit(pid_t pid, __rlimit_resource_t resource, const struct rlimit *limit,
                   struct rlimit *former) {
    return prlimit64(pid, resource, (const void *)limit, (void *)former);
}

EXPORT int setrlimit64(__rlimit_resource_t resource, const struct rlimit64 *limit) {
    return prlimit64(0, resource, limit, NULL);
}

EXPORT int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit) {
    return prlimit64(0, resource, (const void *)limit, NULL);
}

/* ---- Locking all memory ----
 *
 * Unused addresses count against RLIMIT_MEMLOCK. And such a program wants no page faults, which
 * decay would bring back. */

EXPORT int mlockall(int flags) {
    bool matters = owns_pool(), was_locked = matters && large_step_aside(MEMORY_IS_LOCKED);
    int result = CALL_NEXT(mlockall, SYS_mlockall, flags);
    if (matters && !(result == 0 ? flags & MCL_FUTURE : was_locked))
        large_resume(MEMORY_IS_LOCKED);
    return result;
}

EXPORT int munlockall(void) {
    int result = CALL_NEXT(munlockall, SYS_munlockall);
    if (result == 0 && owns_pool())
        large_resume(MEMORY_IS_LOCKED);
    return result;
}

/* ---- A filter on system calls ----
 *
 * A filter may end the process at a call that it does not expect, and would not cover our thread.
 * It can be installed without prctl, but only root may do so without first giving up new
 * privileges.
 */

EXPORT int prctl(int option, ...) {
    unsigned long words[4];
    va_list rest;
    va_start(rest, option);
    for (int index = 0; index < 4; index++)
        words[index] = va_arg(rest, unsigned long);
    va_end(rest);
    if ((option == PR_SET_NO_NEW_PRIVS || option == PR_SET_SECCOMP) && owns_pool())
        large_step_aside(CALLS_MAY_BE_FILTERED);
    return CALL_NEXT(prctl, SYS_prctl, option, words[0], words[1], words[2], words[3]);
}

/* ---- Namespaces ----
 *
 * Only a process with one thread may change its user or mount namespace. */

#define WITH_NO_DECAY_THREAD(call)                                                                 \
    ({                                                                                             \
        bool pauses = owns_pool();                                                                 \
        int error = errno;                                                                         \
        if (pauses)                                                                                \
            vmmem_decay_pause();                                                                   \
        int result = call;                                                                         \
        error = result == 0 ? error : errno;                                                       \
        if (pauses)                                                                                \
            vmmem_decay_resume();                                                                  \
        errno = error;                                                                             \
        result;                                                                                    \
    })

EXPORT int unshare(int flags) {
    return WITH_NO_DECAY_THREAD(CALL_NEXT(unshare, SYS_unshare, flags));
}

EXPORT int setns(int file, int type) {
    return WITH_NO_DECAY_THREAD(CALL_NEXT(setns, SYS_setns, file, type));
}
