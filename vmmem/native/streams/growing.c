/* Changing the size of a growable block.
 *
 * Work that is already queued may use the pages that a block gives up as it shrinks. So the inner
 * layer is not told at once. The part that was cut off is a *tail*, which is freed as if it were a
 * block with the same streams. When the last tail has finished waiting, the inner layer's block
 * shrinks to whatever the size is by then. A block that grows back meanwhile still has its pages.
 */
#include "streams/stream_layer.h"
#include "support/error.h"

static void set_sizes(struct stream_layer *self, struct tracked_block *block, size_t nbytes,
                      size_t inner_nbytes) {
    ASSERT(block->growable && nbytes <= inner_nbytes);
    vmmem_stats *stats = &self->layer.stats;
    stats->pending_bytes += (inner_nbytes - nbytes) - (block->inner_nbytes - block->nbytes);
    count_resize(stats, block->nbytes, nbytes);
    block->nbytes = nbytes;
    block->inner_nbytes = inner_nbytes;
}

void shrink_inner_block(struct stream_layer *self, struct tracked_block *block) {
    ASSERT(!block->tails);
    vmmem_status status =
        layer_call(self->layer.inner, set_size, &(struct request){.nbytes = block->nbytes},
                   (void *)block->by_start.key);
    ASSERT(status == VMMEM_OK);
    set_sizes(self, block, block->nbytes, block->nbytes);
}

/* NULL if there is no memory. */
static struct tracked_block *make_tail(struct stream_layer *self, struct tracked_block *block) {
    struct tracked_block *tail = calloc(1, sizeof *tail);
    if (!tail)
        return NULL;
    list_init(&tail->uses);
    bool complete = true;
    list_for_each(use, &block->uses, struct use, link) {
        complete = complete && add_use(tail, use->state, &use->stream);
    }
    if (!complete) {
        list_for_each(use, &tail->uses, struct use, link) {
            remove_use(self, use);
        }
        free(tail);
        return NULL;
    }
    tail->cut_from = block;
    block->tails++;
    return tail;
}

static vmmem_status shrink(struct stream_layer *self, struct tracked_block *block, size_t nbytes) {
    vmmem_allocator *allocator = self->layer.allocator;
    size_t page = allocator->backend->page_size;
    size_t given_up = align_up(block->nbytes, page) - align_up(nbytes, page);
    struct tracked_block *tail = NULL;
    if (given_up && !(tail = make_tail(self, block)))
        return VMMEM_OUT_OF_MEMORY;
    set_sizes(self, block, nbytes, block->inner_nbytes);
    if (tail) {
        allocator_note_freed(allocator, given_up);
        free_tracked_block(self, tail);
        if (layer_call(self->layer.inner, wants_blocks_back))
            collect_some(self, NULL);
    } else if (!block->tails) {
        shrink_inner_block(self, block);
    }
    return VMMEM_OK;
}

static vmmem_status grow(struct stream_layer *self, struct request *request,
                         struct tracked_block *block) {
    void *ptr = (void *)block->by_start.key;
    if (request->nbytes > block->inner_nbytes)
        TRY(ask_inner_for_memory(self, request, NULL, &ptr));
    set_sizes(self, block, request->nbytes, max_size(request->nbytes, block->inner_nbytes));
    return VMMEM_OK;
}

vmmem_status streams_set_size(struct layer *layer, struct request *request, void *ptr) {
    struct stream_layer *self = as_stream_layer(layer);
    ASSERT_LOCKED(layer->allocator);
    struct tracked_block *block = live_block_at(self, (uintptr_t)ptr);
    ASSERT(block && block->growable && request->resizes);
    request->last_effort_may_help = true;
    self->calls_begun++;
    vmmem_status status = request->nbytes > block->nbytes ? grow(self, request, block)
                                                          : shrink(self, block, request->nbytes);
    self->calls_ended++;
    return status;
}
