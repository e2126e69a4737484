#include "manager/retry.h"

#include <inttypes.h>
#include <stdio.h>

#include "manager/registry.h"
#include "support/error.h"

/* A callback that keeps asking for another try, while nothing is freed, is given up on. */
enum { FRUITLESS_TRIES = 1000 };

/* ---- Giving up ---- */

static size_t exempt_bytes(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    size_t nbytes = allocator->exempt_bytes;
    allocator_unlock(allocator);
    return nbytes;
}

static NOINLINE vmmem_status fail_out_of_memory(vmmem_allocator *allocator,
                                                const struct request *request, const char *cause) {
    allocator->refusals++;
    vmmem_stats stats;
    vmmem_allocator_stats(allocator, &stats);
    size_t limit = vmmem_allocator_get_limit(allocator);
    char limit_text[32] = "none";
    if (vmmem_allocator_has_auto_limit(allocator))
        snprintf(limit_text, sizeof limit_text, "auto");
    else if (limit != VMMEM_UNLIMITED)
        snprintf(limit_text, sizeof limit_text, "%zu bytes", limit);
    char pending_text[48] = "";
    if (stats.pending_bytes)
        snprintf(pending_text, sizeof pending_text, ", pending %" PRIu64 " bytes",
                 stats.pending_bytes);
    char summary[LONGEST_SUMMARY];
    vmmem_allocator_summary(allocator, summary, sizeof summary);
    return fail(VMMEM_OUT_OF_MEMORY,
                "out of memory on %s: requested %zu bytes at alignment %zu; live %" PRIu64
                " bytes, reserved %" PRIu64 " bytes, limit %s%s (%s)\n%s",
                device_name(allocator->device).text, request->nbytes, request->alignment,
                stats.live_bytes, stats.reserved_bytes, limit_text, pending_text, cause, summary);
}

static const char *cause_of_refusal(vmmem_allocator *allocator, const struct request *request) {
    if (request->no_headroom)
        return "the container or the machine would be nearly full";
    if (!request->over_limit)
        return "the system refused more";
    return allocator->type == VMMEM_POOLED && !exempt_bytes(allocator)
               ? "the pages that it needs would exceed the limit"
               : "it would exceed the limit";
}

vmmem_status fail_beyond_capacity(vmmem_allocator *allocator, const struct request *request) {
    return fail_out_of_memory(allocator, request, "more than the device has");
}

vmmem_status fail_asleep(const vmmem_allocator *allocator) {
    return fail(VMMEM_DEVICE_ERROR, "the pool on %s is asleep; wake it before you allocate from it",
                device_name(allocator->device).text);
}

/* ---- The user's callback ---- */

/* The allocators whose callbacks this thread is in. One callback may move data to another
 * allocator, whose own callback then makes room for it. */
struct running_callback {
    const vmmem_allocator *allocator;
    struct running_callback *outer;
};

static THREAD_LOCAL struct running_callback *running_callbacks;

/* Returns whether to try again. */
static bool call_callback(vmmem_allocator *allocator, size_t nbytes) {
    for (struct running_callback *running = running_callbacks; running; running = running->outer)
        if (running->allocator == allocator)
            return false;
    allocator_lock(allocator);
    vmmem_out_of_memory_callback callback = allocator->callback;
    void *context = allocator->callback_context;
    allocator_unlock(allocator);
    if (!callback)
        return false;
    struct running_callback running = {allocator, running_callbacks};
    running_callbacks = &running;
    bool again = callback(context, allocator, nbytes);
    running_callbacks = running.outer;
    return again;
}

void vmmem_allocator_on_out_of_memory(vmmem_allocator *allocator,
                                      vmmem_out_of_memory_callback callback, void *context) {
    allocator_lock(allocator);
    allocator->callback = callback;
    allocator->callback_context = context;
    allocator_unlock(allocator);
}

static uint64_t live_bytes(vmmem_allocator *allocator) {
    vmmem_stats stats;
    allocator_lock(allocator);
    allocator_read_stats(allocator, &stats);
    allocator_unlock(allocator);
    return stats.live_bytes;
}

/* ---- Trying again ---- */

static vmmem_status try_again(vmmem_allocator *allocator, struct request *request,
                              attempt_function attempt, void **ptr) {
    request->over_limit = request->no_headroom = request->last_effort_may_help = false;
    return attempt(allocator, request, ptr);
}

/* Releasing idle memory makes the next requests slow, so it comes after everything else. */
static vmmem_status try_harder(vmmem_allocator *allocator, struct request *request,
                               attempt_function attempt, void **ptr, const char **cause) {
    if (allocator->asleep && !request->wakes)
        return fail_asleep(allocator);
    *cause = "the request alone exceeds the limit";
    if (request->nbytes > vmmem_allocator_get_limit(allocator) && !request->wakes)
        return VMMEM_OUT_OF_MEMORY;
    request->effort = EFFORT_LAST;
    vmmem_status status;
    if (request->last_effort_may_help &&
        (status = try_again(allocator, request, attempt, ptr)) != VMMEM_OUT_OF_MEMORY)
        return status;
    size_t released;
    TRY(allocator_release(allocator, NULL, 0, &released));
    if (!request->over_limit)
        registry_release(&allocator->device);
    status = try_again(allocator, request, attempt, ptr);
    if (status != VMMEM_OUT_OF_MEMORY)
        return status;
    /* The failed attempt may have taken part of what it needed, which is now idle. */
    TRY(allocator_release(allocator, NULL, 0, &released));
    *cause = cause_of_refusal(allocator, request);
    return VMMEM_OUT_OF_MEMORY;
}

NOINLINE vmmem_status retry(vmmem_allocator *allocator, struct request *request,
                            attempt_function attempt, void **ptr) {
    ASSERT_UNLOCKED(allocator);
    for (int fruitless = 0;;) {
        const char *cause;
        vmmem_status status = try_harder(allocator, request, attempt, ptr, &cause);
        if (status != VMMEM_OUT_OF_MEMORY)
            return status;
        uint64_t live_before = live_bytes(allocator);
        if (fruitless == FRUITLESS_TRIES ||
            !call_callback(allocator, saturating_sub(request->nbytes, request->former_nbytes)))
            return fail_out_of_memory(allocator, request, cause);
        fruitless = live_bytes(allocator) < live_before ? 0 : fruitless + 1;
        /* What the callback freed is used as it is, and not released first. */
        request->last_effort_may_help = true;
    }
}
