/* The naive allocator: an innermost layer that makes one backend call for each block, and keeps
 * nothing idle. */
#include "core/allocator.h"
#include "support/error.h"

struct naive {
    struct layer layer;
    struct address_tree live;
};

struct naive_block {
    struct tree_node node;
    struct chunk chunk;
    struct deferred_call disposal;
};

static struct address_tree *live_blocks(struct layer *layer) {
    return &container_of(layer, struct naive, layer)->live;
}

static bool naive_init(struct layer *layer) {
    ASSERT(!layer->inner);
    address_tree_init(live_blocks(layer));
    return true;
}

static bool within_limit(const struct layer *layer, size_t more) {
    return layer->stats.reserved_bytes + more <= layer->allocator->limit;
}

static void give_back(struct backend *backend, struct deferred_call *call) {
    struct naive_block *block = container_of(call, struct naive_block, disposal);
    backend_give_back(backend, &block->chunk);
    free(block);
}

/* Takes over the record, whether or not it succeeds. */
static vmmem_status enter_block(struct layer *layer, struct request *request,
                                struct naive_block *block) {
    ASSERT_LOCKED(layer->allocator);
    enum tree_result result = address_tree_add(live_blocks(layer), &block->node);
    if (result == TREE_OVERLAP) {
        void *raw = block->chunk.raw;
        free(block); /* Freeing the memory would take it from the block that has it. */
        return backend_fail_overlap(raw);
    }
    /* The limit may have been lowered while the lock was released. */
    request->over_limit = !within_limit(layer, request->nbytes);
    if (result == TREE_NO_MEMORY || request->over_limit) {
        if (result == TREE_ADDED)
            address_tree_remove(live_blocks(layer), &block->node);
        allocator_defer(layer->allocator, &block->disposal, give_back);
        return VMMEM_OUT_OF_MEMORY;
    }
    vmmem_stats *stats = &layer->stats;
    count_alloc(stats, request->nbytes);
    stats->backend_allocs++;
    stats->reserved_bytes += request->nbytes;
    stats->peak_reserved_bytes = max_size(stats->peak_reserved_bytes, stats->reserved_bytes);
    return VMMEM_OK;
}

static vmmem_status naive_alloc(struct layer *layer, struct request *request, void **ptr) {
    vmmem_allocator *allocator = layer->allocator;
    size_t nbytes = request->nbytes;
    struct naive_block *block = request->effort == EFFORT_WARM ? NULL : malloc(sizeof *block);
    if (!block)
        return VMMEM_OUT_OF_MEMORY;
    block->node.nbytes = nbytes;

    vmmem_status status = VMMEM_OUT_OF_MEMORY;
    allocator_lock(allocator);
    request->over_limit = !within_limit(layer, allocator->bytes_being_taken + nbytes);
    if (!request->over_limit) {
        allocator->bytes_being_taken += nbytes;
        allocator_unlock(allocator);
        status = backend_take(allocator->backend, footprint(nbytes), request->alignment,
                              request->stream, &block->chunk, &block->node.start);
        allocator_lock(allocator);
        allocator->bytes_being_taken -= nbytes;
    }
    /* The stream layer frees a block only after its work has ended, when its stream may be gone. */
    block->chunk.stream = allocator->tracks_streams ? NULL : request->stream;
    if (status != VMMEM_OK)
        free(block);
    else if ((status = enter_block(layer, request, block)) == VMMEM_OK)
        *ptr = (void *)block->node.start;
    allocator_unlock(allocator);
    return status;
}

static vmmem_status naive_free(struct layer *layer, void *ptr) {
    vmmem_allocator *allocator = layer->allocator;
    allocator_lock(allocator);
    struct tree_node *node = address_tree_find_start(live_blocks(layer), (uintptr_t)ptr);
    if (!node) {
        allocator_unlock(allocator);
        return VMMEM_INVALID_POINTER;
    }
    address_tree_remove(live_blocks(layer), node);
    count_free(&layer->stats, node->nbytes);
    layer->stats.reserved_bytes -= node->nbytes;
    allocator_defer(allocator, &container_of(node, struct naive_block, node)->disposal, give_back);
    allocator_unlock_or_dispose(allocator);
    return VMMEM_OK;
}

static bool naive_find(struct layer *layer, uintptr_t address, struct found_block *found) {
    return find_in_tree(live_blocks(layer), address, found);
}

static void naive_visit(struct layer *layer, block_visitor visit, void *context) {
    visit_tree(live_blocks(layer), visit, context);
}

static void naive_visit_extents(struct layer *layer, extent_visitor visit, void *context) {
    list_for_each(node, &live_blocks(layer)->nodes, struct tree_node, link) {
        visit(context, (vmmem_extent){.ptr = (void *)node->start, .nbytes = node->nbytes});
    }
}

static bool naive_wants_blocks_back(struct layer *layer) {
    (void)layer;
    return true;
}

static bool naive_find_chunk(struct layer *layer, uintptr_t address, struct chunk *chunk) {
    ASSERT_LOCKED(layer->allocator);
    struct tree_node *node = address_tree_find(live_blocks(layer), address);
    if (node)
        *chunk = container_of(node, struct naive_block, node)->chunk;
    return node;
}

static vmmem_status naive_check(struct layer *layer) {
    size_t blocks, bytes;
    const vmmem_stats *stats = &layer->stats;
    VERIFY(address_tree_count(live_blocks(layer), &blocks, &bytes));
    VERIFY(blocks == stats->allocs - stats->frees);
    VERIFY(bytes == stats->live_bytes && bytes == stats->reserved_bytes);
    VERIFY(bytes <= layer->allocator->limit && bytes <= stats->peak_reserved_bytes);
    return VMMEM_OK;
}

const struct layer_ops naive_layer = {
    .size = sizeof(struct naive),
    .init = naive_init,
    .alloc = naive_alloc,
    .free = naive_free,
    .find = naive_find,
    .visit = naive_visit,
    .visit_extents = naive_visit_extents,
    .wants_blocks_back = naive_wants_blocks_back,
    .find_chunk = naive_find_chunk,
    .check = naive_check,
};
