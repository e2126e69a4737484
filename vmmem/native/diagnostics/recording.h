/* The recording layer tells its listeners of each allocation and free. */
#pragma once

#include "core/allocator.h"

/* What a summary shows of a label, so that it fits VMMEM_SUMMARY_BYTES. */
enum { LABEL_BYTES_SHOWN = 80 };

struct listener {
    struct link link;
    struct layer *layer;
    const struct listener_ops *ops;
};

/* These are called with the allocator's lock. */
struct listener_ops {
    /* An alignment of 0 marks a free. */
    void (*hear)(struct listener *, const void *ptr, size_t nbytes, size_t alignment);
    /* These two are the layer's operations of the same names. The second may be NULL. */
    bool (*describe_block)(struct listener *, const void *ptr, char *text, size_t size);
    bool (*visit_holders)(struct listener *, holder_visitor, void *context);
};

/* A listener has a reference to its allocator. */
void listener_start(struct listener *listener, const struct listener_ops *ops,
                    vmmem_allocator *allocator);
void listener_end(struct listener *listener);

/* The least `max_bytes` of any recording is the size of one event. */
vmmem_status check_max_bytes(size_t max_bytes);
