/* Debug mode, as a layer over any allocator. It is there when VMMEM_DEBUG=1.
 *
 * It remembers where each live block came from, to list the leaks at exit. If only the host uses
 * the memory, it also puts guard bytes around each block, and keeps freed blocks in a quarantine
 * for a while, filled with a pattern. A change to either shows a stray write. Apart from
 * assertions, this is the only part of the library that prints. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/allocator.h"
#include "origins/origin.h"
#include "support/error.h"

#define QUARANTINE_BYTES (64 * MIB)

enum {
    FRESH_BYTE = 0xcd,
    FREED_BYTE = 0xdd,
    GUARD_BYTE = 0xfd,
    REAR_GUARD = 64,
    ORIGIN_BYTES = 200,
    LEAK_LINES = 50,
};

struct debug_block {
    struct tree_node node; /* once freed, its link is in the quarantine */
    size_t front, rear;    /* the guards' sizes */
    bool reported;
    char origin[ORIGIN_BYTES];
};

struct debugger {
    struct layer layer;
    bool guards; /* false where a stream may still be using a freed block */
    struct address_tree live;
    struct link quarantine;
    size_t quarantined_bytes;
    char first_damage[2 * ORIGIN_BYTES];
};

extern const struct layer_ops debug_layer;

static bool enabled;

__attribute__((constructor)) static void read_debug_switch(void) {
    const char *setting = getenv("VMMEM_DEBUG");
    enabled = setting && *setting && strcmp(setting, "0") != 0;
}

bool vmmem_debug_enabled(void) { return enabled; }

static struct debugger *as_debugger(struct layer *layer) {
    return container_of(layer, struct debugger, layer);
}

static bool debug_init(struct layer *layer) {
    struct debugger *debugger = as_debugger(layer);
    debugger->guards = allocator_is_host_only(layer->allocator);
    address_tree_init(&debugger->live);
    list_init(&debugger->quarantine);
    return true;
}

static unsigned char *data_of(const struct debug_block *block) {
    return (unsigned char *)block->node.start;
}

static size_t padded_size(const struct debug_block *block) {
    return block->front + block->node.nbytes + block->rear;
}

/* If a program closes descriptor 2, the next file that it opens gets that number, and reports must
 * not end up in that file. Python opens files with close-on-exec set, whereas a real standard error
 * is inherited or made by dup2, and so never has it. */
static bool has_stderr(void) { return fcntl(STDERR_FILENO, F_GETFD) == 0; }

/* ---- Finding damage ---- */

static const unsigned char *first_change(const unsigned char *bytes, size_t size, int pattern) {
    if (!size || (bytes[0] == pattern && memcmp(bytes, bytes + 1, size - 1) == 0))
        return NULL;
    while (*bytes == pattern)
        bytes++;
    return bytes;
}

static vmmem_status inspect(struct debugger *debugger, struct debug_block *block, bool freed) {
    const unsigned char *data = data_of(block), *change;
    size_t nbytes = block->node.nbytes;
    const char *kind;
    ASSERT_LOCKED(debugger->layer.allocator);
    if (block->reported)
        return VMMEM_OK;
    if (freed && (change = first_change(data, nbytes, FREED_BYTE)))
        kind = "write after free";
    else if ((change = first_change(data + nbytes, block->rear, GUARD_BYTE)))
        kind = "overrun";
    else if ((change = first_change(data - block->front, block->front, GUARD_BYTE)))
        kind = "underrun";
    else
        return VMMEM_OK;

    block->reported = true;
    fail(VMMEM_CORRUPT, "%s at offset %td of the block of %zu bytes at %p, allocated at %s", kind,
         change - data, nbytes, (const void *)data, block->origin);
    if (has_stderr())
        fprintf(stderr, "vmmem: %s\n", vmmem_last_error());
    if (!debugger->first_damage[0])
        snprintf(debugger->first_damage, sizeof debugger->first_damage, "%s", vmmem_last_error());
    return VMMEM_CORRUPT;
}

/* Inspects every block, and fails if any has ever been found damaged. */
static vmmem_status debug_check(struct layer *layer) {
    struct debugger *debugger = as_debugger(layer);
    list_for_each(block, &debugger->live.nodes, struct debug_block, node.link) {
        inspect(debugger, block, false);
    }
    list_for_each(block, &debugger->quarantine, struct debug_block, node.link) {
        inspect(debugger, block, true);
    }
    return debugger->first_damage[0] ? fail(VMMEM_CORRUPT, "%s", debugger->first_damage) : VMMEM_OK;
}

