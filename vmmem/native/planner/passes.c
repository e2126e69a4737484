/* Chooses the priorities for each pass, and learns from its result. See passes.h. */
#include <math.h>

#include "planner/passes.h"

enum { PASSES_PER_TRIAL = 2, STEPS_PER_WEIGHT = 30 };

/* The limit on a section's emphasis, which is the logarithm of a factor of its weight. It keeps the
 * lightest section's weight from being lost when weights are added up. */
static const float MOST_EMPHASIS = 12;

struct passes {
    struct part *part;
    enum method method;
    struct obstacles obstacles;
    struct skyline skyline;
    int64_t goal;
    float *emphasis; /* this and the next two start at the part's first section */
    int64_t *loads;
    double *weights_before; /* the sum of the weights of all earlier sections */
    float *priorities;
    int64_t *offsets;
};

static void set_priorities(struct passes *passes, struct style style) {
    const struct part *part = passes->part;
    double *before = passes->weights_before;
    before[0] = 0;
    for (int32_t section = 0; section < part->end - part->first; section++) {
        float room = (float)max64(passes->goal - passes->loads[section], 0) / (float)passes->goal;
        float exponent =
            passes->emphasis[section] - style.steepness * logf(style.least_room + room);
        before[section + 1] = before[section] + expf(exponent);
    }
    for (int32_t index = 0; index < part->count; index++) {
        double size = (double)part->items[index].size, weight = 0;
        for (const struct piece *piece = pieces_of(part, index); piece < pieces_of(part, index + 1);
             piece++)
            weight += (before[piece->end - part->first] - before[piece->first - part->first]) *
                      (double)(piece->top - piece->bottom) / size;
        passes->priorities[index] =
            powf((float)(weight > 1e-9 ? weight : 1e-9), 1 - style.size_share) *
            powf((float)size, style.size_share);
    }
}

/* Multiplies every section's emphasis by `factor`. */
static void fade(struct passes *passes, float factor) {
    for (int32_t section = 0; section < passes->part->end - passes->part->first; section++)
        passes->emphasis[section] *= factor;
}

/* Adds emphasis to the sections in which the pass came out too high, which means more than half
 * way from the goal to the best plan. False if out of memory. */
static bool learn(struct passes *passes, struct style style, int64_t height) {
    const struct part *part = passes->part;
    int64_t enough = passes->goal + (part->height - passes->goal) / 2;
    ASSERT(enough < height);
    struct range_max excess;
    if (!range_max_init(&excess, part))
        return false;
    for (int32_t index = 0; index < part->count; index++) {
        if (part->items[index].fixed_offset != NOT_FIXED)
            continue;
        int64_t over = passes->offsets[index] + part->items[index].size - enough;
        for (const struct piece *piece = pieces_of(part, index);
             over > 0 && piece < pieces_of(part, index + 1); piece++)
            range_max_raise(&excess, piece->first, piece->end, over);
    }
    float rate = style.learning_rate / (float)(height - enough), most = 0;
    for (int32_t section = part->first; section < part->end; section++) {
        float *emphasis = &passes->emphasis[section - part->first];
        *emphasis += rate * (float)range_max_query(&excess, section, section + 1);
        most = *emphasis > most ? *emphasis : most;
    }
    if (most > MOST_EMPHASIS)
        fade(passes, MOST_EMPHASIS / most);
    range_max_destroy(&excess);
    return true;
}

/* False if out of memory. */
static bool make_pass(struct passes *passes, struct meter *meter) {
    struct part *part = passes->part;
    struct tuning *tuning = &part->tunings[passes->method];
    if (tuning->passes++ % PASSES_PER_TRIAL == 0) {
        begin_trial(tuning, passes->method, (uint64_t)(tuning->passes + part->count));
        fade(passes, style_of(&tuning->current, passes->method).memory);
    }
    struct style style = style_of(&tuning->current, passes->method);
    set_priorities(passes, style);
    meter->steps += STEPS_PER_WEIGHT * ((int64_t)part->count + part->end - part->first);
    enum outcome outcome =
        passes->method == SKYLINE
            ? skyline_place(&passes->skyline, passes->priorities, passes->offsets)
            : first_fit_place(&passes->obstacles, passes->priorities, passes->offsets);
    if (outcome != FOUND)
        return outcome != TOO_LARGE;
    int64_t height = keep_if_lower(part, passes->offsets);
    tuning->current.height = min64(tuning->current.height, height);
    return height <= passes->goal || must_stop(meter) || learn(passes, style, height);
}

static int64_t height_to_beat(const struct tuning *tuning) {
    return tuning->best.height ? min64(tuning->best.height, tuning->current.height) : INT64_MAX;
}

enum method leading_method(const struct part *part) {
    const struct tuning *tunings = part->tunings;
    return height_to_beat(&tunings[FIRST_FIT]) < height_to_beat(&tunings[SKYLINE]) ? FIRST_FIT
                                                                                   : SKYLINE;
}

bool make_passes(struct meter *meter, struct part *part, enum method method, int64_t goal,
                 int64_t count, float *emphasis) {
    ASSERT(goal > 0 && part->height > goal && part->height < INT64_MAX);
    struct passes passes = {
        .part = part,
        .method = method,
        .goal = goal,
        .emphasis = emphasis + part->first,
        .loads = section_loads(part),
        .weights_before = malloc(((size_t)(part->end - part->first) + 1) * sizeof(double)),
        .priorities = malloc((size_t)part->count * sizeof(float)),
        .offsets = malloc((size_t)part->count * sizeof(int64_t)),
    };
    bool has_obstacles = method == FIRST_FIT || part->has_gaps || part->fixed_count;
    struct obstacles *obstacles = has_obstacles ? &passes.obstacles : NULL;
    bool fine = passes.loads && passes.weights_before && passes.priorities && passes.offsets &&
                (!obstacles || obstacles_init(obstacles, part, meter)) &&
                (method != SKYLINE || skyline_init(&passes.skyline, part, obstacles, meter));
    for (; fine && count && part->height > goal && !must_stop(meter); count--)
        fine = make_pass(&passes, meter);
    skyline_destroy(&passes.skyline);
    obstacles_destroy(&passes.obstacles);
    free(passes.loads);
    free(passes.weights_before);
    free(passes.priorities);
    free(passes.offsets);
    return fine;
}
