#include "journal/file.h"

int journal_file_create(struct journal_file *file, const char *path) {
    *file = (struct journal_file){0};
    int error = mapped_file_create(&file->mapped, path, JOURNAL_SIGNATURE);
    if (!error && !(error = mapped_file_grow(&file->mapped, JOURNAL_HEADER_BYTES)))
        *journal_file_header(file) =
            (struct journal_header){.signature = JOURNAL_SIGNATURE, .version = JOURNAL_VERSION};
    else
        mapped_file_close(&file->mapped);
    return error;
}

size_t journal_file_add_chunk(struct journal_file *file, enum chunk_kind kind) {
    ASSERT(file->mapped.data);
    size_t offset = file->mapped.size;
    if ((file->error = mapped_file_grow(&file->mapped, CHUNK_BYTES)))
        return 0;
    *(struct chunk_header *)journal_file_at(file, offset) = (struct chunk_header){.kind = kind};
    return offset + CHUNK_HEADER_BYTES;
}
