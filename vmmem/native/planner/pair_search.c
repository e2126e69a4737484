/* An exact search that assumes nothing about the items' shapes.
 *
 * Of two pieces that are live together, one must be under the other. The search keeps a lowest and
 * a highest offset for each item, and looks at the plan in which every item is at its lowest. If no
 * pieces overlap there, it is done. Otherwise it takes a pair that do, and tries each of their two
 * orders in turn. An order raises the lowest offset of one item and lowers the highest offset of
 * the other, and the change spreads through the orders that were chosen before.
 *
 * Orders can form a cycle in which each item pushes the next one up for ever. Moving every item by
 * the least common multiple of the alignments changes nothing between them. So if a cycle has
 * pushed an item that far, it would never stop, and the order is impossible. */
#include "planner/planner.h"

enum { MOST_PIECES = 2000, MOST_PAIRS = 50000, LONGEST_LOG = 1 << 20 };
enum { STEPS_PER_PAIR = 3, STEPS_PER_PUSH = 10 };

/* An item's highest offset is stored negated. Both of its bounds then only rise, and the same code
 * serves for both. */
enum side { LOWEST, HIGHEST };

/* Two pieces that are live together. For item[k]'s to be under the other, the other item's offset
 * must be at least distance[k] greater. */
struct pair {
    int32_t item[2];
    int64_t distance[2];
};

/* A choice for one pair. A change to item[side]'s bound on that side pushes the other item's. */
struct order {
    int32_t item[2]; /* the one under, and the one above */
    int64_t distance;
    int32_t older[2]; /* for each side, the previous order of item[side], or -1 */
    const struct pair *pair;
    int32_t under; /* which of the pair's items is under */
    bool is_second_try;
    int32_t log_length; /* before this order */
};

struct node {
    int64_t bound[2];
    int32_t newest[2]; /* for each side, the latest order through which it pushes, or -1 */
    bool is_pending;
};

struct logged {
    int64_t *bound, before;
};

struct pair_search {
    const struct part *part;
    struct meter *meter;
    struct node *nodes; /* one for each item */
    struct pair *pairs;
    struct order *orders; /* a stack */
    struct logged *log;
    int32_t *pending; /* the items whose change has not spread yet */
    int32_t pair_count, order_count, log_length, pending_count;
    int64_t period; /* the least common multiple of the alignments, or INT64_MAX */
};

/* ---- Bounds ---- */

/* Applies one order to one side. It returns FOUND if the pushed item still has some offset. */
static enum outcome push(struct pair_search *search, const struct order *order, enum side side) {
    int32_t index = order->item[!side];
    struct node *node = &search->nodes[index];
    int64_t bound = search->nodes[order->item[side]].bound[side] + order->distance;
    search->meter->steps += STEPS_PER_PUSH;
    if (bound <= node->bound[side])
        return FOUND;
    if (bound > -node->bound[!side])
        return IMPOSSIBLE;
    if (search->log_length == LONGEST_LOG)
        return TOO_LARGE;
    search->log[search->log_length++] = (struct logged){&node->bound[side], node->bound[side]};
    const struct item *item = &search->part->items[index];
    node->bound[side] = side == LOWEST ? aligned(item, bound) : -highest_aligned(item, -bound);
    if (!node->is_pending)
        search->pending[search->pending_count++] = index;
    node->is_pending = true;
    return FOUND;
}

/* Applies the newest order to one side, with all that follows from it. */
static enum outcome spread(struct pair_search *search, enum side side) {
    const struct order *newest = &search->orders[search->order_count - 1];
    const int64_t *origin = &search->nodes[newest->item[side]].bound[side], before = *origin;
    enum outcome outcome = push(search, newest, side);
    while (search->pending_count) {
        struct node *node = &search->nodes[search->pending[--search->pending_count]];
        node->is_pending = false;
        for (int32_t next = node->newest[side]; next >= 0 && outcome == FOUND;
             next = search->orders[next].older[side])
            outcome = push(search, &search->orders[next], side);
        if (*origin - before >= search->period)
            outcome = IMPOSSIBLE;
    }
    return outcome;
}

static enum outcome add_order(struct pair_search *search, const struct pair *pair, int32_t under,
                              bool is_second_try) {
    ASSERT(search->order_count < search->pair_count); /* an ordered pair never overlaps again */
    struct order *order = &search->orders[search->order_count];
    *order = (struct order){
        .item = {pair->item[under], pair->item[!under]},
        .distance = pair->distance[under],
        .pair = pair,
        .under = under,
        .is_second_try = is_second_try,
        .log_length = search->log_length,
    };
    for (int side = LOWEST; side <= HIGHEST; side++) {
        order->older[side] = search->nodes[order->item[side]].newest[side];
        search->nodes[order->item[side]].newest[side] = search->order_count;
    }
    search->order_count++;
    enum outcome outcome = spread(search, LOWEST);
    return outcome == FOUND ? spread(search, HIGHEST) : outcome;
}