/* ---- Allocating and freeing ---- */

static void write_guards(struct debug_block *block) {
    memset(data_of(block) - block->front, GUARD_BYTE, block->front);
    memset(data_of(block) + block->node.nbytes, GUARD_BYTE, block->rear);
}

/* The block's first `kept` bytes are not new. */
static void write_patterns(struct layer *layer, struct debug_block *block, size_t kept, bool zero) {
    if (!zero && layer->allocator->backend->properties.host_can_fill)
        memset(data_of(block) + kept, FRESH_BYTE, block->node.nbytes - kept);
    write_guards(block);
}

static vmmem_status debug_alloc(struct layer *layer, struct request *request, void **ptr) {
    struct debugger *debugger = as_debugger(layer);
    vmmem_allocator *allocator = layer->allocator;
    struct debug_block *block = malloc(sizeof *block);
    if (!block)
        return VMMEM_OUT_OF_MEMORY;
    *block = (struct debug_block){
        .node.nbytes = request->nbytes,
        .front = debugger->guards ? request->alignment : 0,
        .rear = debugger->guards ? REAR_GUARD : 0,
    };
    describe_origin(block->origin, sizeof block->origin);
    bool zero = request->zero;
    void *padded;
    size_t max_nbytes = request->max_nbytes;
    request->nbytes = padded_size(block);
    request->max_nbytes += request->growable ? block->front + block->rear : 0;
    vmmem_status status = layer_call(layer->inner, alloc, request, &padded);
    request->nbytes = block->node.nbytes;
    request->max_nbytes = max_nbytes;
    if (status != VMMEM_OK) {
        free(block);
        return status;
    }
    block->node.start = (uintptr_t)padded + block->front;
    write_patterns(layer, block, 0, zero);

    allocator_lock(allocator);
    bool added = address_tree_add(&debugger->live, &block->node) == TREE_ADDED;
    if (added)
        count_alloc(&layer->stats, request->nbytes);
    allocator_unlock(allocator);
    if (!added) {
        layer_call(layer->inner, free, padded);
        free(block);
        return VMMEM_OUT_OF_MEMORY;
    }
    *ptr = data_of(block);
    return VMMEM_OK;
}

/* With the lock, which it releases for the call. */
static void free_to_inner(struct debugger *debugger, struct debug_block *block) {
    allocator_unlock(debugger->layer.allocator);
    layer_call(debugger->layer.inner, free, data_of(block) - block->front);
    free(block);
    allocator_lock(debugger->layer.allocator);
}

static void shrink_quarantine(struct debugger *debugger, size_t keep) {
    while (debugger->quarantined_bytes > keep) {
        struct debug_block *oldest =
            list_first(&debugger->quarantine, struct debug_block, node.link);
        list_remove(&oldest->node.link);
        debugger->quarantined_bytes -= padded_size(oldest);
        inspect(debugger, oldest, true);
        free_to_inner(debugger, oldest);
    }
}

static struct debug_block *block_at(struct debugger *debugger, const void *ptr) {
    struct tree_node *node = address_tree_find_start(&debugger->live, (uintptr_t)ptr);
    return node ? container_of(node, struct debug_block, node) : NULL;
}

static vmmem_status debug_free(struct layer *layer, void *ptr) {
    struct debugger *debugger = as_debugger(layer);
    vmmem_allocator *allocator = layer->allocator;
    allocator_lock(allocator);
    struct debug_block *block = block_at(debugger, ptr);
    if (!block) {
        allocator_unlock(allocator);
        return VMMEM_INVALID_POINTER;
    }
    address_tree_remove(&debugger->live, &block->node);
    count_free(&layer->stats, block->node.nbytes);
    vmmem_status status = inspect(debugger, block, false);
    if (debugger->guards) {
        memset(ptr, FREED_BYTE, block->node.nbytes);
        list_append(&debugger->quarantine, &block->node.link);
        debugger->quarantined_bytes += padded_size(block);
        /* The latest block stays whatever its size, unless nobody is left to release it. */
        size_t keep = max_size(QUARANTINE_BYTES, padded_size(block));
        shrink_quarantine(debugger, allocator->references ? keep : 0);
    } else {
        free_to_inner(debugger, block);
    }
    allocator_unlock(allocator);
    return status;
}

/* Moving the block gives it new guards, and puts the old address in the quarantine. */
static void *debug_resize(struct layer *layer, void *ptr, size_t nbytes) {
    (void)layer, (void)ptr, (void)nbytes;
    return NULL;
}

