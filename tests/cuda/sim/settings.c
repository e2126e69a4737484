/* The settings, from the environment and from tests. */
#include "sim.h"

struct settings settings;

static const struct setting {
    const char *variable;
    size_t *value, fallback;
} table[] = {
    {"CUDA_SIM_DEVICES", &settings.devices, 1},
    {"CUDA_SIM_HIDDEN_DEVICES", &settings.hidden_devices, 0},
    {"CUDA_SIM_MEMORY", &settings.memory, (size_t)4 << 30},
    {"CUDA_SIM_GRANULARITY", &settings.granularity, 2 << 20},
    {"CUDA_SIM_POLLS", &settings.polls, 1000},
    {"CUDA_SIM_PAGEABLE_LATE", &settings.pageable_is_late, 0},
    {"CUDA_SIM_SYNCHRONIZE", &settings.synchronize, 0},
    {"CUDA_SIM_BLANK_KERNELS", &settings.blank_kernels, 0},
    {"CUDA_SIM_MAPS_IN_CAPTURE", &settings.maps_in_capture, 0},
    {"CUDA_SIM_NO_VMM", &settings.no_vmm, 0},
    {"CUDA_SIM_NO_PEER", &settings.no_peer, 0},
    {"CUDA_SIM_NO_RDMA", &settings.no_rdma, 0},
    {"CUDA_SIM_NO_EXPORT", &settings.no_export, 0},
    {"CUDA_SIM_INTEGRATED", &settings.integrated, 0},
    {"CUDA_SIM_VMM_REFUSED", &settings.vmm_refused, REFUSE_NOTHING},
    {"CUDA_SIM_RDMA_ERROR", &settings.rdma_error, CUDA_SUCCESS},
};

enum { SETTINGS = sizeof table / sizeof *table };

void read_settings(void) {
    for (const struct setting *setting = table; setting < table + SETTINGS; setting++) {
        const char *text = getenv(setting->variable);
        *setting->value = text && *text ? strtoull(text, NULL, 0) : setting->fallback;
    }
    settings.devices = settings.devices < MAX_DEVICES ? settings.devices : MAX_DEVICES;
}

/* Exchanges a setting with `*value`, after cuInit. Returns whether there is such a setting. */
bool cuSimExchangeSetting(const char *variable, size_t *value) {
    for (const struct setting *setting = table; setting < table + SETTINGS; setting++) {
        if (strcmp(setting->variable, variable) != 0)
            continue;
        pthread_mutex_lock(&driver_lock);
        size_t previous = *setting->value;
        *setting->value = *value;
        *value = previous;
        pthread_mutex_unlock(&driver_lock);
        return true;
    }
    return false;
}

void cuSimSetPageableLate(int late) { settings.pageable_is_late = late; }
