/* Shares the work between the passes and the exact search. Each round makes some passes over the
 * parts that are too tall, and then searches with twice the effort of the round before. */
#include "planner/planner.h"

enum {
    PASSES_AT_ONCE = 4,
    FIRST_EFFORT = 1000,
    /* A search of a large part can take many steps before it fails even once. */
    MOST_STEPS_PER_FAILURE = 200000,
    /* The first pass is usually far better than the best fit, so it may go on after time is up,
     * for this many steps for each piece. */
    GRACE_PER_PIECE = 2500,
    LEAST_GRACE = 20000000,
    /* The search does better on small parts, and the passes on large ones. They get equal numbers
     * of steps on a part of this many items, and the passes' share grows with the number. */
    ITEMS_FOR_EQUAL_SHARES = 1000,
    /* If no search can settle the question, the job ends once this many passes, or the number of
     * steps below, have gained nothing. */
    PATIENCE_IN_PASSES = 5000,
};
static const int64_t PATIENCE_IN_STEPS = 30000000000, MOST_EFFORT = (int64_t)1 << 40;

struct rounds {
    struct job *job;
    struct part *parts, *tallest;
    size_t count;
    float *emphasis;        /* for make_passes */
    int64_t *trial_offsets; /* a new plan for one part */
    uint64_t searches;      /* how many there have been, which is the seed of the next */
    struct meter passing, searching;
    int64_t passes;                             /* how many the tallest parts have had */
    int64_t passes_at_gain, pass_steps_at_gain; /* when the plan last became lower */
};

/* The parts all start at offset 0, so the whole plan is as high as the tallest. */
static void publish_size(struct rounds *rounds) {
    for (struct part *part = rounds->parts; part < rounds->parts + rounds->count; part++)
        rounds->tallest = part->height > rounds->tallest->height ? part : rounds->tallest;
    if (rounds->job->size == rounds->tallest->height)
        return;
    rounds->job->size = rounds->tallest->height;
    rounds->passes_at_gain = rounds->passes;
    rounds->pass_steps_at_gain = rounds->passing.steps;
}

/* A plan of this height ends the job: it fits the capacity, or no plan is lower. */
static int64_t goal(const struct job *job) { return max64(job->capacity, job->proved_bound); }

/* Whether time is up, the goal is reached, or the capacity is proved too small. */
static bool is_finished(const struct job *job) {
    return job->command != KEEP_GOING || job->size <= goal(job) ||
           (job->capacity != NO_CAPACITY && job->proved_bound > job->capacity);
}

/* ---- Passes ---- */

/* Gives `count` passes to the tallest part, and then to each part that is taller than those before
 * it still are. False if out of memory. */
static bool pass_over_parts(struct rounds *rounds, int64_t target, int64_t count) {
    for (size_t index = 0; index <= rounds->count && !must_stop(&rounds->passing); index++) {
        struct part *part = index ? &rounds->parts[index - 1] : rounds->tallest;
        if (part->height > target &&
            !make_passes(&rounds->passing, part, target, count, rounds->emphasis))
            return false;
        target = max64(target, part->height);
    }
    rounds->passes += count;
    publish_size(rounds);
    return true;
}

/* Every part gets a best fit. The first pass follows even if that fits the capacity, though it is
 * then held to the same steps as if time were up. False if out of memory. */
static bool make_first_plans(struct rounds *rounds) {
    struct job *job = rounds->job;
    for (size_t index = 0; index < rounds->count && job->command != ABANDON; index++)
        if (!raise_load_bound(job, &rounds->parts[index]) ||
            !best_fit_place(job, &rounds->parts[index]))
            return false;
    if (job->command == ABANDON)
        return true;
    publish_size(rounds);
    int64_t grace = LEAST_GRACE + GRACE_PER_PIECE * job->first_piece[job->count];
    rounds->passing = (struct meter){job, 0, is_finished(job) ? grace : INT64_MAX, grace};
    bool fine = pass_over_parts(rounds, job->proved_bound, 1);
    rounds->passing.limit = INT64_MAX;
    rounds->passing.grace = 0;
    return fine;
}

