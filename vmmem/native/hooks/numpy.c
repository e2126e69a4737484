/* A NEP 49 handler. Each array holds the capsule of the handler that made it, so a handler is
 * destroyed only after its last array. NumPy may call these functions without the GIL. */
#include <Python.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "hooks/hooks.h"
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
    vmmem_allocator *allocator;
    /* One thread cannot change another thread's handler. So after uninstall(), this one may stay
     * in place, and passes new requests on to NumPy's default. */
    atomic_bool uninstalled;
    const struct numpy_handler *fallback;
    PyObject *huge_page_switch;
};

static bool is_uninstalled(struct hook *hook) {
    return atomic_load_explicit(&hook->uninstalled, memory_order_acquire);
}

static void *allocate(struct hook *hook, size_t nbytes, unsigned flags) {
    void *ptr;
    flags |= numpy_huge_page_flag(hook->huge_page_switch, nbytes);
    vmmem_status status = vmmem_alloc(hook->allocator, nbytes, HOST_ALIGNMENT, flags, NULL, &ptr);
    return status == VMMEM_OK ? ptr : NULL;
}

static void *hook_malloc(void *context, size_t nbytes) {
    struct hook *hook = context;
    return is_uninstalled(hook) ? hook->fallback->malloc(hook->fallback->context, nbytes)
                                : allocate(hook, nbytes, 0);
}

static void *hook_calloc(void *context, size_t count, size_t size) {
    struct hook *hook = context;
    size_t nbytes;
    if (is_uninstalled(hook))
        return hook->fallback->calloc(hook->fallback->context, count, size);
    return __builtin_mul_overflow(count, size, &nbytes) ? NULL : allocate(hook, nbytes, VMMEM_ZERO);
}

static void *hook_realloc(void *context, void *ptr, size_t nbytes) {
    struct hook *hook = context;
    void *resized;
    if (is_uninstalled(hook) && !vmmem_allocator_owns(hook->allocator, ptr))
        return hook->fallback->realloc(hook->fallback->context, ptr, nbytes);
    return vmmem_realloc(hook->allocator, ptr, nbytes, &resized) == VMMEM_OK ? resized : NULL;
}

/* NumPy's `nbytes` is not always the block's size, so vmmem ignores it. */
static void hook_free(void *context, void *ptr, size_t nbytes) {
    struct hook *hook = context;
    if (vmmem_free(hook->allocator, ptr) == VMMEM_INVALID_POINTER && is_uninstalled(hook))
        hook->fallback->free(hook->fallback->context, ptr, nbytes);
}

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

/* `fallback` is the capsule of NumPy's default handler, which is never destroyed. Nor is
 * `huge_page_switch`. */
EXPORT PyObject *vmmem_numpy_handler(vmmem_allocator *allocator, PyObject *fallback,
                                     PyObject *huge_page_switch) {
    const struct numpy_handler *default_handler = PyCapsule_GetPointer(fallback, CAPSULE_NAME);
    if (!default_handler)
        return NULL;
    struct hook *hook = malloc(sizeof *hook);
    if (!hook)
        return PyErr_NoMemory();
    *hook = (struct hook){
        .handler = {"vmmem", 1, hook, hook_malloc, hook_calloc, hook_realloc, hook_free},
        .allocator = allocator,
        .fallback = default_handler,
        .huge_page_switch = huge_page_switch,
    };
    PyObject *capsule = PyCapsule_New(&hook->handler, CAPSULE_NAME, destroy_hook);
    if (capsule)
        vmmem_allocator_ref(allocator);
    else
        free(hook);
    return capsule;
}

EXPORT void vmmem_numpy_uninstall(PyObject *capsule) { hook_in(capsule)->uninstalled = true; }
