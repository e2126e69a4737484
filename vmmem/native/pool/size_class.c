#include "pool/size_class.h"

struct class_table plain_classes, staggered_classes;

__attribute__((constructor)) static void fill_tables(void) {
    for (unsigned unit = 0, size_class = 0; unit < SMALL_MAX / SLOT_UNIT; unit++) {
        size_class += unit * SLOT_UNIT == class_slot_size(size_class);
        size_t size = class_slot_size(size_class);
        plain_classes.by_last_unit[unit] = (uint8_t)size_class;
        staggered_classes.by_last_unit[unit] =
            (uint8_t)(size % STAGGERED_STEP ? size_class
                                            : PLAIN_CLASSES - 1 + size / STAGGERED_STEP);
    }
}
