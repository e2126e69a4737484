/* The inner loop of vmmem/planning/validation.py. It checks the planner's results, so it must share
 * no code with the rest of this folder.
 *
 * It follows rectangles through time. They are numbered by their lowest address, and the numbers of
 * the live ones are kept in a set. Those do not overlap each other, so a new one has to be compared
 * only with its two neighbours in the set. */
#include "support/base.h"

enum { LEVELS = 6, WORD_BITS = 64, NO_MEMBER = -1 };

/* Level 0 has a bit for each number. A bit of a higher level says that a word below is not 0. */
struct set {
    uint64_t *levels[LEVELS];
};

static void set_member(struct set *set, uint64_t number, bool is_member) {
    for (int level = 0; level < LEVELS; level++, number /= WORD_BITS) {
        uint64_t *word = &set->levels[level][number / WORD_BITS];
        uint64_t bit = (uint64_t)1 << number % WORD_BITS, others = *word & ~bit;
        *word = is_member ? others | bit : others;
        if (others)
            return;
    }
}

static uint64_t nearest_bit(uint64_t word, bool upwards) {
    return (uint64_t)(upwards ? __builtin_ctzll(word) : WORD_BITS - 1 - __builtin_clzll(word));
}

/* The nearest member above or below `number`, or NO_MEMBER. */
static int64_t neighbour(const struct set *set, uint64_t number, bool upwards) {
    for (int level = 0; level < LEVELS; level++, number /= WORD_BITS) {
        uint64_t below = ((uint64_t)1 << number % WORD_BITS) - 1;
        uint64_t word = set->levels[level][number / WORD_BITS] & (upwards ? ~below << 1 : below);
        if (!word)
            continue;
        number = number / WORD_BITS * WORD_BITS + nearest_bit(word, upwards);
        while (level--)
            number = number * WORD_BITS + nearest_bit(set->levels[level][number], upwards);
        return (int64_t)number;
    }
    return NO_MEMBER;
}

struct rectangle {
    int64_t lower, upper, bottom, top;
};

/* The rectangles are sorted by `bottom`. `by_lower` and `by_upper` list their numbers in those two
 * orders. `words` holds count / 32 + 2 * LEVELS zeros. Returns whether two overlap, and then puts
 * their numbers in `pair`. */
__attribute__((visibility("default"))) bool
vmmem_find_overlap(const struct rectangle *all, const int64_t *by_lower, const int64_t *by_upper,
                   uint64_t *words, int64_t pair[2], int64_t count) {
    ASSERT(count >= 0 && count < (int64_t)1 << 6 * LEVELS);
    struct set live;
    for (int64_t level = 0, length = count; level < LEVELS; level++, words += length) {
        live.levels[level] = words;
        length = length / WORD_BITS + 1;
    }
    for (const int64_t *next = by_lower; next < by_lower + count; next++) {
        const struct rectangle *new = &all[*next];
        ASSERT(new->lower < new->upper && new->bottom < new->top);
        for (; all[*by_upper].upper <= new->lower; by_upper++)
            set_member(&live, (uint64_t)*by_upper, false);
        for (int upwards = 0; upwards < 2; upwards++) {
            int64_t other = neighbour(&live, (uint64_t)*next, upwards);
            if (other != NO_MEMBER && all[other].bottom < new->top &&
                new->bottom < all[other].top) {
                pair[0] = other;
                pair[1] = *next;
                return true;
            }
        }
        set_member(&live, (uint64_t)*next, true);
    }
    return false;
}
