/* Small blocks are rounded up to a multiple of 64 bytes, and from 2 KiB on to one of 16 sizes in
 * each doubling. That wastes under 6.25%, and nothing at sizes such as 768 x 4 x 3.
 *
 * Slots whose size is a multiple of 2 KiB would all start on one or two sets of the processor's
 * first cache. Each such *plain* class therefore has a *staggered* twin, whose slots are 64 bytes
 * longer. */
#pragma once

#include "support/base.h"

#define SMALL_MAX (64 * KIB)
#define STAGGERED_STEP (2 * KIB)

enum {
    SLOT_UNIT = 64,
    CLASS_STEP_BITS = 4,
    PLAIN_CLASSES = 112,
    CLASS_COUNT = PLAIN_CLASSES + SMALL_MAX / STAGGERED_STEP,
};

#define LARGEST_SLOT (SMALL_MAX + SLOT_UNIT)

/* The size of the slots of a plain class. */
#define CLASS_SHIFT(size_class)                                                                    \
    ((size_class) >> CLASS_STEP_BITS ? ((size_class) >> CLASS_STEP_BITS) - 1 : 0)
#define CLASS_SLOT_SIZE(size_class)                                                                \
    (((size_t)((size_class) - (CLASS_SHIFT(size_class) << CLASS_STEP_BITS) + 1)                    \
      << CLASS_SHIFT(size_class)) *                                                                \
     SLOT_UNIT)

_Static_assert(CLASS_SLOT_SIZE(PLAIN_CLASSES - 1) == SMALL_MAX, "the classes end at SMALL_MAX");
_Static_assert(CLASS_COUNT <= UINT8_MAX, "a table has one byte for each class");

struct class_table {
    uint8_t by_last_unit[SMALL_MAX / SLOT_UNIT];
};

/* In the first, if a size is a multiple of a power of two, so is its class's slot size. That is how
 * a request gets its alignment: its size is first rounded up to it. The second has the twins. */
extern struct class_table plain_classes, staggered_classes;

static inline unsigned size_class_of(const struct class_table *table, size_t nbytes) {
    ASSERT(nbytes >= 1 && nbytes <= SMALL_MAX);
    return table->by_last_unit[(nbytes - 1) / SLOT_UNIT];
}

static inline bool class_is_staggered(unsigned size_class) { return size_class >= PLAIN_CLASSES; }

static inline size_t class_slot_size(unsigned size_class) {
    ASSERT(size_class < CLASS_COUNT);
    return class_is_staggered(size_class)
               ? (size_class - PLAIN_CLASSES + 1) * STAGGERED_STEP + SLOT_UNIT
               : CLASS_SLOT_SIZE(size_class);
}
