/* Tables of handles, in which a destroyed handle is recognised until it is reused. */
#include "sim.h"

void *add_handle(struct handle_table *table, void *object) {
    struct slot *slot = table->free;
    if (slot)
        table->free = slot->next_free;
    else
        slot = checked(table->used < MAX_HANDLES ? &table->slots[table->used++] : NULL);
    slot->object = object;
    return slot;
}

void *find_handle(const struct handle_table *table, const void *handle) {
    uintptr_t offset = (uintptr_t)handle - (uintptr_t)table->slots;
    bool is_slot = offset < sizeof table->slots && offset % sizeof(struct slot) == 0;
    return is_slot ? ((const struct slot *)handle)->object : NULL;
}

void remove_handle(struct handle_table *table, void *handle) {
    struct slot *slot = handle;
    *slot = (struct slot){.next_free = table->free};
    table->free = slot;
}
