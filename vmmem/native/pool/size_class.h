/* Small blocks are rounded up to a multiple of 64 bytes, and from 2 KiB on to one of 16 sizes in
 * each doubling. That wastes under 6.25%, and nothing at sizes such as 768 x 4 x 3. */
#pragma once

#include "support/base.h"

#define SMALL_MAX (64 * KIB)

enum {
    SLOT_UNIT = 64,
    CLASS_STEP_BITS = 4,
    CLASS_COUNT = 112,
};

/* The size of the slots of a class. */
#define CLASS_SHIFT(size_class)                                                                    \
    ((size_class) >> CLASS_STEP_BITS ? ((size_class) >> CLASS_STEP_BITS) - 1 : 0)
#define CLASS_SLOT_SIZE(size_class)                                                                \
    (((size_t)((size_class) - (CLASS_SHIFT(size_class) << CLASS_STEP_BITS) + 1)                    \
      << CLASS_SHIFT(size_class)) *                                                                \
     SLOT_UNIT)

_Static_assert(CLASS_SLOT_SIZE(CLASS_COUNT - 1) == SMALL_MAX, "the classes end at SMALL_MAX");
_Static_assert(CLASS_COUNT <= UINT8_MAX, "the table below has one byte for each class");

extern uint8_t class_by_last_unit[SMALL_MAX / SLOT_UNIT];

/* If the size is a multiple of a power of two, so is its class's slot size. That is how a request
 * gets its alignment: its size is first rounded up to it. */
static inline size_t size_class_of(size_t nbytes) {
    ASSERT(nbytes >= 1 && nbytes <= SMALL_MAX);
    return class_by_last_unit[(nbytes - 1) / SLOT_UNIT];
}

static inline size_t class_slot_size(unsigned size_class) {
    ASSERT(size_class < CLASS_COUNT);
    return CLASS_SLOT_SIZE(size_class);
}
