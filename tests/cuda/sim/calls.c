/* What every call goes through: the lock, counting, injected failures and violations. */
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "work.h"

enum { MAX_NAMES = 256, STATUS_FOR_VIOLATIONS = 70 };

long live[RESOURCES];
pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static bool initialised, forked;
static int violations;
static _Thread_local const char *current_call;

static const struct call_count *calls[MAX_NAMES];
static int call_names;

static struct {
    char name[64];
    long countdown, times;
    CUresult result;
} fault;

void *checked(void *pointer) {
    if (!pointer) {
        fputs("simulated CUDA driver: out of host memory or address space\n", stderr);
        abort();
    }
    return pointer;
}

CUresult violation(CUresult result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "CUDA violation in %s: ", current_call);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    violations++;
    return result;
}

__attribute__((destructor)) static void fail_if_violated(void) {
    if (violations)
        _exit(STATUS_FOR_VIOLATIONS);
}

/* The lock may be held by a thread that the child does not have. */
static void after_fork_in_child(void) {
    forked = initialised;
    pthread_mutex_init(&driver_lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* An empty prefix matches every call; "cuMemAlloc" also matches cuMemAlloc_v2. */
static bool is_named(const char *call, const char *name) {
    size_t length = strlen(name);
    return strncmp(call, name, length) == 0 && (!length || !call[length] || call[length] == '_');
}

static CUresult admit(int kind) {
    if (forked || (!initialised && kind & NEEDS_INIT))
        return CUDA_ERROR_NOT_INITIALIZED;
    REQUIRE_OR(CUDA_ERROR_NOT_PERMITTED, !is_in_host_function(), "a host function made this call");
    if (fault.times && is_named(current_call, fault.name) && --fault.countdown <= 0) {
        fault.times--;
        return fault.result;
    }
    if ((kind & NEEDS_CONTEXT) == NEEDS_CONTEXT && !current_context())
        return violation(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    return kind & UNSAFE ? check_unsafe_call() : CUDA_SUCCESS;
}

struct admission begin_call(struct call_count *call, int kind) {
    pthread_mutex_lock(&driver_lock);
    current_call = call->name;
    if (!call->count++)
        calls[call_names++] = call;
    CUresult result = admit(kind);
    return (struct admission){result, result == CUDA_SUCCESS && kind & MAY_SYNCHRONIZE &&
                                          settings.synchronize};
}

/* The wait comes last, so that it cannot excuse the freeing of memory that queued work uses. */
void end_call(const struct admission *admission) {
    if (admission->synchronizes)
        finish_context(NULL);
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuInit(unsigned flags) {
    CALL(ANY_TIME);
    REQUIRE(flags == 0, "flags must be 0");
    if (!initialised)
        read_settings();
    for (int device = 0; device < MAX_DEVICES; device++)
        contexts[device].device = device;
    initialised = settings.devices;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

/* ---- Controls ---- */

/* From the nth call of that name on, `times` calls give `result`. Returns how many failures of the
 * previous setting were left unused. */
long cuSimFail(const char *name, long nth, long times, CUresult result) {
    long unspent = fault.times;
    snprintf(fault.name, sizeof fault.name, "%s", name);
    fault.countdown = nth;
    fault.times = times;
    fault.result = result;
    return unspent;
}

const char *cuSimCallName(int index) { return index < call_names ? calls[index]->name : NULL; }

long cuSimCallCount(int index) { return calls[index]->count; }

long cuSimLive(int resource) { return live[resource]; }

int cuSimTakeViolations(void) {
    int count = violations;
    violations = 0;
    return count;
}
