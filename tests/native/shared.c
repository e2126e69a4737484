/* Shared memory through vmmem.h, with each driver call failing in turn. If it is linked with the
 * library's own code and --wrap for the calls below, each of those fails in turn too. It prints how
 * many of them it made fail. */
#include <cuda.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "expect.h"

/* The simulated driver's controls. */
long cuSimFail(const char *name, long nth, long times, CUresult result);
long cuSimLive(int resource);
int cuSimTakeViolations(void);
enum { RESOURCES_BEFORE_EVENTS = 6 };

enum { SIZE = (2 << 20) + 100, THREADS = 3 };

static const vmmem_device GPU = {VMMEM_CUDA, 0};

/* ---- Failing the library's calls to the system ---- */

static _Thread_local long countdown;
static _Thread_local int injected_error;
static _Thread_local bool was_interrupted;

static bool fails(void) {
    if (countdown == 0 || --countdown > 0)
        return false;
    errno = injected_error;
    return true;
}

#define WRAP(result, name, failure, parameters, ...)                                               \
    __attribute__((weak)) result __real_##name parameters;                                         \
    result __wrap_##name parameters { return fails() ? failure : __real_##name(__VA_ARGS__); }

WRAP(void *, malloc, NULL, (size_t size), size)
WRAP(int, memfd_create, -1, (const char *name, unsigned flags), name, flags)
WRAP(int, fcntl, -1, (int file, int command, long argument), file, command, argument)
WRAP(int, fstat, -1, (int file, struct stat *status), file, status)
WRAP(void *, mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int file, off_t from),
     at, size, access, flags, file, from)

/* A signal also interrupts every other call of this one. */
__attribute__((weak)) int __real_fallocate(int file, int mode, off_t from, off_t size);
int __wrap_fallocate(int file, int mode, off_t from, off_t size) {
    errno = EINTR;
    return (was_interrupted ^= true) || fails() ? -1 : __real_fallocate(file, mode, from, size);
}

/* ---- What the process holds ---- */

static long count_descriptors(void) {
    long count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static long count_resources(void) {
    long count = count_descriptors();
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "/memfd:") != NULL;
    fclose(maps);
    for (int resource = 0; resource < RESOURCES_BEFORE_EVENTS; resource++)
        count += cuSimLive(resource);
    return count;
}

/* ---- Contracts ---- */

static void copy_last_byte(vmmem_block *block, char *byte, bool write) {
    char *last = (char *)vmmem_block_data(block) + SIZE - 1;
    if (vmmem_block_device(block).type == VMMEM_CPU) {
        *(write ? last : byte) = *(write ? byte : last);
        return;
    }
    OK(write ? vmmem_cuda_copy(GPU, last, CPU, byte, 1, 0, NULL)
             : vmmem_cuda_copy(CPU, byte, GPU, last, 1, 0, NULL));
    OK(vmmem_cuda_stream_synchronize(0, NULL));
}

static void *share_and_outlive_the_creator(void *device) {
    vmmem_shared made, opened;
    vmmem_block *first, *second;
    char byte = 1;
    OK(vmmem_shared_create(*(vmmem_device *)device, SIZE, &made, &first));
    opened = made;
    OK(vmmem_shared_open(&opened, &second));
    EXPECT(opened.descriptor != made.descriptor && vmmem_block_size(second) == SIZE);
    EXPECT(fcntl(made.descriptor, F_GETFD, 0) & fcntl(opened.descriptor, F_GETFD, 0) & FD_CLOEXEC);
    copy_last_byte(second, &byte, false);
    EXPECT(byte == 0);
    copy_last_byte(first, &(char){42}, true);
    vmmem_block_unref(first);
    copy_last_byte(second, &byte, false);
    EXPECT(byte == 42);
    vmmem_block_unref(second);
    return NULL;
}

static void share_on_several_threads(vmmem_device device) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        EXPECT(pthread_create(&threads[index], NULL, share_and_outlive_the_creator, &device) == 0);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
}

