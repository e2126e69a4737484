/* Large requests at the awkward moments of a process's life.
 * Usage: malloc_moments SCENARIO. PLUGIN names the library that malloc_plugin.c makes. */
#include <dlfcn.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "preloaded.h"

#pragma weak vmmem_allocator_set_decay

static atomic_bool stopping;

static pthread_t start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, function, argument) == 0);
    return thread;
}

static void *join(pthread_t thread) {
    void *result;
    EXPECT(pthread_join(thread, &result) == 0);
    return result;
}

static void *churn(void *unused) {
    while (!stopping) {
        use_a_large_block();
        free(malloc(6 * MIB));
    }
    return unused;
}

/* ---- Before any library's constructor ---- */

static char *early_block;
static void (*fork_handler)(int phase);

enum { PREPARE, PARENT, CHILD };

static void call_fork_handler(int phase) {
    if (fork_handler)
        fork_handler(phase);
}

static void prepare(void) { call_fork_handler(PREPARE); }

static void in_parent(void) { call_fork_handler(PARENT); }

static void in_child(void) { call_fork_handler(CHILD); }

/* Fork handlers that are registered here are the innermost: they run while vmmem holds its locks.
 */
static void before_everything(void) {
    EXPECT(!use_a_large_block());
    early_block = filled(MIB, 1);
    malloc_trim(0);
    pthread_atfork(prepare, in_parent, in_child);
}

__attribute__((used,
               section(".preinit_array"))) static void (*const first)(void) = before_everything;

static void early_requests(void) {
    EXPECT(!dlerror());
    EXPECT(!is_pooled(early_block) && malloc_usable_size(early_block) >= MIB);
    early_block = realloc(early_block, 3 * MIB);
    EXPECT(holds(early_block, MIB, 1) && use_a_large_block());
    free(early_block);
}

/* ---- Loading and unloading ---- */

static void loading_libraries(void) {
    OK(vmmem_allocator_set_decay(the_pool(), 0)); /* so that its thread starts and ends often */
    pthread_t other = start(churn, NULL);
    for (int round = 0; round < 20; round++) {
        void *plugin = dlopen(getenv("PLUGIN"), RTLD_NOW);
        EXPECT(plugin);
        join(start(dlsym(plugin, "use_scratch"), NULL));
        EXPECT(dlclose(plugin) == 0);
    }
    stopping = true;
    join(other);
}

/* ---- The end of a thread, and of the process ---- */

static pthread_key_t key;
static atomic_int destructor_calls;

/* Setting the key again makes it run in every round, and so after all other destructors. */
static void destroy_value(void *block) {
    EXPECT(holds(block, 5 * MIB, 3) && use_a_large_block());
    free(block);
    if (++destructor_calls % PTHREAD_DESTRUCTOR_ITERATIONS)
        pthread_setspecific(key, filled(5 * MIB, 3));
}

static void *set_value(void *unused) {
    pthread_setspecific(key, filled(5 * MIB, 3));
    return unused;
}

static void ending_threads(void) {
    pthread_key_create(&key, destroy_value);
    for (int round = 0; round < 5; round++)
        join(start(set_value, NULL));
    EXPECT(destructor_calls == 5 * PTHREAD_DESTRUCTOR_ITERATIONS);
    EXPECT(stats_of(the_pool()).live_bytes == 0);
}

static char *kept_until_exit;

static void say_at_exit(void) {
    free(filled(8 * MIB, 1));
    printf("handler %d\n", use_a_large_block());
}

__attribute__((destructor)) static void say_in_destructor(void) {
    if (!kept_until_exit)
        return;
    EXPECT(holds(kept_until_exit, MIB, 6));
    free(kept_until_exit);
    printf("destructor %d\n", use_a_large_block());
}

/* The output waits in one of the pool's blocks until after every library's destructor. */
static void exiting(void) {
    setvbuf(stdout, malloc(MIB), _IOFBF, MIB);
    kept_until_exit = filled(MIB, 6);
    atexit(say_at_exit);
    start(churn, NULL);
}

/* The process must end with its own last thread, and not wait for idle memory to decay. */
static void main_ends_with_pthread_exit(void) {
    OK(vmmem_allocator_set_decay(the_pool(), 1e6));
    start_decay_thread();
    pthread_exit(NULL);
}

/* ---- Cancellation ---- */

