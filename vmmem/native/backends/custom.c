/* Backends that users bring, as a vmmem_backend table. */
#include "backends/cuda.h"
#include "support/error.h"

struct custom {
    struct backend backend;
    vmmem_backend table;
};

/* Only ever added to. */
static _Atomic(struct registration *) registrations;

struct registration {
    int32_t device_type;
    vmmem_backend table;
    struct registration *next;
};

static const vmmem_backend *table_of(struct backend *backend) {
    return &container_of(backend, struct custom, backend)->table;
}

static vmmem_status check_result(struct backend *self, const char *function, vmmem_status status) {
    if (status == VMMEM_OK)
        return VMMEM_OK;
    return fail(VMMEM_DEVICE_ERROR, "the backend of device %s failed in %s, with status %d",
                device_name(self->device).text, function, status);
}

/* ---- Recursion ----
 *
 * A backend may use vmmem, and so may be called again before it returns: for example, by a
 * finalizer that happens to run inside it. But a backend that allocates from its own allocator
 * every time, as one that uses NumPy does under the NumPy hook, would never return. So calls to one
 * backend may nest only a few deep. */

enum { NESTING_MAX = 4 };

/* A call to a backend that this thread has not yet returned from. */
struct active_call {
    struct backend *backend;
    struct active_call *outer;
    bool recursed; /* A call within this one was refused. */
};

static THREAD_LOCAL struct active_call *innermost_call;

static void begin_call(struct backend *self, struct active_call *call) {
    *call = (struct active_call){self, innermost_call, false};
    innermost_call = call;
}

static void end_call(struct active_call *call) {
    ASSERT(innermost_call == call);
    innermost_call = call->outer;
}

static vmmem_status fail_recursion(struct backend *self) {
    return fail(VMMEM_DEVICE_ERROR,
                "a backend of device %s allocates from the allocator that it serves, which would "
                "never end; it must not use a library that is hooked to that allocator",
                device_name(self->device).text);
}

static vmmem_status check_nesting(struct backend *self) {
    int depth = 0;
    for (struct active_call *call = innermost_call; call; call = call->outer)
        depth += call->backend == self;
    if (depth < NESTING_MAX)
        return VMMEM_OK;
    /* A hooked library turns our error into running out of memory. Without this mark, each of the
     * outer calls would believe that and try again, and the real cause would be lost. */
    for (struct active_call *call = innermost_call; call; call = call->outer)
        call->recursed |= call->backend == self;
    return fail_recursion(self);
}

/* ---- Memory ---- */

static vmmem_status custom_alloc(struct backend *self, size_t nbytes, size_t alignment,
                                 void *stream, void **ptr) {
    const vmmem_backend *table = table_of(self);
    struct active_call call;
    TRY(check_nesting(self));
    begin_call(self, &call);
    vmmem_status status =
        table->alloc(table->context, self->device, nbytes, alignment, stream, ptr);
    end_call(&call);
    if (status == VMMEM_OK && !*ptr)
        status = VMMEM_OUT_OF_MEMORY;
    if (status != VMMEM_OK && call.recursed)
        return fail_recursion(self);
    return status == VMMEM_OUT_OF_MEMORY ? status : check_result(self, "alloc", status);
}

/* A free cannot be refused, but it counts towards the nesting of the allocations within it. */
static void custom_free(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    struct active_call call;
    begin_call(self, &call);
    table_of(self)->free(table_of(self)->context, self->device, ptr, nbytes, stream);
    end_call(&call);
}

static vmmem_status custom_current_stream(struct backend *self, void **stream) {
    const vmmem_backend *table = table_of(self);
    struct active_call call;
    TRY(check_nesting(self));
    begin_call(self, &call);
    vmmem_status status = table->current_stream(table->context, self->device, stream);
    end_call(&call);
    if (status != VMMEM_OK && call.recursed)
        return fail_recursion(self);
    return check_result(self, "current_stream", status);
}

static vmmem_status custom_record_stream(struct backend *self, int device_id, void *ptr,
                                         void *stream) {
    const vmmem_backend *table = table_of(self);
    vmmem_device device = {self->device.type,
                           device_id == ANY_DEVICE ? self->device.id : device_id};
    return check_result(self, "record_stream",
                        table->record_stream(table->context, device, ptr, stream));
}

static size_t no_known_capacity(struct backend *self) {
    (void)self;
    return SIZE_MAX;
}

/* ---- Events ---- */

/* A handle may be recycled for a new stream, so equal ids prove no order. That is why these
 * backends are not stream_ordered: every freed block waits for its events. */
static vmmem_status identify(struct backend *self, struct stream *stream, unsigned flags,
                             bool *capturing) {
    (void)flags;
    stream->id = stream->alias = (uintptr_t)stream->handle;
    stream->device = self->device.id;
    stream->life = stream->handle ? HANDLE_UNTIL_FREE : HANDLE_LASTS;
    *capturing = false;
    return VMMEM_OK;
}

static enum record_result record(struct backend *self, const struct stream *stream, void **event) {
    const vmmem_backend *table = table_of(self);
    vmmem_status status = table->event_record(table->context, self->device, stream->handle, event);
    return status == VMMEM_OK ? RECORD_DONE : RECORD_FAILED;
}