static vmmem_status debug_set_size(struct layer *layer, struct request *request, void *ptr) {
    struct debug_block *block = block_at(as_debugger(layer), ptr);
    size_t former = block->node.nbytes, nbytes = request->nbytes;
    inspect(as_debugger(layer), block, false); /* before the rear guard moves */
    request->nbytes += block->front + block->rear;
    vmmem_status status =
        layer_call(layer->inner, set_size, request, data_of(block) - block->front);
    request->nbytes = nbytes;
    TRY(status);
    block->node.nbytes = nbytes;
    count_resize(&layer->stats, former, nbytes);
    write_patterns(layer, block, min_size(former, nbytes), request->zero);
    return VMMEM_OK;
}

/* Sleep wipes the guards too. Damage that was done before is still found. */
static vmmem_status debug_sleep(struct layer *layer, bool keep) {
    struct debugger *debugger = as_debugger(layer);
    shrink_quarantine(debugger, 0);
    list_for_each(block, &debugger->live.nodes, struct debug_block, node.link) {
        inspect(debugger, block, false);
    }
    TRY(layer_call(layer->inner, sleep, keep));
    list_for_each(block, &debugger->live.nodes, struct debug_block, node.link) {
        write_guards(block);
    }
    return VMMEM_OK;
}

static vmmem_status debug_collect(struct layer *layer, enum collection collection) {
    if (collection == COLLECT_ALL) {
        allocator_lock(layer->allocator);
        shrink_quarantine(as_debugger(layer), 0);
        allocator_unlock(layer->allocator);
    }
    return VMMEM_OK;
}

void vmmem_debug_label(vmmem_allocator *allocator, const void *ptr, const char *origin) {
    struct layer *layer = allocator_find_layer(allocator, &debug_layer);
    if (!layer)
        return;
    allocator_lock(allocator);
    struct debug_block *block = block_at(as_debugger(layer), ptr);
    /* If the text is too long, its end is kept, since that has the file name and the line. */
    if (block)
        strcpy(block->origin, origin + saturating_sub(strlen(origin), ORIGIN_BYTES - 1));
    allocator_unlock(allocator);
}

/* ---- Reports ---- */

static bool debug_find(struct layer *layer, uintptr_t address, struct found_block *found) {
    struct found_block padded;
    if (!find_in_tree(&as_debugger(layer)->live, address, found))
        return false;
    if (layer_call(layer->inner, find, (uintptr_t)found->base, &padded) && padded.growable) {
        struct debug_block *block = block_at(as_debugger(layer), found->base);
        found->growable = true;
        found->zeroes_growth = padded.zeroes_growth;
        found->max_nbytes = padded.max_nbytes - block->front - block->rear;
    }
    return true;
}

static void debug_visit(struct layer *layer, block_visitor visit, void *context) {
    visit_tree(&as_debugger(layer)->live, visit, context);
}

static void debug_read_stats(struct layer *layer, vmmem_stats *stats) {
    copy_block_counts(stats, &layer->stats);
}

struct leak {
    const char *origin;
    size_t blocks, bytes;
};

static void debug_at_exit(struct layer *layer) {
    struct debugger *debugger = as_debugger(layer);
    if (!has_stderr())
        return;
    if (layer->allocator->backend->properties.readable_at_exit)
        debug_check(layer);
    struct leak leaks[LEAK_LINES + 1] = {[LEAK_LINES] = {.origin = "other places"}};
    list_for_each(block, &debugger->live.nodes, struct debug_block, node.link) {
        struct leak *leak = leaks;
        while (leak < leaks + LEAK_LINES && leak->origin &&
               strcmp(leak->origin, block->origin) != 0)
            leak++;
        leak->origin = leak->origin ? leak->origin : block->origin;
        leak->blocks++;
        leak->bytes += block->node.nbytes;
    }
    for (struct leak *leak = leaks; leak <= leaks + LEAK_LINES && leak->blocks; leak++)
        fprintf(stderr, "vmmem: leaked %zu bytes in %zu block(s) on %s, allocated at %s\n",
                leak->bytes, leak->blocks, device_name(layer->allocator->device).text,
                leak->origin);
}

const struct layer_ops debug_layer = {
    .size = sizeof(struct debugger),
    .init = debug_init,
    .alloc = debug_alloc,
    .free = debug_free,
    .resize = debug_resize,
    .set_size = debug_set_size,
    .sleep = debug_sleep,
    .find = debug_find,
    .visit = debug_visit,
    .read_stats = debug_read_stats,
    .check = debug_check,
    .at_exit = debug_at_exit,
    .collect = debug_collect,
};
