/* Reference-counted blocks. */
#include "backends/host_functions.h"
#include "manager/alloc.h"
#include "support/error.h"

/* Borrowed blocks can form a chain, each deleter dropping the next. Past this depth a thread
 * queues them instead, so that a long chain cannot overflow its stack. */
enum { DELETER_DEPTH_MAX = 16 };

struct callback {
    vmmem_deleter function;
    void *context;
};

struct vmmem_block {
    atomic_size_t references;
    void *data;
    atomic_size_t nbytes;
    size_t max_nbytes;
    bool growable;
    vmmem_device device;
    vmmem_allocator *allocator; /* needs no reference: its live block keeps it alive */
    struct callback deleter, watcher;
    vmmem_block *next_queued;
};

static THREAD_LOCAL unsigned deleter_depth;
static THREAD_LOCAL vmmem_block *queued_blocks;

static vmmem_status create_block(vmmem_block fields, vmmem_block **block) {
    vmmem_block *created = malloc(sizeof *created);
    if (!created)
        return fail_bookkeeping();
    *created = fields;
    atomic_init(&created->references, 1);
    *block = created;
    return VMMEM_OK;
}

static vmmem_block owned(vmmem_allocator *allocator, void *data, size_t nbytes) {
    return (vmmem_block){
        .data = data, .nbytes = nbytes, .device = allocator->device, .allocator = allocator};
}

vmmem_status vmmem_block_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                               unsigned flags, void *stream, vmmem_block **block) {
    vmmem_block *created = NULL;
    TRY(create_block(owned(allocator, NULL, nbytes), &created));
    vmmem_status status = vmmem_alloc(allocator, nbytes, alignment, flags, stream, &created->data);
    if (status == VMMEM_OK)
        *block = created;
    else
        free(created);
    return status;
}

vmmem_status vmmem_block_adopt(vmmem_allocator *allocator, void *ptr, vmmem_block **block) {
    struct found_block found;
    if (!allocator_find(allocator, ptr, &found) || found.base != ptr || found.exempt)
        return fail(VMMEM_INVALID_POINTER, "ptr %p does not start a live block of this allocator",
                    ptr);
    vmmem_block fields = owned(allocator, ptr, found.nbytes);
    fields.growable = found.growable;
    fields.max_nbytes = found.max_nbytes;
    return create_block(fields, block);
}

vmmem_status vmmem_block_wrap(vmmem_device device, void *data, size_t nbytes, vmmem_deleter deleter,
                              void *context, vmmem_block **block) {
    if ((!data && nbytes) || nbytes > UINTPTR_MAX - (uintptr_t)data)
        return fail(VMMEM_INVALID_ARGUMENT, "ptr %#zx and nbytes %zu are not a range of addresses",
                    (size_t)data, nbytes);
    vmmem_block fields = {
        .data = data, .nbytes = nbytes, .device = device, .deleter = {deleter, context}};
    return create_block(fields, block);
}

void vmmem_block_ref(vmmem_block *block) {
    atomic_fetch_add_explicit(&block->references, 1, memory_order_relaxed);
}

vmmem_status vmmem_block_watch(vmmem_block *block, vmmem_deleter watcher, void *context) {
    if (block->watcher.function)
        return fail(VMMEM_INVALID_ARGUMENT, "the block at %p already has a watcher", block->data);
    block->watcher = (struct callback){watcher, context};
    return VMMEM_OK;
}

static void call(struct callback callback, void *data) {
    if (callback.function)
        callback.function(callback.context, data);
}

static void end_after_free(vmmem_block *block) {
    call(block->watcher, block->data);
    call(block->deleter, block->data);
    free(block);
}

static void destroy_late(void *handle, void *unused) {
    (void)unused;
    vmmem_block *block = handle;
    if (block->allocator)
        allocator_free_late(block->allocator, block->data);
    end_after_free(block);
}

/* A watcher or a deleter may call CUDA too, as it does when it drops the last use of a stream. */
static void destroy(vmmem_block *block) {
    bool is_cudas = block->device.type == VMMEM_CUDA || block->device.type == VMMEM_PINNED;
    if (unlikely(is_cudas) && postpone_if_in_host_function(destroy_late, block, NULL))
        return;
    if (block->allocator)
        vmmem_free(block->allocator, block->data);
    end_after_free(block);
}

void vmmem_block_unref(vmmem_block *block) {
    /* If this is the only reference, no other thread can change the count, so the slow atomic
     * decrement is skipped. */
    if (!block || (load_acquire(&block->references) > 1 && --block->references > 0))
        return;
    block->next_queued = queued_blocks;
    queued_blocks = block;
    if (deleter_depth == DELETER_DEPTH_MAX)
        return;
    deleter_depth++;
    while ((block = queued_blocks)) {
        queued_blocks = block->next_queued;
        destroy(block);
    }
    deleter_depth--;
}

size_t vmmem_block_use_count(const vmmem_block *block) { return load_acquire(&block->references); }

vmmem_status vmmem_block_detach(vmmem_block *block, void **ptr) {
    if (!block->allocator)
        return fail(VMMEM_INVALID_ARGUMENT, "cannot detach %p: the memory is borrowed",
                    block->data);
    size_t others = vmmem_block_use_count(block) - 1;
    if (others)
        return fail(VMMEM_INVALID_ARGUMENT, "cannot detach %p: %zu other reference(s) use it",
                    block->data, others);
    *ptr = block->data;
    block->allocator = NULL;
    destroy(block);
    return VMMEM_OK;
}

vmmem_status vmmem_block_resize(vmmem_block *block, size_t nbytes) {
    if (!block->growable)
        return fail_not_growable();
    size_t others = vmmem_block_use_count(block) - 1;
    if (nbytes < vmmem_block_size(block) && others)
        return fail(VMMEM_INVALID_ARGUMENT, "cannot shrink %p: %zu other reference(s) use it",
                    block->data, others);
    TRY(vmmem_resize(block->allocator, block->data, nbytes));
    store_release(&block->nbytes, nbytes);
    return VMMEM_OK;
}

void *vmmem_block_data(const vmmem_block *block) { return block->data; }

size_t vmmem_block_size(const vmmem_block *block) { return load_acquire(&block->nbytes); }

size_t vmmem_block_max_size(const vmmem_block *block) {
    return block->growable ? block->max_nbytes : vmmem_block_size(block);
}

vmmem_device vmmem_block_device(const vmmem_block *block) { return block->device; }

vmmem_allocator *vmmem_block_allocator(const vmmem_block *block) { return block->allocator; }
