/* Device memory that another process may map is kept in a file with no name. */
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

uint8_t *map_file(int file, size_t size) {
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return checked(bytes == MAP_FAILED ? NULL : bytes);
}

/* Pages that were never written are skipped, so that they still take no memory. */
static void copy_written_pages(uint8_t *to, const uint8_t *from, size_t size) {
    static const uint8_t unwritten[HOST_PAGE];
    for (size_t done = 0; done < size; done += HOST_PAGE) {
        size_t length = size - done < HOST_PAGE ? size - done : HOST_PAGE;
        if (memcmp(from + done, unwritten, length) != 0)
            memcpy(to + done, from + done, length);
    }
}

int move_to_file(struct physical *physical, size_t spare) {
    int file = memfd_create("simulated device memory", MFD_CLOEXEC);
    if (file < 0)
        return -1;
    if (ftruncate(file, (off_t)(physical->size + spare)) != 0) {
        close(file);
        return -1;
    }
    uint8_t *bytes = map_file(file, physical->size);
    copy_written_pages(bytes, physical->bytes, physical->size);
    munmap(physical->bytes, physical->size);
    physical->bytes = bytes;
    return file;
}