/* Neither malloc nor fork is a point of cancellation, so the thread must reach its end. */
static void *work_while_cancelled(void *finished) {
    pthread_cancel(pthread_self());
    free(filled(16 * MIB, 1));
    EXPECT(use_a_large_block());
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    malloc_trim(0);
    *(pid_t *)finished = child;
    pthread_testcancel();
    return NULL;
}

static void cancellation(void) {
    pid_t child = 0;
    EXPECT(join(start(work_while_cancelled, &child)) == PTHREAD_CANCELED);
    expect_success_of(child);
    EXPECT(use_a_large_block());
}

/* ---- Fork ---- */

static char *for_handlers[3];

static void use_malloc_in_handler(int phase) {
    EXPECT(!use_a_large_block());
    char *block = realloc(for_handlers[phase], 6 * MIB);
    EXPECT(holds(block, 3 * MIB, phase + 1));
    free(block);
    malloc_trim(0);
}

static void fork_handlers(void) {
    for (int phase = PREPARE; phase <= CHILD; phase++)
        EXPECT(is_pooled(for_handlers[phase] = filled(3 * MIB, phase + 1)));
    fork_handler = use_malloc_in_handler;
    pid_t child = fork();
    EXPECT(use_a_large_block() && stats_of(the_pool()).live_bytes == 3 * MIB);
    OK(vmmem_allocator_check(the_pool()));
    if (child == 0)
        _exit(0);
    expect_success_of(child);
}

/* Another library's handler waits for a thread of its own, which is in the middle of using malloc.
 */
static atomic_int turn;

static void *use_malloc_during_fork(void *block) {
    while (turn != 1)
        usleep(100);
    use_a_large_block();
    free(block);
    malloc_trim(0);
    turn = 2;
    return NULL;
}

static void wait_for_other_thread(int phase) {
    if (phase == PREPARE)
        turn = 1;
    while (turn != 2)
        usleep(100);
}

static void a_fork_handler_waits_for_malloc(void) {
    pthread_t other = start(use_malloc_during_fork, filled(MIB, 1));
    fork_handler = wait_for_other_thread;
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    expect_success_of(child);
    join(other);
    EXPECT(stats_of(the_pool()).allocs > 0 && stats_of(the_pool()).live_bytes == 0);
}

/* tcmalloc has no fork handlers, so on top of it the child of a threaded program may not allocate.
 */
static void *fork_often(void *kept) {
    bool may_allocate = !dlsym(RTLD_DEFAULT, "tc_malloc");
    for (int round = 0; round < 40; round++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            EXPECT(holds(kept, 3 * MIB, 8) && (!may_allocate || use_a_large_block()));
            OK(vmmem_allocator_check(the_pool()));
            _exit(0);
        }
        expect_success_of(child);
    }
    return NULL;
}

static void forks_beside_threads(void) {
    char *kept = filled(3 * MIB, 8);
    pthread_t worker = start(churn, NULL), forker = start(fork_often, kept);
    fork_often(kept);
    join(forker);
    stopping = true;
    join(worker);
    EXPECT(use_a_large_block());
}

/* glibc allows this in a program with one thread. */
static volatile sig_atomic_t forks, is_child;

static void fork_on_signal(int number) {
    (void)number;
    pid_t child = fork();
    is_child = child == 0;
    if (child)
        expect_success_of(child);
    forks++;
}

static void fork_in_a_signal_handler(void) {
    timer_t timer;
    signal(SIGUSR1, fork_on_signal);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    EXPECT(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    char *kept = filled(MIB, 1);
    while (forks < 50 && !is_child) {
        int before = forks;
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 50000}, NULL);
        while (forks == before)
            free(malloc(100 * KIB));
    }
    EXPECT(holds(kept, MIB, 1) && use_a_large_block());
    OK(vmmem_allocator_check(the_pool()));
}

int main(int argc, char **argv) {
    (void)argc;
    static const struct scenario scenarios[] = {
        SCENARIO(early_requests),
        SCENARIO(loading_libraries),
        SCENARIO(ending_threads),
        SCENARIO(exiting),
        SCENARIO(main_ends_with_pthread_exit),
        SCENARIO(cancellation),
        SCENARIO(fork_handlers),
        SCENARIO(a_fork_handler_waits_for_malloc),
        SCENARIO(forks_beside_threads),
        SCENARIO(fork_in_a_signal_handler),
    };
    return run_scenario(scenarios, COUNT(scenarios), argv);
}
