#include "manager/devices.h"

#include "manager/registry.h"
#include "manager/settings.h"
#include "support/error.h"

struct device_entry cpu_entry = {.device = {VMMEM_CPU, 0}};

typedef void (*preparer)(vmmem_allocator *);
static _Atomic preparer prepare_new_allocator;

static struct device_entry *find_entry(vmmem_device device) {
    struct device_entry *entry = &cpu_entry;
    while (entry && !same_device(entry->device, device))
        entry = load_acquire(&entry->next);
    return entry;
}

static struct device_entry *find_or_add_entry(vmmem_device device) {
    struct device_entry *entry = &cpu_entry;
    while (!same_device(entry->device, device)) {
        struct device_entry *next = load_acquire(&entry->next);
        if (next) {
            entry = next;
            continue;
        }
        struct device_entry *added = calloc(1, sizeof *added);
        if (!added)
            return NULL;
        added->device = device;
        if (!atomic_compare_exchange_strong(&entry->next, &next, added))
            free(added);
    }
    return entry;
}

/* The result carries no reference. */
static vmmem_allocator *peek(vmmem_device device, vmmem_allocator_type type) {
    struct device_entry *entry = find_entry(device);
    return entry ? load_acquire(&entry->allocators[type]) : NULL;
}

vmmem_allocator *manager_builtin_default(vmmem_device device) {
    struct device_entry *entry = find_entry(device);
    if (!entry)
        return NULL;
    vmmem_allocator *chosen = load_acquire(&entry->allocators[VMMEM_DEFAULT]);
    bool builtin = chosen == load_relaxed(&entry->allocators[VMMEM_POOLED]) ||
                   chosen == load_relaxed(&entry->allocators[VMMEM_NAIVE]);
    return builtin ? chosen : NULL;
}

/* A default that a user set may be replaced, and freed, at any moment. Replacing takes this same
 * lock, so the table's reference cannot go between reading the pointer and adding ours. */
vmmem_allocator *manager_ref_default(vmmem_device device) {
    pthread_mutex_lock(&registry_lock);
    vmmem_allocator *chosen;
    while ((chosen = peek(device, VMMEM_DEFAULT)) && !registry_lock_allocator(chosen))
        continue;
    if (chosen) {
        ASSERT(chosen->references);
        chosen->references++;
        allocator_unlock(chosen);
    }
    pthread_mutex_unlock(&registry_lock);
    return chosen;
}

/* Of several threads that create an allocator at once, one wins and the others drop theirs. */
static vmmem_status create_in_table(vmmem_device device, vmmem_allocator_type type) {
    vmmem_allocator *created, *none = NULL;
    TRY(vmmem_allocator_create(device, type, &created));
    bool is_cpu_pool = device.type == VMMEM_CPU && type == VMMEM_POOLED;
    vmmem_status status = is_cpu_pool ? apply_environment(created) : VMMEM_OK;
    if (status != VMMEM_OK) {
        vmmem_allocator_unref(created);
        return status;
    }
    struct device_entry *entry = find_or_add_entry(device);
    if (!entry || !atomic_compare_exchange_strong(&entry->allocators[type], &none, created))
        vmmem_allocator_unref(created);
    else if (prepare_new_allocator)
        load_acquire (&prepare_new_allocator)(created);
    return entry ? VMMEM_OK : fail_bookkeeping();
}

vmmem_status vmmem_manager_on_create(preparer prepare) {
    preparer none = NULL;
    if (prepare && atomic_compare_exchange_strong(&prepare_new_allocator, &none, prepare))
        return VMMEM_OK;
    return fail(VMMEM_INVALID_ARGUMENT,
                prepare ? "the manager has such a function already" : "prepare is NULL");
}

static void make_pool_default_if_none(struct device_entry *entry) {
    vmmem_allocator *pool = load_acquire(&entry->allocators[VMMEM_POOLED]), *none = NULL;
    if (!pool || load_acquire(&entry->allocators[VMMEM_DEFAULT]))
        return;
    vmmem_allocator_ref(pool);
    if (!atomic_compare_exchange_strong(&entry->allocators[VMMEM_DEFAULT], &none, pool))
        vmmem_allocator_unref(pool);
}

static vmmem_status check_type(vmmem_allocator_type type) {
    if ((unsigned)type <= VMMEM_POOLED)
        return VMMEM_OK;
    return fail(VMMEM_INVALID_ARGUMENT, "type must be 0 (default), 1 (naive) or 2 (pooled), got %d",
                type);
}

vmmem_status vmmem_manager_get_or_create(vmmem_device device, vmmem_allocator_type type,
                                         vmmem_allocator **allocator) {
    TRY(check_type(type));
    vmmem_allocator_type kind = type == VMMEM_DEFAULT ? VMMEM_POOLED : type;
    if (!peek(device, type) && !peek(device, kind))
        TRY(create_in_table(device, kind));
    make_pool_default_if_none(find_entry(device));
    return vmmem_manager_get(device, type, allocator);
}

vmmem_status vmmem_manager_get(vmmem_device device, vmmem_allocator_type type,
                               vmmem_allocator **allocator) {
    static const char *const adjectives[] = {"", "naive ", "pooled "};
    TRY(check_type(type));
    vmmem_allocator *found = type == VMMEM_DEFAULT ? manager_ref_default(device) : NULL;
    if (!found && (found = peek(device, type == VMMEM_DEFAULT ? VMMEM_NAIVE : type)))
        vmmem_allocator_ref(found);
    if (!found)
        return fail(VMMEM_NOT_FOUND, "no %sallocator has been created for device %s",
                    adjectives[type], device_name(device).text);
    *allocator = found;
    return VMMEM_OK;
}

vmmem_status vmmem_manager_set_default(vmmem_allocator *allocator) {
    struct device_entry *entry = find_or_add_entry(allocator->device);
    if (!entry)
        return fail_bookkeeping();
    vmmem_allocator_ref(allocator);
    pthread_mutex_lock(&registry_lock);
    vmmem_allocator *former = atomic_exchange(&entry->allocators[VMMEM_DEFAULT], allocator);
    pthread_mutex_unlock(&registry_lock);
    vmmem_allocator_unref(former);
    return VMMEM_OK;
}

bool vmmem_manager_is_default(const vmmem_allocator *allocator) {
    return peek(allocator->device, VMMEM_DEFAULT) == allocator;
}

size_t vmmem_manager_clear(void) { return registry_release(NULL); }
