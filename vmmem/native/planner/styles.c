/* Looks for the way of weighing items that suits a part. No one way suits every problem, and the
 * choice can change the waste tenfold. So each trial of a few passes has another style: usually a
 * small change to the best so far, and sometimes a wholly new one. */
#include <math.h>

#include "planner/passes.h"

static const double SHARE_OF_NEW_STYLES = 0.3, LARGEST_CHANGE = 0.25;

/* The best trial may only have been lucky. So each worse one moves the height to beat this part of
 * the way towards its own. */
enum { FORGETTING_DIVISOR = 20 };

static const struct trial FIRST_TRIALS[METHOD_COUNT] = {
    [SKYLINE] = {{0.6f, 0.7f, 0, 0.65f, 1}, INT64_MAX},
    [FIRST_FIT] = {{0.5f, 0.4f, 0.9f, 0.5f, 1}, INT64_MAX},
};

void begin_trial(struct tuning *tuning, enum method method, uint64_t seed) {
    struct trial *best = &tuning->best, *current = &tuning->current;
    if (!best->height) {
        *best = *current = FIRST_TRIALS[method];
        return;
    }
    if (current->height <= best->height)
        *best = *current;
    else if (current->height < INT64_MAX)
        best->height += (current->height - best->height) / FORGETTING_DIVISOR;
    uint64_t random = seed << 32;
    bool is_new = random_below(&random, 1) < SHARE_OF_NEW_STYLES;
    for (int dial = 0; dial < DIAL_COUNT; dial++) {
        double changed = best->dials[dial] + LARGEST_CHANGE * (random_below(&random, 2) - 1);
        current->dials[dial] =
            (float)(is_new ? random_below(&random, 1) : fmin(fmax(changed, 0), 1));
    }
    current->height = INT64_MAX;
}

struct style style_of(const struct trial *trial, enum method method) {
    /* So small a share only breaks ties, in favour of the larger item. */
    const float tie_breaker = 0.001f, *dials = trial->dials;
    /* The skyline usually does best if size counts for little. */
    float size_share = method == SKYLINE ? 0.6f * powf(dials[2], 3) : 0.99f * dials[2];
    return (struct style){
        .least_room = powf(10, 2.5f * dials[0] - 3),
        .steepness = 0.2f + 1.8f * dials[1],
        .size_share = size_share + tie_breaker,
        .learning_rate = powf(10, 1.5f * dials[3] - 1.5f),
        .memory = sqrtf(dials[4]),
    };
}
