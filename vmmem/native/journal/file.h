/* A journal's file, while it is being written. It moves as it grows, so others keep offsets. */
#pragma once

#include "journal/format.h"
#include "support/os_mapped_file.h"

struct journal_file {
    struct mapped_file mapped;
    size_t bytes_since_shedding;
    int error; /* why it last failed to grow */
};

/* `path` is the journal's own, or NULL. Returns 0 or an errno. */
int journal_file_create(struct journal_file *file, const char *path);

/* Returns the offset of the room that follows the new chunk's header, or 0 if it cannot grow. */
size_t journal_file_add_chunk(struct journal_file *file, enum chunk_kind kind);

static inline void *journal_file_at(const struct journal_file *file, size_t offset) {
    ASSERT(offset < file->mapped.size);
    return file->mapped.data + offset;
}

static inline struct journal_header *journal_file_header(const struct journal_file *file) {
    return journal_file_at(file, 0);
}

/* Call this after writing, so that the file's pages do not pile up in the process's RSS. */
static inline void journal_file_wrote(struct journal_file *file, size_t nbytes) {
    if (unlikely((file->bytes_since_shedding += nbytes) > 4 * MIB)) {
        mapped_file_shed(&file->mapped);
        file->bytes_since_shedding = 0;
    }
}
