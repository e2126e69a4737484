/* Shares out the work. Each round gives the passes and the repairs some turns on the parts that are
 * too tall, and then searches with twice the effort of the round before. */
#include "planner/planner.h"

enum {
    PASSES_PER_TURN = 2,
    FIRST_EFFORT = 1000,
    /* A search of a large part can take many steps before it fails even once. */
    MOST_STEPS_PER_FAILURE = 200000,
    /* The first pass is usually far better than a best fit. If it is likely to need no more than
     * GRACE steps, it gets them even if time is up. */
    GRACE = 60000000,
    USUAL_STEPS_PER_PIECE = 600,
    /* The search does better on small parts. It gets as many steps as the turns on a part of this
     * many items, and the turns' share grows with the square of the number. */
    ITEMS_FOR_EQUAL_SHARES = 1500,
    /* On a part of under half that size, the search is likely to finish within this many steps, so
     * they earn the turns no share. */
    HEAD_START = 1000000000,
    ITEMS_PER_TURN_BEFORE_SEARCHING = 100,
    /* If no search can settle the question, the job ends once this many turns, or the number of
     * steps below, have gained nothing. */
    PATIENCE_IN_TURNS = 5000,
};
static const int64_t PATIENCE_IN_STEPS = 30000000000, MOST_EFFORT = (int64_t)1 << 40;

/* The next turn goes to whichever has paid least: one of the passes' methods, or the repairs. What
 * works on this problem pays less for a step, and so gets more of them. */
enum { REPAIRS = METHOD_COUNT, PLAYER_COUNT };
enum { GOOD_REPAIR_PRICE = 1, LEADING_PRICE = 2, FAILED_REPAIR_PRICE = 4, TRAILING_PRICE = 12 };

struct rounds {
    struct job *job;
    struct part *parts, *tallest;
    size_t count;
    float *emphasis[METHOD_COUNT]; /* for make_passes */
    int64_t *trial_offsets;        /* a new plan for one part */
    uint64_t turns, searches;      /* how many there have been, which is the seed of the next */
    struct meter playing, searching;
    int64_t paid[PLAYER_COUNT];
    uint64_t turns_at_gain; /* this and the next are from when the plan last became lower */
    int64_t steps_at_gain;
};

/* The parts all start at offset 0, so the whole plan is as high as the tallest. */
static void publish_size(struct rounds *rounds) {
    for (struct part *part = rounds->parts; part < rounds->parts + rounds->count; part++)
        rounds->tallest = part->height > rounds->tallest->height ? part : rounds->tallest;
    rounds->playing.steps += (int64_t)rounds->count;
    int64_t size = max64(rounds->tallest->height, rounds->job->load_bound);
    if (rounds->job->size == size)
        return;
    rounds->job->size = size;
    rounds->turns_at_gain = rounds->turns;
    rounds->steps_at_gain = rounds->playing.steps;
}

/* A plan of this height ends the job: it fits the capacity, or no plan is lower. */
static int64_t goal(const struct job *job) { return max64(job->capacity, job->proved_bound); }

/* Whether time is up, the goal is reached, or the capacity is proved too small. */
static bool is_finished(const struct job *job) {
    return job->command != KEEP_GOING || job->size <= goal(job) ||
           (job->capacity != NO_CAPACITY && job->proved_bound > job->capacity);
}

/* ---- Turns ---- */

/* Gives `count` passes to the tallest part, and then to each part that is taller than those before
 * it still are. False if out of memory. */
static bool pass_over_parts(struct rounds *rounds, enum method method, int64_t target,
                            int64_t count) {
    int64_t steps = rounds->playing.steps;
    for (size_t index = 0; index <= rounds->count && !must_stop(&rounds->playing); index++) {
        struct part *part = index ? &rounds->parts[index - 1] : rounds->tallest;
        if (part->height > target &&
            !make_passes(&rounds->playing, part, method, target, count, rounds->emphasis[method]))
            return false;
        target = max64(target, part->height);
    }
    publish_size(rounds);
    int64_t price = method == leading_method(rounds->tallest) ? LEADING_PRICE : TRAILING_PRICE;
    rounds->paid[method] += price * (rounds->playing.steps - steps);
    return true;
}

/* False if out of memory. */
static bool repair_tallest(struct rounds *rounds) {
    int64_t steps = rounds->playing.steps;
    enum repair_outcome outcome =
        repair(&rounds->playing, rounds->tallest, goal(rounds->job), rounds->turns);
    publish_size(rounds);
    int64_t price = outcome == REPAIRED ? GOOD_REPAIR_PRICE : FAILED_REPAIR_PRICE;
    rounds->paid[REPAIRS] += price * (rounds->playing.steps - steps);
    return outcome != NO_MEMORY_TO_REPAIR;
}

