/* A journal keeps the blocks of one allocator in a file as the program runs: those that are live,
 * those that were live at the peak, and the latest to be freed. The caller does the locking. */
#pragma once

#include "journal/texts.h"

struct journal_settings {
    size_t max_bytes; /* for the ring */
    size_t usual_alignment;
    bool stacks;
};

/* Entries that are in no hash table, linked through their nodes. */
struct entry_list {
    struct hash_node *first, *last;
};

struct journal {
    struct journal_settings settings;
    struct journal_file file;
    struct journal_texts texts;
    uint64_t clock_offset; /* from the monotonic clock to the wall clock, in microseconds */
    uint64_t blocks_allocated;
    size_t live_bytes, peak_bytes;

    /* Each record of the table has an entry, which is in one of these three. */
    struct hash_table live;
    struct entry_list at_peak; /* freed since the peak, at which they were live */
    struct entry_list spare;
    struct entry_group *groups;

    /* Offsets of the first record in the ring's first chunk, and in the one being written. */
    size_t ring_start, ring_chunk;
    size_t ring_index, ring_capacity;
};

/* `journal` must be zeros. `path` is borrowed, and may be NULL. Returns 0 or an errno. */
int journal_open(struct journal *journal, struct journal_settings settings, const char *path);

/* Leaves zeros, and the file as it is. */
void journal_close(struct journal *journal);

void journal_mark_ended(struct journal *journal);

void journal_note_alloc(struct journal *journal, const void *ptr, size_t nbytes, size_t alignment);

/* An address that is not a live block's is ignored. */
void journal_note_free(struct journal *journal, const void *ptr);

/* A live block's label, and the frame that it is put down to. Either may be NULL. */
struct block_origin {
    const char *label;
    const struct known_text *holder;
};

struct block_origin journal_find_origin(const struct journal *journal, const void *ptr);