static void expect_refusal(vmmem_shared shared, vmmem_status expected) {
    vmmem_block *block = NULL;
    EXPECT(vmmem_shared_open(&shared, &block) == expected && !block);
}

static void refuse_bad_input(void) {
    vmmem_shared shared;
    vmmem_block *block;
    vmmem_device pinned = {VMMEM_PINNED, 0}, second_cpu = {VMMEM_CPU, 1};
    EXPECT(vmmem_shared_create(pinned, 1, &shared, &block) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_shared_create(second_cpu, 1, &shared, &block) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_shared_create(CPU, SIZE_MAX, &shared, &block) == VMMEM_OUT_OF_MEMORY);

    OK(vmmem_shared_create(CPU, SIZE, &shared, &block));
    int unsealed = memfd_create("unsealed", 0);
    EXPECT(ftruncate(unsealed, getpagesize()) == 0);
    expect_refusal((vmmem_shared){1, VMMEM_CPU, unsealed, {0}}, VMMEM_INVALID_ARGUMENT);
    close(unsealed);
    expect_refusal((vmmem_shared){1, VMMEM_CPU, unsealed, {0}}, VMMEM_INVALID_ARGUMENT);
    expect_refusal((vmmem_shared){1, VMMEM_CUDA, -1, {0}}, VMMEM_INVALID_ARGUMENT);
    int real = shared.descriptor;
    expect_refusal((vmmem_shared){2 * SIZE, VMMEM_CPU, real, {0}}, VMMEM_INVALID_ARGUMENT);
    expect_refusal((vmmem_shared){SIZE_MAX, VMMEM_CPU, real, {0}}, VMMEM_INVALID_ARGUMENT);
    expect_refusal((vmmem_shared){SIZE, VMMEM_CUDA, real, "no such device"}, VMMEM_DEVICE_ERROR);
    vmmem_block_unref(block);
}

/* ---- Failures ---- */

static vmmem_status create_open_and_drop(vmmem_device device) {
    vmmem_shared shared;
    vmmem_block *first = NULL, *second = NULL;
    vmmem_clear_error();
    vmmem_status status = vmmem_shared_create(device, SIZE, &shared, &first);
    if (status == VMMEM_OK)
        status = vmmem_shared_open(&shared, &second);
    EXPECT(status == VMMEM_OK ? second != NULL : !second && *vmmem_last_error());
    vmmem_block_unref(second);
    vmmem_block_unref(first);
    return status;
}

static long fail_each_driver_call(CUresult result) {
    for (long nth = 1, refusals = 0, before = count_resources();; nth++) {
        cuSimFail("", nth, 1, result);
        refusals += create_open_and_drop(GPU) != VMMEM_OK;
        bool reached = cuSimFail("", 0, 0, 0) == 0;
        EXPECT(count_resources() == before && cuSimTakeViolations() == 0);
        if (!reached)
            return refusals;
    }
}

static long fail_each_system_call(vmmem_device device, int error) {
    for (long nth = 1, before = count_resources();; nth++) {
        countdown = nth;
        injected_error = error;
        vmmem_status status = create_open_and_drop(device);
        bool reached = countdown == 0;
        countdown = 0;
        EXPECT(count_resources() == before && (status != VMMEM_OK) == reached);
        if (!reached)
            return nth - 1;
    }
}

int main(void) {
    long before = count_resources(), failed = 0;
    share_on_several_threads(CPU);
    share_on_several_threads(GPU);
    refuse_bad_input();
    EXPECT(count_resources() == before);

    EXPECT(fail_each_driver_call(CUDA_ERROR_UNKNOWN) >= 20);
    EXPECT(fail_each_driver_call(CUDA_ERROR_OUT_OF_MEMORY) >= 20);
    for (const int *error = (int[]){ENOMEM, EMFILE, 0}; *error; error++)
        failed += fail_each_system_call(CPU, *error) + fail_each_system_call(GPU, *error);
    return printf("%ld\n", failed) < 0;
}