static struct order undo_order(struct pair_search *search) {
    struct order order = search->orders[--search->order_count];
    for (int side = LOWEST; side <= HIGHEST; side++)
        search->nodes[order.item[side]].newest[side] = order.older[side];
    while (search->log_length > order.log_length) {
        struct logged last = search->log[--search->log_length];
        *last.bound = last.before;
    }
    return order;
}

/* ---- Choices ---- */

/* How far above its lowest offset the pair's item `under` could be, with the other on top of it. */
static int64_t room(const struct pair_search *search, const struct pair *pair, int32_t under) {
    return -search->nodes[pair->item[!under]].bound[HIGHEST] - pair->distance[under] -
           search->nodes[pair->item[under]].bound[LOWEST];
}

/* Of the pairs that overlap, one that has only one possible order, or else the one with the least
 * room. NULL if none overlap. */
static const struct pair *tightest_overlap(const struct pair_search *search) {
    const struct pair *tightest = NULL;
    double least = 0;
    search->meter->steps += STEPS_PER_PAIR * search->pair_count;
    for (const struct pair *pair = search->pairs; pair < search->pairs + search->pair_count;
         pair++) {
        int64_t apart =
            search->nodes[pair->item[1]].bound[LOWEST] - search->nodes[pair->item[0]].bound[LOWEST];
        if (apart >= pair->distance[0] || -apart >= pair->distance[1])
            continue;
        int64_t one = room(search, pair, 0), other = room(search, pair, 1);
        if (one < 0 || other < 0)
            return pair;
        double both = (double)(one + 1) * (double)(other + 1);
        if (!tightest || both < least) {
            tightest = pair;
            least = both;
        }
    }
    return tightest;
}

static enum outcome order_pairs(struct pair_search *search, int64_t effort) {
    for (const struct pair *pair; (pair = tightest_overlap(search));) {
        enum outcome outcome =
            add_order(search, pair, room(search, pair, 1) > room(search, pair, 0), false);
        while (outcome == IMPOSSIBLE && search->order_count) {
            struct order failed = undo_order(search);
            if (failed.is_second_try)
                continue;
            effort--;
            outcome = add_order(search, failed.pair, !failed.under, true);
        }
        if (outcome != FOUND)
            return outcome;
        if (effort < 0 || must_stop(search->meter))
            return UNDECIDED;
    }
    return FOUND;
}

/* ---- Setting up ---- */

/* Adds the pairs between two items' pieces. False if there are too many. */
static bool add_pairs(struct pair_search *search, int32_t a, int32_t b) {
    const struct part *part = search->part;
    for (const struct piece *x = pieces_of(part, a); x < pieces_of(part, a + 1); x++)
        for (const struct piece *y = pieces_of(part, b); y < pieces_of(part, b + 1); y++) {
            search->meter->steps += STEPS_PER_PAIR;
            if (x->first >= y->end || y->first >= x->end)
                continue;
            if (search->pair_count == MOST_PAIRS)
                return false;
            search->pairs[search->pair_count++] =
                (struct pair){{a, b}, {x->padded_top - y->bottom, y->padded_top - x->bottom}};
        }
    return true;
}

/* False if there are too many pairs. */
static bool set_up(struct pair_search *search, int64_t capacity) {
    const struct part *part = search->part;
    for (int32_t index = 0; index < part->count; index++) {
        const struct item *item = &part->items[index];
        int64_t fixed = item->fixed_offset;
        int64_t highest = fixed == NOT_FIXED ? highest_aligned(item, capacity - item->size) : fixed;
        search->nodes[index] = (struct node){{max64(fixed, 0), -highest}, {-1, -1}, false};
        int64_t factor = item->alignment / greatest_common_divisor(item->alignment, search->period);
        if (__builtin_mul_overflow(search->period, factor, &search->period))
            search->period = INT64_MAX;
        for (int32_t other = index + 1; other < part->count && conflict(item, &part->items[other]);
             other++)
            if (!add_pairs(search, index, other))
                return false;
    }
    return true;
}

enum outcome search_pairs(const struct part *part, struct request request) {
    if (pieces_of(part, part->count) - pieces_of(part, 0) > MOST_PIECES)
        return TOO_LARGE;
    struct pair_search search = {
        .part = part,
        .meter = request.meter,
        .nodes = malloc((size_t)part->count * sizeof *search.nodes),
        .pairs = malloc(MOST_PAIRS * sizeof *search.pairs),
        .orders = malloc(MOST_PAIRS * sizeof *search.orders),
        .log = malloc(LONGEST_LOG * sizeof *search.log),
        .pending = malloc((size_t)part->count * sizeof *search.pending),
        .period = 1,
    };
    enum outcome outcome = TOO_LARGE;
    if (search.nodes && search.pairs && search.orders && search.log && search.pending &&
        set_up(&search, request.capacity))
        outcome = order_pairs(&search, request.effort);
    for (int32_t index = 0; outcome == FOUND && index < part->count; index++)
        request.offsets[index] = search.nodes[index].bound[LOWEST];
    free(search.nodes);
    free(search.pairs);
    free(search.orders);
    free(search.log);
    free(search.pending);
    return outcome;
}
