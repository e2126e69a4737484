/* A NEP 49 handler. Each array holds the capsule of the handler that made it, so a handler is
 * destroyed only after its last array. NumPy may call these functions without the GIL. */
#include <Python.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "hooks/blocks.h"
#include "hooks/numpy_rule.h"
#include "support/assert.h"

static const char CAPSULE_NAME[] = "mem_handler";

struct numpy_handler {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *context, size_t nbytes);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *ptr, size_t nbytes);
    void (*free)(void *context, void *ptr, size_t nbytes);
};

struct hook {
    struct numpy_handler handler;
    vmmem_allocator *allocator; /* NULL in a handler that has none of its own */
    /* One thread cannot change another thread's handler. So after uninstall(), this one may stay
     * in place, and then acts as if it had no allocator. */
    atomic_bool uninstalled;
};

/* These three are set once, before any handler exists, and their objects are never destroyed. */
static PyObject *default_capsule, *huge_page_switch;
static const struct numpy_handler *original; /* what the default capsule held at first */

static _Atomic(vmmem_allocator *) for_all_threads;

/* The manager's CPU pool, if that existed when a hook was last installed. */
static _Atomic(vmmem_allocator *) managers_pool;

static void find_managers_pool(void) {
    vmmem_allocator *pool;
    if (!managers_pool &&
        vmmem_manager_get((vmmem_device){VMMEM_CPU, 0}, VMMEM_POOLED, &pool) == VMMEM_OK)
        managers_pool = pool;
}

static vmmem_allocator *usual_allocator(struct hook *hook) {
    return hook->allocator && !hook->uninstalled ? hook->allocator : for_all_threads;
}

/* The route of blocks.h would add 5% to the time of an expression on tiny arrays. */
static bool may_call_directly(vmmem_allocator *usual) {
    return usual && usual == managers_pool && hooks_may_skip_the_route();
}

/* A request goes to the first of these that exists: the caller's budget, the handler's allocator,
 * the allocator for all threads, and NumPy's original handler. */
static inline vmmem_status allocate(struct hook *hook, size_t nbytes, unsigned flags, void **ptr) {
    flags |= numpy_huge_page_flag(huge_page_switch, nbytes);
    vmmem_allocator *usual = usual_allocator(hook);
    return may_call_directly(usual) ? vmmem_alloc(usual, nbytes, HOST_ALIGNMENT, flags, NULL, ptr)
                                    : vmmem_hooks_alloc(usual, nbytes, flags, ptr);
}

static void *hook_malloc(void *context, size_t nbytes) {
    void *ptr;
    vmmem_status status = allocate(context, nbytes, 0, &ptr);
    if (status == VMMEM_NOT_FOUND)
        return original->malloc(original->context, nbytes);
    return status == VMMEM_OK ? ptr : NULL;
}

static void *hook_calloc(void *context, size_t count, size_t size) {
    size_t nbytes;
    void *ptr;
    if (__builtin_mul_overflow(count, size, &nbytes))
        return NULL;
    vmmem_status status = allocate(context, nbytes, VMMEM_ZERO, &ptr);
    if (status == VMMEM_NOT_FOUND)
        return original->calloc(original->context, count, size);
    return status == VMMEM_OK ? ptr : NULL;
}

static void *hook_realloc(void *context, void *ptr, size_t nbytes) {
    void *resized;
    if (!ptr)
        return hook_malloc(context, nbytes);
    vmmem_status status = vmmem_hooks_realloc(ptr, nbytes, &resized);
    if (status == VMMEM_INVALID_POINTER)
        return original->realloc(original->context, ptr, nbytes);
    return status == VMMEM_OK ? resized : NULL;
}

/* NumPy's `nbytes` is not always the block's size, so vmmem ignores it. */
static void hook_free(void *context, void *ptr, size_t nbytes) {
    vmmem_allocator *usual = usual_allocator(context);
    if (may_call_directly(usual) && vmmem_free(usual, ptr) != VMMEM_INVALID_POINTER)
        return;
    if (vmmem_hooks_free(ptr) == VMMEM_INVALID_POINTER)
        original->free(original->context, ptr, nbytes);
}

#define HANDLER(name, context) {name, 1, context, hook_malloc, hook_calloc, hook_realloc, hook_free}

/* `capsule` is that of NumPy's default handler. A second call does nothing. */
EXPORT void vmmem_numpy_configure(PyObject *capsule, PyObject *switch_function) {
    if (original)
        return;
    default_capsule = capsule;
    huge_page_switch = switch_function;
    original = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

/* ---- A handler for one thread or task ---- */

static struct hook *hook_in(PyObject *capsule) {
    struct numpy_handler *handler = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    ASSERT(handler && handler->free == hook_free);
    return handler->context;
}

static void destroy_hook(PyObject *capsule) {
    struct hook *hook = hook_in(capsule);
    vmmem_allocator_unref(hook->allocator);
    free(hook);
}

EXPORT PyObject *vmmem_numpy_handler(vmmem_allocator *allocator) {
    ASSERT(original);
    find_managers_pool();
    struct hook *hook = malloc(sizeof *hook);
    if (!hook)
        return PyErr_NoMemory();
    *hook = (struct hook){.handler = HANDLER("vmmem", hook), .allocator = allocator};
    PyObject *capsule = PyCapsule_New(&hook->handler, CAPSULE_NAME, destroy_hook);
    if (!capsule)
        free(hook);
    else if (allocator)
        vmmem_allocator_ref(allocator);
    return capsule;
}

EXPORT void vmmem_numpy_uninstall(PyObject *capsule) { hook_in(capsule)->uninstalled = true; }

/* ---- The handler for all threads ----
 *
 * Each thread and task that has chosen no handler uses NumPy's default capsule, so replacing the
 * pointer in that capsule reaches all of them at once. Arrays from before and after the change hold
 * the same capsule, and only our functions can free both kinds. So the original never goes back:
 * switching off restores just its name. */

static struct hook switched_on = {.handler = HANDLER("vmmem", &switched_on)};
static struct hook switched_off = {.handler = HANDLER("default_allocator", &switched_off)};

/* The allocator's handle must be permanent. NULL switches the hook off. */
EXPORT void vmmem_numpy_select(vmmem_allocator *allocator) {
    ASSERT(original);
    find_managers_pool();
    for_all_threads = allocator;
    PyCapsule_SetPointer(default_capsule, allocator ? &switched_on.handler : &switched_off.handler);
}
