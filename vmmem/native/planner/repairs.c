/* Lowers a plan by planning a short stretch of time again.
 *
 * The height of a long plan is decided in a few places, and a pass over all of it spends most of
 * its time elsewhere. It must also be lucky in every one of those places at once. So a repair takes
 * only the sections around the highest item, and makes an excerpt of them: a part in which the
 * items that reach outside those sections are fixed where they are. If the excerpt gets a lower
 * plan, that is copied back. A repair that fails is followed by a wider one. */
#include "planner/planner.h"

enum { STEPS_PER_SCANNED_ITEM = 3, STEPS_PER_COPIED_ITEM = 100 };
enum { FIRST_PASSES = 2, PASSES_AFTER_A_GAIN = 4 };
enum { MOST_STEPS_PER_SEARCH = 30000000, MOST_ITEMS_FOR_A_SEARCH = 1000, EFFORT = 1000 };

/* The fixed items at both ends leave little freedom within a mean lifetime of them. So a repair's
 * margins start at about that, and grow up to this many times as much. */
enum { WIDEST_MARGIN = 16 };

struct excerpt {
    struct part part;
    struct item *items;
    struct piece *pieces;
    int64_t *first_piece;
    int32_t *sources; /* each item's index in the whole part */
    int64_t *trial_offsets;
    float *emphasis;
};

static const struct item *highest_item(const struct part *part) {
    int32_t index = 0;
    while (part->offsets[index] + part->items[index].size < part->height ||
           part->items[index].fixed_offset != NOT_FIXED)
        index++;
    return &part->items[index];
}

/* Copies an item, less what lies outside the excerpt's sections, which are counted from `first`. */
static void copy_item(struct excerpt *excerpt, const struct part *whole, int32_t index,
                      int32_t first) {
    struct part *part = &excerpt->part;
    int64_t next = excerpt->first_piece[part->count];
    for (const struct piece *piece = pieces_of(whole, index); piece < pieces_of(whole, index + 1);
         piece++) {
        struct piece copy = *piece;
        copy.first = (int32_t)max64(piece->first - first, 0);
        copy.end = (int32_t)min64(piece->end - first, part->end);
        if (copy.first < copy.end)
            excerpt->pieces[next++] = copy;
    }
    if (next == excerpt->first_piece[part->count])
        return;
    struct item item = whole->items[index];
    if (item.first < first || item.end > first + part->end)
        item.fixed_offset = whole->offsets[index];
    item.first = (int32_t)max64(item.first - first, 0);
    item.end = (int32_t)min64(item.end - first, part->end);
    part->fixed_count += item.fixed_offset != NOT_FIXED;
    excerpt->items[part->count] = item;
    excerpt->sources[part->count] = index;
    excerpt->first_piece[++part->count] = next;
}

/* False if out of memory; the excerpt must be destroyed in either case. */
static bool excerpt_init(struct excerpt *excerpt, const struct part *whole, int32_t first,
                         int32_t end) {
    size_t items = 0, pieces = 0;
    int32_t from = whole->count, to = 0;
    for (; to < whole->count && whole->items[to].first < end; to++)
        if (whole->items[to].end > first) {
            from = (int32_t)min64(from, to);
            items++;
            pieces += (size_t)(pieces_of(whole, to + 1) - pieces_of(whole, to));
        }
    ASSERT(items > 0);
    *excerpt = (struct excerpt){
        .items = malloc(items * sizeof *excerpt->items),
        .pieces = malloc(pieces * sizeof *excerpt->pieces),
        .first_piece = calloc(items + 1, sizeof *excerpt->first_piece),
        .sources = malloc(items * sizeof *excerpt->sources),
        .trial_offsets = malloc(items * sizeof *excerpt->trial_offsets),
        .emphasis = calloc((size_t)(end - first), sizeof *excerpt->emphasis),
    };
    excerpt->part = (struct part){
        .items = excerpt->items,
        .pieces = excerpt->pieces,
        .first_piece = excerpt->first_piece,
        .offsets = malloc(items * sizeof *excerpt->part.offsets),
        .height = whole->height,
        .end = end - first,
        .has_gaps = whole->has_gaps,
    };
    if (!excerpt->items || !excerpt->pieces || !excerpt->first_piece || !excerpt->sources ||
        !excerpt->trial_offsets || !excerpt->emphasis || !excerpt->part.offsets)
        return false;
    for (int32_t index = from; index < to; index++)
        if (whole->items[index].end > first)
            copy_item(excerpt, whole, index, first);
    return true;
}

