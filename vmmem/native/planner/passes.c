/* Chooses the priorities for each pass, and learns from its result. See passes.h. */
#include <math.h>

#include "planner/passes.h"

enum { PASSES_PER_STYLE = 24, STEPS_PER_WEIGHT = 30 };

/* The limit on a section's emphasis, which is the logarithm of a factor of its weight. It keeps the
 * lightest section's weight from being lost when weights are added up. */
static const float MOST_EMPHASIS = 12;

/* No one way to weigh suits every problem, so every few passes draw a new one. */
struct style {
    /* A section's weight is (least_room + room) to the power -steepness, where `room` is the share
     * of the goal that its load leaves free. */
    float least_room, steepness;
    float size_power;    /* a priority is multiplied by the item's size to this power */
    float learning_rate; /* the emphasis that the highest section gains from a pass */
    float memory;        /* the share of the earlier emphasis that the style starts with */
};

struct passes {
    struct part *part;
    struct skyline skyline;
    int64_t goal;
    float *emphasis; /* this and the next two start at the part's first section */
    int64_t *loads;
    double *weights_before; /* the sum of the weights of all earlier sections */
    float *priorities;
    int64_t *offsets;
};

static struct style style_of(int64_t pass) {
    /* So small a power only breaks ties, in favour of the larger item. */
    const float tie_breaker = 0.001f;
    uint64_t random = (uint64_t)(pass / PASSES_PER_STYLE) << 32;
    if (!random)
        return (struct style){0.03f, 1.5f, tie_breaker, 0.3f, 1};
    struct style style;
    style.least_room = (float)pow(10, random_below(&random, 2) - 2.7);
    style.steepness = (float)(0.5 + random_below(&random, 1.5));
    style.size_power = (float)pow(random_below(&random, 1), 5) + tie_breaker;
    style.learning_rate = (float)pow(10, random_below(&random, 1.3) - 1.3);
    style.memory = (float)random_below(&random, 1);
    return style;
}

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
            (float)(weight > 1e-9 ? weight : 1e-9) * powf((float)size, style.size_power);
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
    struct style style = style_of(part->passes);
    if (part->passes++ % PASSES_PER_STYLE == 0)
        fade(passes, style.memory);
    set_priorities(passes, style);
    meter->steps += STEPS_PER_WEIGHT * ((int64_t)part->count + part->end - part->first);
    enum outcome outcome = skyline_place(&passes->skyline, passes->priorities, passes->offsets);
    if (outcome != FOUND)
        return outcome != TOO_LARGE;
    int64_t height = keep_if_lower(part, passes->offsets);
    return height <= passes->goal || meter->job->command != KEEP_GOING ||
           learn(passes, style, height);
}

bool make_passes(struct meter *meter, struct part *part, int64_t goal, int64_t count,
                 float *emphasis) {
    ASSERT(goal > 0 && part->height > goal && part->height < INT64_MAX);
    struct passes passes = {
        .part = part,
        .goal = goal,
        .emphasis = emphasis + part->first,
        .loads = section_loads(part),
        .weights_before = malloc(((size_t)(part->end - part->first) + 1) * sizeof(double)),
        .priorities = malloc((size_t)part->count * sizeof(float)),
        .offsets = malloc((size_t)part->count * sizeof(int64_t)),
    };
    bool fine = skyline_init(&passes.skyline, part, meter) && passes.loads &&
                passes.weights_before && passes.priorities && passes.offsets;
    for (; fine && count && part->height > goal && !must_stop(meter); count--)
        fine = make_pass(&passes, meter);
    skyline_destroy(&passes.skyline);
    free(passes.loads);
    free(passes.weights_before);
    free(passes.priorities);
    free(passes.offsets);
    return fine;
}
