#include "pool/size_class.h"

uint8_t class_by_last_unit[SMALL_MAX / SLOT_UNIT];

__attribute__((constructor)) static void fill_table(void) {
    for (size_t unit = 0, size_class = 0; unit < SMALL_MAX / SLOT_UNIT; unit++) {
        size_class += unit * SLOT_UNIT == class_slot_size((unsigned)size_class);
        class_by_last_unit[unit] = (uint8_t)size_class;
    }
}
