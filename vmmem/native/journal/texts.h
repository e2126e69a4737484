/* Puts the calling thread's label and stack into a journal, unless they are there already. */
#pragma once

#include "journal/file.h"
#include "support/hash_table.h"

/* Python's own limit on recursion is 1,000. A deeper stack loses its outermost frames. */
enum { DEEPEST_STACK = 1024 };

enum { RECENT_LABELS = 1024 };

/* A frame or a stack that is in the file. The node's key is its fingerprint. */
struct known_text {
    struct hash_node node;
    uint32_t number;
    struct known_text *holder;      /* in a stack: the frame that its blocks are put down to */
    size_t live_bytes, live_blocks; /* in a frame: the blocks that are put down to it */
};

/* It starts as zeros. */
struct journal_texts {
    size_t next, end; /* the room that is left in the latest chunk */
    size_t label_bytes, stack_bytes;
    struct hash_table frames, stacks;
    /* A server may have a label for each request, so only some labels are remembered. */
    struct recent_label {
        uint64_t fingerprint;
        uint32_t number;
    } recent_labels[RECENT_LABELS];
    uint32_t frame_numbers[DEEPEST_STACK];
};

/* Both return nothing if the thread has none, or if there is no more room for texts of the kind. */
uint32_t journal_store_label(struct journal_texts *texts, struct journal_file *file,
                             size_t most_bytes);
struct known_text *journal_store_stack(struct journal_texts *texts, struct journal_file *file);

const char *journal_label_text(const struct journal_file *file, uint32_t number);
void journal_describe_frame(const struct journal_file *file, const struct known_text *frame,
                            char *text, size_t size);

void journal_texts_destroy(struct journal_texts *texts);