/* Makes passes until they have had their share of the steps. A large part also gets many before its
 * first search, because they will probably leave nothing to search for. False if out of memory. */
static bool pass_for_a_round(struct rounds *rounds) {
    for (bool due = true; due && !is_finished(rounds->job);) {
        if (!pass_over_parts(rounds, goal(rounds->job), PASSES_AT_ONCE))
            return false;
        double share = (double)rounds->tallest->count / ITEMS_FOR_EQUAL_SHARES;
        due = (double)rounds->passes < 10 * share ||
              (double)rounds->passing.steps < share * (double)rounds->searching.steps;
    }
    return true;
}

static bool passes_have_stalled(const struct rounds *rounds) {
    return rounds->passes - rounds->passes_at_gain > PATIENCE_IN_PASSES ||
           rounds->passing.steps - rounds->pass_steps_at_gain > PATIENCE_IN_STEPS;
}

/* ---- Searches ---- */

/* Searches for a plan within `target` for each taller part, and stops at the first that gets
 * none. */
static enum outcome lower_to(struct rounds *rounds, int64_t target, int64_t effort) {
    ASSERT(target >= rounds->job->proved_bound);
    enum outcome outcome = FOUND;
    for (size_t index = 0; index < rounds->count && outcome == FOUND; index++) {
        struct part *part = &rounds->parts[index];
        if (part->height <= target)
            continue;
        struct meter *meter = &rounds->searching;
        meter->limit = meter->steps + effort * MOST_STEPS_PER_FAILURE;
        struct request request = {target, effort, rounds->searches++, meter, rounds->trial_offsets};
        outcome = part->has_gaps ? search_with_gaps(part, request) : search_hulls(part, request);
        if (outcome == FOUND)
            keep_if_lower(part, rounds->trial_offsets);
    }
    if (outcome == IMPOSSIBLE)
        rounds->job->proved_bound = target + 1;
    publish_size(rounds);
    return outcome;
}

/* It first aims at the lower bound, even if the capacity is higher: the bound can often be reached,
 * and with no room to spare a wrong choice fails sooner. It then aims at the capacity or, if there
 * is none, bisects between the bound and the best plan so far. False if the problem was too large
 * for every search. */
static bool search_for_a_round(struct rounds *rounds, int64_t effort) {
    enum { MOST_MISSES = 3 };
    struct job *job = rounds->job;
    int64_t missed = job->proved_bound;
    bool searched = lower_to(rounds, missed, effort) != TOO_LARGE;
    if (job->capacity != NO_CAPACITY)
        return is_finished(job) || lower_to(rounds, job->capacity, effort) != TOO_LARGE;
    for (int misses = 0; misses < MOST_MISSES && missed + 1 < job->size && !is_finished(job);) {
        int64_t target = missed + (job->size - missed) / 2;
        enum outcome outcome = lower_to(rounds, target, effort / 2);
        missed = outcome == FOUND ? missed : target;
        misses += outcome == UNDECIDED || outcome == TOO_LARGE;
        searched |= outcome != TOO_LARGE;
    }
    return searched;
}

static bool play_rounds(struct rounds *rounds) {
    for (int64_t effort = FIRST_EFFORT;; effort = min64(2 * effort, MOST_EFFORT)) {
        if (!pass_for_a_round(rounds))
            return false;
        if (is_finished(rounds->job) ||
            (!search_for_a_round(rounds, effort) && passes_have_stalled(rounds)))
            return true;
    }
}

bool solve(struct job *job) {
    struct rounds rounds = {.job = job, .searching = {.job = job}};
    rounds.tallest = rounds.parts = split_into_parts(job, &rounds.count);
    if (!rounds.parts)
        return false;
    rounds.emphasis = calloc((size_t)rounds.parts[rounds.count - 1].end, sizeof *rounds.emphasis);
    rounds.trial_offsets = calloc((size_t)job->count, sizeof *rounds.trial_offsets);
    bool fine = rounds.emphasis && rounds.trial_offsets && make_first_plans(&rounds) &&
                play_rounds(&rounds);
    free(rounds.parts);
    free(rounds.emphasis);
    free(rounds.trial_offsets);
    return fine;
}
