/* The contracts of vmmem.h. */
#include <string.h>

#include "expect.h"

static const size_t SIZES[] = {0, 100, 5000, 100 << 10, 40 << 20};

static void raw_calls(void) {
    vmmem_allocator *pool;
    EXPECT(vmmem_manager_get(CPU, VMMEM_DEFAULT, &pool) == VMMEM_NOT_FOUND);
    EXPECT(vmmem_raw_release(VMMEM_CPU, 0) == 0);
    char *ptr = vmmem_raw_alloc(VMMEM_CPU, 0, 1000, 256, NULL);
    OK(vmmem_manager_get(CPU, VMMEM_POOLED, &pool));
    EXPECT((size_t)ptr % 256 == 0 && vmmem_allocator_owns(pool, ptr));
    OK(vmmem_raw_record_stream(ptr + 10, NULL));
    EXPECT(vmmem_raw_record_stream(ptr, ptr) == VMMEM_INVALID_ARGUMENT);
    vmmem_raw_free(ptr);
    vmmem_raw_free(NULL);
    EXPECT(vmmem_raw_record_stream(ptr, NULL) == VMMEM_INVALID_POINTER);
    EXPECT(vmmem_raw_release(VMMEM_CPU, 0) == 2 << 20);

    EXPECT(!vmmem_raw_alloc(99, 0, 8, 64, NULL) && vmmem_last_status() == VMMEM_DEVICE_ERROR);
    EXPECT(!vmmem_raw_alloc(VMMEM_CPU, 0, 8, 24, NULL) && strstr(vmmem_last_error(), "24"));
    EXPECT(!vmmem_raw_alloc(VMMEM_CPU, 0, SIZE_MAX, 64, NULL));
    EXPECT(vmmem_last_status() == VMMEM_OUT_OF_MEMORY);
    vmmem_allocator_unref(pool);
}

static void expect_refused(vmmem_allocator *allocator, void *ptr) {
    EXPECT(vmmem_free(allocator, ptr) == VMMEM_INVALID_POINTER);
    vmmem_clear_error();
    vmmem_raw_free(ptr);
    EXPECT(vmmem_last_status() == VMMEM_INVALID_POINTER);
    OK(vmmem_allocator_check(allocator));
}

static void misuse(vmmem_allocator_type type, size_t size) {
    vmmem_allocator *allocator, *other;
    OK(vmmem_allocator_create(CPU, type, &allocator));
    OK(vmmem_allocator_create(CPU, type, &other));
    void *ptr, *neighbour;
    OK(vmmem_alloc(allocator, size, 64, 0, NULL, &ptr));
    OK(vmmem_alloc(allocator, size, 64, 0, NULL, &neighbour));

    EXPECT(vmmem_free(other, ptr) == VMMEM_INVALID_POINTER);
    expect_refused(allocator, (char *)ptr + 1);
    expect_refused(allocator, (char *)ptr + (size / 2 | 8));
    expect_refused(allocator, &size);
    expect_refused(allocator, (void *)-64);
    vmmem_raw_free(ptr);
    expect_refused(allocator, ptr);
    EXPECT(stats_of(allocator).live_blocks == 1);

    OK(vmmem_free(allocator, neighbour));
    vmmem_allocator_unref(allocator);
    vmmem_allocator_unref(other);
}

static void reallocation(vmmem_allocator_type type, size_t from, size_t to) {
    vmmem_allocator *allocator;
    void *ptr, *resized;
    OK(vmmem_allocator_create(CPU, type, &allocator));
    OK(vmmem_realloc(allocator, NULL, from, &ptr));
    memset(ptr, 7, from);
    EXPECT(vmmem_realloc(allocator, (char *)ptr + 1, to, &resized) == VMMEM_INVALID_POINTER);
    EXPECT(vmmem_realloc(allocator, ptr, SIZE_MAX, &resized) == VMMEM_OUT_OF_MEMORY);
    OK(vmmem_realloc(allocator, ptr, to, &resized));
    for (size_t index = 0; index < from && index < to; index += 61)
        EXPECT(((char *)resized)[index] == 7);
    memset(resized, 8, to);
    EXPECT(stats_of(allocator).live_bytes == to && stats_of(allocator).live_blocks == 1);
    OK(vmmem_allocator_check(allocator));
    OK(vmmem_free(allocator, resized));
    vmmem_allocator_unref(allocator);
}

static void a_pool_resizes_in_place(void) {
    vmmem_allocator *pool;
    void *ptr, *resized;
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &pool));
    OK(vmmem_allocator_set_limit(pool, 64 << 20));
    OK(vmmem_realloc(pool, NULL, 40 << 20, &ptr));
    OK(vmmem_realloc(pool, ptr, 60 << 20, &resized));
    EXPECT(resized == ptr);
    EXPECT(vmmem_realloc(pool, ptr, 65 << 20, &resized) == VMMEM_OUT_OF_MEMORY);
    OK(vmmem_realloc(pool, ptr, 3 << 20, &resized));
    vmmem_allocator_resize_cache(pool, 0);
    EXPECT(resized == ptr && stats_of(pool).reserved_bytes == 4 << 20);
    OK(vmmem_allocator_check(pool));
    OK(vmmem_free(pool, ptr));
    vmmem_allocator_unref(pool);
}

static void count_call(void *calls, void *data) { *(int *)calls += data == calls; }

