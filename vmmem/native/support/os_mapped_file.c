#include "support/os_mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/os.h"

/* Far above the numbers that a program's own files get first. */
enum { LOWEST_DESCRIPTOR = 100 };

/* ---- Going unnoticed by the program ---- */

struct thread_state {
    int error, cancellation;
};

static struct thread_state save_thread_state(void) {
    struct thread_state state = {.error = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state.cancellation);
    return state;
}

static void restore_thread_state(const struct thread_state *state) {
    pthread_setcancelstate(state->cancellation, NULL);
    errno = state->error;
}

/* Until the function returns, the thread cannot be cancelled. Its errno is then put back. */
#define KEEP_THREAD_STATE()                                                                        \
    __attribute__((cleanup(restore_thread_state), unused)) struct thread_state kept =              \
        save_thread_state()

static int copy_out_of_the_way(int descriptor) {
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR);
    return copy < 0 ? fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : copy;
}

/* A write beyond `ulimit -f` would kill the process. */
static bool is_too_large(size_t size) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur;
}

/* ---- Opening ---- */

static bool leads_to(int descriptor, const struct mapped_file *file) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && status.st_dev == file->device &&
           status.st_ino == file->inode;
}

static int open_existing(const char *path, int access) {
    return open(path, access | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
}

static bool may_replace(const char *path, const char *signature) {
    char start[32];
    size_t length = strlen(signature);
    ASSERT(length <= sizeof start);
    struct stat status;
    if (lstat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    int descriptor = open_existing(path, O_RDONLY);
    bool is_signed = descriptor >= 0 && read(descriptor, start, length) == (ssize_t)length &&
                     memcmp(start, signature, length) == 0;
    close(descriptor);
    return is_signed || !status.st_size;
}

/* An earlier file is unlinked and not emptied, because another process may still have it mapped. */
static int create_named(const char *path, const char *signature) {
    if (may_replace(path, signature))
        unlink(path);
    return open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

static int create_unnamed(void) {
    const char *folder = getenv("TMPDIR");
    int descriptor =
        open(folder && *folder ? folder : "/tmp", O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
    return descriptor < 0 ? memfd_create("vmmem-journal", MFD_CLOEXEC) : descriptor;
}

int mapped_file_create(struct mapped_file *file, const char *path, const char *signature) {
    KEEP_THREAD_STATE();
    *file = (struct mapped_file){.path = path, .descriptor = -1};
    int opened = path ? create_named(path, signature) : create_unnamed();
    if (opened < 0)
        return errno;
    struct stat status;
    fstat(opened, &status);
    file->device = status.st_dev;
    file->inode = status.st_ino;
    int error = (file->descriptor = copy_out_of_the_way(opened)) < 0 ? errno : 0;
    close(opened);
    return error;
}

int mapped_file_copy_descriptor(const struct mapped_file *file, int *copy) {
    KEEP_THREAD_STATE();
    if (leads_to(file->descriptor, file))
        return (*copy = copy_out_of_the_way(file->descriptor)) < 0 ? errno : 0;
    int opened = file->path ? open_existing(file->path, O_RDWR) : -1;
    *copy = leads_to(opened, file) ? copy_out_of_the_way(opened) : -1;
    close(opened);
    return *copy < 0 ? EBADF : 0;
}

void mapped_file_close(struct mapped_file *file) {
    KEEP_THREAD_STATE();
    if (file->data)
        munmap(file->data, file->size);
    if (leads_to(file->descriptor, file))
        close(file->descriptor);
    *file = (struct mapped_file){.descriptor = -1};
}

/* ---- Writing ---- */

/* Storing into a hole of a full disk would kill the process, so the zeros are really written. */
static int write_zeros(int descriptor, size_t start, size_t end) {
    static char zeros[64 * KIB];
    while (start < end) {
        ssize_t written =
            pwrite(descriptor, zeros, min_size(sizeof zeros, end - start), (off_t)start);
        if (written < 0 && errno != EINTR)
            return errno;
        start += written < 0 ? 0 : (size_t)written;
    }
    return 0;
}

int mapped_file_grow(struct mapped_file *file, size_t nbytes) {
    KEEP_THREAD_STATE();
    size_t size = file->size + nbytes;
    int error = is_too_large(size) ? EFBIG : 0;
    if (!error && !leads_to(file->descriptor, file))
        error = mapped_file_copy_descriptor(file, &file->descriptor);
    if (error || (error = write_zeros(file->descriptor, file->size, size)))
        return error;
    void *data = file->data ? mremap(file->data, file->size, size, MREMAP_MAYMOVE)
                            : os_map_unseen(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED,
                                            file->descriptor);
    if (data == MAP_FAILED)
        return errno;
    file->data = data;
    file->size = size;
    return 0;
}

void mapped_file_shed(const struct mapped_file *file) {
    KEEP_THREAD_STATE();
    madvise(file->data, file->size, MADV_DONTNEED);
}

int os_write_new_file(const char *path, const char *text) {
    KEEP_THREAD_STATE();
    if (is_too_large(strlen(text)))
        return EFBIG;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int error = descriptor < 0 || write(descriptor, text, strlen(text)) < 0 ? errno : 0;
    close(descriptor);
    return error;
}