static void excerpt_destroy(struct excerpt *excerpt) {
    free(excerpt->items);
    free(excerpt->pieces);
    free(excerpt->first_piece);
    free(excerpt->sources);
    free(excerpt->trial_offsets);
    free(excerpt->emphasis);
    free(excerpt->part.offsets);
}

/* Makes passes in the style that suits the whole part. If they gain nothing, it searches, with a
 * target that is usually only a little lower than the plan. False if out of memory. */
static bool lower_excerpt(struct meter *meter, struct excerpt *excerpt, const struct part *whole,
                          int64_t goal, uint64_t *random) {
    struct part *part = &excerpt->part;
    enum method method = leading_method(whole);
    struct trial start = whole->tunings[method].best;
    if (start.height) {
        start.height = INT64_MAX;
        part->tunings[method] = (struct tuning){start, start, 1};
    }
    if (!make_passes(meter, part, method, goal, FIRST_PASSES, excerpt->emphasis))
        return false;
    if (part->height < whole->height)
        return part->height <= goal || meter->job->command != KEEP_GOING ||
               make_passes(meter, part, method, goal, PASSES_AFTER_A_GAIN, excerpt->emphasis);
    if (part->count > MOST_ITEMS_FOR_A_SEARCH || part->has_gaps)
        return true;
    double share = random_below(random, 1);
    int64_t gain = (int64_t)((double)(part->height - goal) * share * share);
    meter->limit = min64(meter->limit, meter->steps + MOST_STEPS_PER_SEARCH);
    struct request request = {max64(part->height - 1 - gain, goal), EFFORT, random_bits(random),
                              meter, excerpt->trial_offsets};
    if (search_hulls(part, request) == FOUND)
        keep_if_lower(part, excerpt->trial_offsets);
    return true;
}

static int32_t mean_lifetime(const struct part *part) {
    int64_t sum = 0;
    for (const struct item *item = part->items; item < part->items + part->count; item++)
        sum += item->end - item->first;
    return (int32_t)(sum / part->count);
}

static void widen(struct part *part) {
    int64_t least = mean_lifetime(part), twice = 2 * (int64_t)part->margin;
    int64_t most = min64(WIDEST_MARGIN * least, (part->end - part->first) / 4);
    part->margin = (int32_t)(least <= twice && twice <= most ? twice : least);
}

enum repair_outcome repair(struct meter *meter, struct part *part, int64_t goal, uint64_t seed) {
    ASSERT(goal > 0 && goal < part->height && part->height < INT64_MAX);
    if (!part->margin)
        widen(part);
    uint64_t random = seed << 32;
    const struct item *highest = highest_item(part);
    int64_t before = (int64_t)(part->margin * (0.5 + random_below(&random, 1)));
    int64_t after = (int64_t)(part->margin * (0.5 + random_below(&random, 1)));
    int32_t first = (int32_t)max64(highest->first - before, part->first);
    int32_t end = (int32_t)min64(highest->end + after, part->end);
    struct excerpt excerpt;
    bool fine = excerpt_init(&excerpt, part, first, end) &&
                lower_excerpt(meter, &excerpt, part, goal, &random);
    meter->steps += STEPS_PER_SCANNED_ITEM * (int64_t)part->count +
                    STEPS_PER_COPIED_ITEM * (int64_t)excerpt.part.count;
    bool is_lower = fine && excerpt.part.height < part->height;
    if (is_lower) {
        for (int32_t index = 0; index < excerpt.part.count; index++)
            part->offsets[excerpt.sources[index]] = excerpt.part.offsets[index];
        part->height = height_of(part, part->offsets);
    } else {
        widen(part);
    }
    excerpt_destroy(&excerpt);
    return !fine ? NO_MEMORY_TO_REPAIR : is_lower ? REPAIRED : NOT_REPAIRED;
}