/* The plain best fit is what no plan may be worse than, so it is made even though the other is
 * usually lower. False if out of memory. */
static bool make_best_fits(struct rounds *rounds) {
    struct job *job = rounds->job;
    struct part *end = rounds->parts + rounds->count;
    for (struct part *part = rounds->parts; part < end; part++)
        if (!raise_load_bound(job, part))
            return false;
    for (struct part *part = rounds->parts; part < end && job->command != ABANDON; part++)
        if (!best_fit_place(job, part, ALWAYS_BOTTOM, rounds->trial_offsets) ||
            (part->height > job->load_bound &&
             !best_fit_place(job, part, BY_LIFETIME, rounds->trial_offsets)))
            return false;
    return true;
}

/* The first pass is made even if a best fit is within the capacity, unless it proves slow. False if
 * out of memory. */
static bool make_first_plans(struct rounds *rounds) {
    struct job *job = rounds->job;
    if (!make_best_fits(rounds))
        return false;
    if (job->command == ABANDON)
        return true;
    publish_size(rounds);
    int64_t usual = USUAL_STEPS_PER_PIECE * job->first_piece[job->count];
    int64_t limit = is_finished(job) ? GRACE + usual : INT64_MAX;
    rounds->playing = (struct meter){job, 0, limit, usual <= GRACE ? GRACE : 0};
    bool fine = pass_over_parts(rounds, SKYLINE, job->proved_bound, 1);
    rounds->playing.grace = 0;
    /* A first fit is the slower method, so the skyline has another turn before it. */
    rounds->paid[FIRST_FIT] = rounds->paid[SKYLINE];
    return fine;
}

/* Gaps or fixed items can make one method very slow where the others are not. So a turn is cut
 * short once it has taken twice as long as all those before it. False if out of memory. */
static bool take_a_turn(struct rounds *rounds) {
    int player = SKYLINE;
    for (int other = 0; other < PLAYER_COUNT; other++)
        player = rounds->paid[other] < rounds->paid[player] ? other : player;
    rounds->turns++;
    rounds->playing.limit = GRACE + 3 * rounds->playing.steps;
    return player == REPAIRS
               ? repair_tallest(rounds)
               : pass_over_parts(rounds, (enum method)player, goal(rounds->job), PASSES_PER_TURN);
}

/* Takes turns until they have had their share of the steps. A large part also gets many before its
 * first search, because they will probably leave nothing to search for. False if out of memory. */
static bool take_turns(struct rounds *rounds) {
    while (!is_finished(rounds->job)) {
        double ratio = (double)rounds->tallest->count / ITEMS_FOR_EQUAL_SHARES;
        int64_t searched = rounds->searching.steps - (ratio < 0.5 ? HEAD_START : 0);
        if (rounds->turns >= (uint64_t)rounds->tallest->count / ITEMS_PER_TURN_BEFORE_SEARCHING &&
            (double)rounds->playing.steps >= ratio * ratio * (double)searched)
            break;
        if (!take_a_turn(rounds))
            return false;
    }
    return true;
}

static bool turns_have_stalled(const struct rounds *rounds) {
    return rounds->turns - rounds->turns_at_gain > PATIENCE_IN_TURNS ||
           rounds->playing.steps - rounds->steps_at_gain > PATIENCE_IN_STEPS;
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
        if (!take_turns(rounds))
            return false;
        if (is_finished(rounds->job))
            return true;
        if (search_for_a_round(rounds, effort))
            continue;
        if (turns_have_stalled(rounds) || is_finished(rounds->job))
            return true;
        /* A search that is refused may take no steps, and would then leave no share for turns. */
        if (!take_a_turn(rounds))
            return false;
    }
}

bool solve(struct job *job) {
    struct rounds rounds = {.job = job, .searching = {.job = job}};
    rounds.tallest = rounds.parts = split_into_parts(job, &rounds.count);
    if (!rounds.parts)
        return false;
    size_t sections = (size_t)rounds.parts[rounds.count - 1].end;
    float *emphasis = calloc(METHOD_COUNT * sections, sizeof *emphasis);
    for (size_t method = 0; emphasis && method < METHOD_COUNT; method++)
        rounds.emphasis[method] = emphasis + method * sections;
    rounds.trial_offsets = calloc((size_t)job->count, sizeof *rounds.trial_offsets);
    bool fine =
        emphasis && rounds.trial_offsets && make_first_plans(&rounds) && play_rounds(&rounds);
    free(rounds.parts);
    free(emphasis);
    free(rounds.trial_offsets);
    return fine;
}