static void blocks(vmmem_allocator_type type, size_t size) {
    vmmem_allocator *allocator;
    vmmem_block *block;
    void *ptr;
    OK(vmmem_allocator_create(CPU, type, &allocator));
    OK(vmmem_block_alloc(allocator, size, 64, VMMEM_ZERO, NULL, &block));
    vmmem_block_ref(block);
    EXPECT(vmmem_block_use_count(block) == 2 && vmmem_block_allocator(block) == allocator);
    EXPECT(vmmem_block_detach(block, &ptr) == VMMEM_INVALID_ARGUMENT);
    vmmem_block_unref(block);
    OK(vmmem_block_detach(block, &ptr));
    EXPECT(vmmem_block_adopt(allocator, (char *)ptr + 1, &block) == VMMEM_INVALID_POINTER);
    OK(vmmem_block_adopt(allocator, ptr, &block));
    EXPECT(vmmem_block_size(block) == size && vmmem_block_data(block) == ptr);

    vmmem_allocator_unref(allocator);
    memset(ptr, 1, size);
    vmmem_block_unref(block);
    EXPECT(vmmem_raw_record_stream(ptr, NULL) == VMMEM_INVALID_POINTER);

    int calls = 0;
    OK(vmmem_block_wrap(CPU, &calls, sizeof calls, count_call, &calls, &block));
    EXPECT(vmmem_block_detach(block, &ptr) == VMMEM_INVALID_ARGUMENT && calls == 0);
    vmmem_block_unref(block);
    EXPECT(calls == 1);
}

static void growable_blocks(void) {
    vmmem_allocator *pool;
    vmmem_block *block;
    void *ptr, *fixed;
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &pool));
    OK(vmmem_alloc(pool, 1 << 20, 64, 0, NULL, &fixed));
    EXPECT(vmmem_resize(pool, fixed, 1) == VMMEM_INVALID_ARGUMENT);
    OK(vmmem_alloc_growable(pool, 0, 1 << 30, 64, VMMEM_ZERO, NULL, &ptr));
    EXPECT(vmmem_owner_of(ptr) == pool);
    for (size_t index = 1, had = 0; index < sizeof SIZES / sizeof *SIZES; had = SIZES[index++]) {
        OK(vmmem_resize(pool, ptr, SIZES[index]));
        EXPECT(((char *)ptr)[had] == 0 && (!had || ((char *)ptr)[had - 1] == 7));
        memset(ptr, 7, SIZES[index]);
        EXPECT(vmmem_allocator_base_ptr(pool, (char *)ptr + SIZES[index] - 1) == ptr);
    }
    EXPECT(vmmem_resize(pool, (char *)ptr + 64, 1) == VMMEM_INVALID_POINTER);

    OK(vmmem_block_adopt(pool, ptr, &block));
    vmmem_block_ref(block);
    EXPECT(vmmem_block_resize(block, 9) == VMMEM_INVALID_ARGUMENT);
    vmmem_block_unref(block);
    OK(vmmem_block_resize(block, 9));
    EXPECT(vmmem_block_size(block) == 9 && vmmem_block_max_size(block) == 1 << 30);
    OK(vmmem_block_detach(block, &ptr));
    OK(vmmem_realloc(pool, ptr, 1 << 20, &ptr)); /* which gives an ordinary block */
    EXPECT(((char *)ptr)[8] == 7 && vmmem_resize(pool, ptr, 1) == VMMEM_INVALID_ARGUMENT);
    OK(vmmem_allocator_check(pool));
    OK(vmmem_free(pool, ptr));
    OK(vmmem_free(pool, fixed));
    vmmem_allocator_unref(pool);
}

static bool free_the_victim(void *context, vmmem_allocator *allocator, size_t nbytes) {
    void **victim = context, *ptr;
    EXPECT(vmmem_alloc(allocator, nbytes, 64, 0, NULL, &ptr) == VMMEM_OUT_OF_MEMORY);
    bool had_one = *victim;
    OK(vmmem_free(allocator, *victim));
    *victim = NULL;
    return had_one;
}

static void eviction_and_sleep(void) {
    vmmem_allocator *pool;
    void *victim, *ptr, *refused;
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &pool));
    OK(vmmem_allocator_set_limit(pool, 8 << 20));
    OK(vmmem_alloc(pool, 5 << 20, 64, 0, NULL, &victim));
    vmmem_allocator_on_out_of_memory(pool, free_the_victim, &victim);
    OK(vmmem_alloc(pool, 5 << 20, 64, 0, NULL, &ptr));
    EXPECT(!victim && vmmem_alloc(pool, 5 << 20, 64, 0, NULL, &refused) == VMMEM_OUT_OF_MEMORY);

    void *mallocs = vmmem_exempt_alloc(pool, 1 << 20, 64, 0);
    EXPECT(!mallocs || vmmem_allocator_sleep(pool, false) == VMMEM_INVALID_ARGUMENT);
    vmmem_exempt_free(mallocs);
    OK(vmmem_allocator_sleep(pool, false));
    EXPECT(vmmem_allocator_is_asleep(pool) && !vmmem_exempt_alloc(pool, 1 << 20, 64, 0));
    EXPECT(vmmem_realloc(pool, ptr, 1 << 20, &refused) == VMMEM_DEVICE_ERROR);
    OK(vmmem_allocator_wake(pool));
    memset(ptr, 1, 5 << 20);
    OK(vmmem_allocator_check(pool));
    OK(vmmem_free(pool, ptr));
    vmmem_allocator_unref(pool);
}

int main(void) {
    raw_calls();
    growable_blocks();
    eviction_and_sleep();
    a_pool_resizes_in_place();
    for (vmmem_allocator_type type = VMMEM_NAIVE; type <= VMMEM_POOLED; type++) {
        for (size_t index = 0; index < sizeof SIZES / sizeof *SIZES; index++) {
            misuse(type, SIZES[index]);
            blocks(type, SIZES[index]);
            for (size_t other = 0; other < sizeof SIZES / sizeof *SIZES; other++)
                reallocation(type, SIZES[index], SIZES[other]);
        }
    }
    return 0;
}
