/* A former default is freed with its last reference, even while other threads use the default. */
#include <pthread.h>
#include <stdatomic.h>

#include "expect.h"

enum { REPLACEMENTS = 500 };

static atomic_int destroyed;
static atomic_bool finished;

static vmmem_status take(void *context, vmmem_device device, size_t nbytes, size_t alignment,
                         void *stream, void **ptr) {
    (void)context, (void)device, (void)stream;
    return posix_memalign(ptr, alignment, nbytes) ? VMMEM_OUT_OF_MEMORY : VMMEM_OK;
}

static void give(void *context, vmmem_device device, void *ptr, size_t nbytes, void *stream) {
    (void)context, (void)device, (void)nbytes, (void)stream;
    free(ptr);
}

static void destroy(void *context) {
    (void)context;
    destroyed++;
}

static void *use_the_default(void *unused) {
    for (size_t round = 0; !finished; round++) {
        vmmem_allocator *allocator;
        char *ptr = vmmem_raw_alloc(VMMEM_CPU, 0, round % 2 ? 100 : 100000, 64, NULL);
        EXPECT(ptr);
        *ptr = 1;
        OK(vmmem_manager_get(CPU, VMMEM_DEFAULT, &allocator));
        vmmem_allocator_unref(allocator);
        if (round % 64 == 0)
            vmmem_raw_release(VMMEM_CPU, 0);
        vmmem_raw_free(ptr);
        EXPECT(vmmem_last_status() == VMMEM_OK);
    }
    return unused;
}

static void make_default(vmmem_allocator *allocator) {
    OK(vmmem_manager_set_default(allocator));
    vmmem_allocator_unref(allocator);
}

int main(void) {
    vmmem_backend table = {
        .version = VMMEM_BACKEND_VERSION, .alloc = take, .free = give, .destroy = destroy};
    vmmem_allocator *allocator;
    pthread_t threads[3];
    for (int index = 0; index < 3; index++)
        EXPECT(pthread_create(&threads[index], NULL, use_the_default, NULL) == 0);
    for (int round = 0; round < REPLACEMENTS; round++) {
        OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &allocator)); /* this one has thread caches */
        make_default(allocator);
        vmmem_raw_free(vmmem_raw_alloc(VMMEM_CPU, 0, 100, 64, NULL));
        vmmem_allocator_type type = round % 2 ? VMMEM_NAIVE : VMMEM_POOLED;
        OK(vmmem_allocator_create_with_backend(CPU, type, &table, &allocator));
        make_default(allocator);
    }
    OK(vmmem_manager_get_or_create(CPU, VMMEM_POOLED, &allocator));
    make_default(allocator);
    finished = true;
    for (int index = 0; index < 3; index++)
        pthread_join(threads[index], NULL);
    EXPECT(destroyed == REPLACEMENTS);
    return 0;
}