static vmmem_status poll(struct backend *self, void *event, bool wait, bool *done) {
    const vmmem_backend *table = table_of(self);
    return check_result(self, "event_poll", table->event_poll(table->context, event, wait, done));
}

static void drop(struct backend *self, void *event) {
    table_of(self)->event_destroy(table_of(self)->context, event);
}

static const struct stream_ops custom_stream_ops = {
    .identify = identify,
    .record_event = record,
    .poll_event = poll,
    .destroy_event = drop,
    .accepts_old_handles = true,
};

/* ---- Tables ---- */

static vmmem_status check_table(const vmmem_backend *table) {
    if (!table->alloc || !table->free)
        return fail(VMMEM_INVALID_ARGUMENT, "backend must have alloc and free");
    int events = !!table->event_record + !!table->event_poll + !!table->event_destroy;
    if (events != 0 && events != 3)
        return fail(VMMEM_INVALID_ARGUMENT, "backend must have all three event functions, or none");
    return VMMEM_OK;
}

static vmmem_status check_version(const vmmem_backend *table) {
    if (table->version == VMMEM_BACKEND_VERSION)
        return VMMEM_OK;
    return fail(VMMEM_INVALID_ARGUMENT, "backend has version %u; this library knows version %d",
                table->version, VMMEM_BACKEND_VERSION);
}

static void destroy_table(const vmmem_backend *table) {
    if (table->destroy)
        table->destroy(table->context);
}

static void destroy_custom(struct backend *self) {
    destroy_table(table_of(self));
    free(container_of(self, struct custom, backend));
}

static vmmem_status create_custom(vmmem_device device, const vmmem_backend *table,
                                  struct backend **backend) {
    bool on_cuda = device.type == VMMEM_CUDA;
    bool on_host = device.type == VMMEM_CPU || device.type == VMMEM_PINNED;
    bool cuda_events = !table->event_record && (on_cuda || device.type == VMMEM_PINNED);
    TRY(check_table(table));
    if (device.type <= 0 || device.id < 0)
        return fail(VMMEM_DEVICE_ERROR, "there is no device %s", device_name(device).text);
    struct custom *custom = malloc(sizeof *custom);
    if (!custom)
        return fail_bookkeeping();
    custom->table = *table;
    custom->backend = (struct backend){
        .device = device,
        .alloc = custom_alloc,
        .free = custom_free,
        .zero = on_host   ? host_zero
                : on_cuda ? cuda_zero
                          : NULL,
        .capacity = no_known_capacity,
        .ready = cuda_events ? cuda_backend_ready : NULL,
        .current_stream = table->current_stream ? custom_current_stream : NULL,
        .record_stream = table->record_stream ? custom_record_stream : NULL,
        .streams = cuda_events           ? &cuda_stream_ops
                   : table->event_record ? &custom_stream_ops
                                         : NULL,
        .page_size = SEGMENT_PAGE,
        .min_alignment = on_cuda ? 256 : 64,
        .properties =
            {
                .host_only = device.type == VMMEM_CPU,
                /* A framework's pinned memory may be reused while its earlier copies are still
                   queued. */
                .host_can_fill = device.type == VMMEM_CPU,
                .runs_user_code = true,
                .stream_ordered = on_cuda && cuda_events,
                .has_default_stream = !on_host,
                .serves_every_device = device.type == VMMEM_PINNED,
                .accepts_any_stream = true,
            },
        .references = 1,
        .destroy = destroy_custom,
    };
    *backend = &custom->backend;
    return VMMEM_OK;
}

vmmem_status backend_from_table(vmmem_device device, const vmmem_backend *table,
                                struct backend **backend) {
    TRY(check_version(table));
    vmmem_status status = create_custom(device, table, backend);
    if (status != VMMEM_OK)
        destroy_table(table);
    return status;
}

static struct registration *find_registration(struct registration *first, int32_t device_type) {
    while (first && first->device_type != device_type)
        first = first->next;
    return first;
}

vmmem_status backend_registered(vmmem_device device, struct backend **backend) {
    struct registration *registration = find_registration(registrations, device.type);
    if (!registration)
        return fail(VMMEM_DEVICE_ERROR,
                    "device %s is not available: no backend is registered for it",
                    device_name(device).text);
    return create_custom(device, &registration->table, backend);
}

static vmmem_status add_registration(int32_t device_type, const vmmem_backend *table) {
    TRY(check_table(table));
    struct registration *added = malloc(sizeof *added);
    if (!added)
        return fail_bookkeeping();
    *added = (struct registration){device_type, *table, registrations};
    added->table.destroy = NULL; /* it is shared by all the type's allocators, for ever */
    do {
        if (device_type <= VMMEM_PINNED || find_registration(added->next, device_type)) {
            free(added);
            return fail(VMMEM_INVALID_ARGUMENT, "device_type %d %s", device_type,
                        device_type > 0 ? "already has a backend" : "is not a DLPack type");
        }
    } while (!atomic_compare_exchange_weak(&registrations, &added->next, added));
    return VMMEM_OK;
}

vmmem_status vmmem_register_backend(int32_t device_type, const vmmem_backend *table) {
    TRY(check_version(table));
    vmmem_status status = add_registration(device_type, table);
    if (status != VMMEM_OK)
        destroy_table(table);
    return status;
}
