/* For the programs that test libvmmem_malloc. They are not linked to vmmem, so these weak symbols
 * exist only if LD_PRELOAD has brought them. They are used only to look at the pool. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vmmem.h>

#pragma weak vmmem_allocator_check
#pragma weak vmmem_allocator_stats
#pragma weak vmmem_exempt_size
#pragma weak vmmem_last_error
#pragma weak vmmem_manager_get_or_create

#include "expect.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define SMALL_MAX (64 * KIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline bool is_pooled(const void *ptr) { return vmmem_exempt_size(ptr) != 0; }

static inline vmmem_allocator *the_pool(void) {
    vmmem_allocator *pool;
    OK(vmmem_manager_get_or_create(CPU, VMMEM_POOLED, &pool));
    return pool;
}

static inline bool holds(const void *block, size_t nbytes, int value) {
    const unsigned char *bytes = (const unsigned char *)block;
    return !nbytes || (bytes[0] == (unsigned char)value && !memcmp(bytes, bytes + 1, nbytes - 1));
}

static inline char *filled(size_t nbytes, int value) {
    char *block = (char *)malloc(nbytes);
    EXPECT(block);
    return (char *)memset(block, value, nbytes);
}

/* Takes a large block through its whole life. Returns whether it came from the pool. */
static inline bool use_a_large_block(void) {
    char *block = (char *)calloc(1, 200 * KIB);
    EXPECT(block && holds(block, 200 * KIB, 0));
    bool pooled = is_pooled(block);
    block = (char *)realloc(memset(block, 7, 200 * KIB), 400 * KIB);
    EXPECT(block && holds(block, 200 * KIB, 7));
    free(block);
    return pooled;
}

/* A number from /proc/self/status, such as "Threads:". */
static inline size_t process_status(const char *field) {
    FILE *file = fopen("/proc/self/status", "r");
    char line[256];
    EXPECT(file);
    while (fgets(line, sizeof line, file) && strncmp(line, field, strlen(field)) != 0)
        continue;
    EXPECT(!feof(file));
    fclose(file);
    return strtoull(line + strlen(field), NULL, 10);
}

static inline void start_decay_thread(void) {
    free(filled(16 * MIB, 1));
    EXPECT(process_status("Threads:") > 1);
}

static inline void expect_success_of(pid_t child) {
    int status;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(function) {#function, function}

/* Runs the scenario that the command line names. The alarm turns a deadlock into a failure. */
static inline int run_scenario(const struct scenario *scenarios, size_t count, char **argv) {
    alarm(120);
    for (size_t index = 0; argv[1] && index < count; index++)
        if (strcmp(scenarios[index].name, argv[1]) == 0) {
            scenarios[index].run();
            return 0;
        }
    fprintf(stderr, "no such scenario\n");
    return 2;
}
