#include "support/os_shared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/os.h"

/* A signal undoes the whole of the fallocate that it interrupts, so each call is kept short. */
#define FILL_STEP (2 * MIB)
/* Other processes may be filling the machine too, so its state is read again after this much. */
#define HEADROOM_STEP (64 * MIB)

/* Touching a page beyond the end of a file that has shrunk would kill the process. */
enum { FIXED_SIZE = F_SEAL_SHRINK | F_SEAL_GROW };

/* Nothing bounds such a file. If its pages came only as they were written, a lack of memory would
 * show as a kill, in whichever process was writing. */
static int fill(int descriptor, size_t size) {
    for (size_t done = 0; done < size; done += FILL_STEP) {
        if (is_aligned(done, HEADROOM_STEP) && size - done > os_headroom().spare)
            return ENOMEM;
        while (fallocate(descriptor, 0, (off_t)done, (off_t)min_size(FILL_STEP, size - done)) != 0)
            if (errno != EINTR)
                return errno == ENOSPC ? ENOMEM : errno;
    }
    return 0;
}

int os_create_memory_file(size_t size, int *descriptor) {
    ASSERT(size && is_aligned(size, os_page_size()));
    int file = memfd_create("vmmem-shared", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return errno;
    int error = fill(file, size);
    if (!error && fcntl(file, F_ADD_SEALS, FIXED_SIZE | F_SEAL_SEAL) != 0)
        error = errno;
    if (error)
        close(file);
    else
        *descriptor = file;
    return error;
}

int os_map_memory_file(int descriptor, size_t size, void **data) {
    struct stat status;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || fstat(descriptor, &status) != 0)
        return errno;
    if ((seals & FIXED_SIZE) != FIXED_SIZE || (size_t)status.st_size != size)
        return EINVAL;
    *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return *data == MAP_FAILED ? errno : 0;
}

int os_copy_descriptor(int descriptor, int *copy) {
    *copy = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    return *copy < 0 ? errno : 0;
}

void os_close_descriptor(int descriptor) { close(descriptor); }
