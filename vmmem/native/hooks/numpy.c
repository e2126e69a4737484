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
    vmmem_allocator *allocator; /* NULL in the handler that serves only budgets */
    /* One thread cannot change another thread's handler. So after uninstall(), this one may stay
     * in place, and passes new requests that have no budget on to NumPy's default. */
    atomic_bool uninstalled;
    const struct numpy_handler *fallback;
    PyObject *huge_page_switch;
};

static vmmem_status allocate(struct hook *hook, size_t nbytes, unsigned flags, void **ptr) {
    bool uninstalled = atomic_load_explicit(&hook->uninstalled, memory_order_acquire);
    flags |= numpy_huge_page_flag(hook->huge_page_switch, nbytes);
    return vmmem_hooks_alloc(uninstalled ? NULL : hook->allocator, nbytes, flags, ptr);
}

static void *hook_malloc(void *context, size_t nbytes) {
    struct hook *hook = context;
    void *ptr;
    vmmem_status status = allocate(hook, nbytes, 0, &ptr);
    if (status == VMMEM_NOT_FOUND)
        return hook->fallback->malloc(hook->fallback->context, nbytes);
    return status == VMMEM_OK ? ptr : NULL;
}

static void *hook_calloc(void *context, size_t count, size_t size) {
    struct hook *hook = context;
    size_t nbytes;
    void *ptr;
    if (__builtin_mul_overflow(count, size, &nbytes))
        return NULL;
    vmmem_status status = allocate(hook, nbytes, VMMEM_ZERO, &ptr);
    if (status == VMMEM_NOT_FOUND)
        return hook->fallback->calloc(hook->fallback->context, count, size);
    return status == VMMEM_OK ? ptr : NULL;
}

static void *hook_realloc(void *context, void *ptr, size_t nbytes) {
    struct hook *hook = context;
    void *resized;
    if (!ptr)
        return hook_malloc(context, nbytes);
    vmmem_status status = vmmem_hooks_realloc(ptr, nbytes, &resized);
    if (status == VMMEM_INVALID_POINTER)
        return hook->fallback->realloc(hook->fallback->context, ptr, nbytes);
    return status == VMMEM_OK ? resized : NULL;
}

/* NumPy's `nbytes` is not always the block's size, so vmmem ignores it. */
static void hook_free(void *context, void *ptr, size_t nbytes) {
    struct hook *hook = context;
    if (vmmem_hooks_free(ptr) == VMMEM_INVALID_POINTER)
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
    if (!capsule)
        free(hook);
    else if (allocator)
        vmmem_allocator_ref(allocator);
    return capsule;
}

EXPORT void vmmem_numpy_uninstall(PyObject *capsule) { hook_in(capsule)->uninstalled = true; }
