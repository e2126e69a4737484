// The allocator of ONNX Runtime's environment. This is C++ because a failed allocation must throw:
// ONNX Runtime survives no other failure. The declarations follow version 18 of its C API.
#include <new>
#include <string>

#include "hooks/blocks.h"

namespace {

constexpr uint32_t API_VERSION = 18;
constexpr int LOG_WARNINGS = 2, DEVICE_ALLOCATOR = 0, DEFAULT_MEMORY = 0;

struct Status;
struct Env;
struct MemoryInfo;

struct ApiBase {
    void *const *(*get_api)(uint32_t version);
};

struct Adapter {
    uint32_t version;
    void *(*alloc)(Adapter *, size_t);
    void (*free)(Adapter *, void *);
    const MemoryInfo *(*info)(const Adapter *);
    void *(*reserve)(Adapter *, size_t);

    vmmem_allocator *allocator;
    Adapter *next;
};

void *const *api;
MemoryInfo *cpu_memory;
// Nothing tells when a session or its outputs have finished with an adapter. So no adapter is ever
// destroyed, and each keeps a reference to its allocator.
Adapter *adapters;
vmmem_allocator *registered;
std::string failure;

enum Slot {
    GET_ERROR_MESSAGE = 2,
    CREATE_ENV = 3,
    CREATE_CPU_MEMORY_INFO = 69,
    RELEASE_ENV = 92,
    RELEASE_STATUS = 93,
    REGISTER_ALLOCATOR = 176,
    UNREGISTER_ALLOCATOR = 177,
};

template <typename Result, typename... Arguments> Result call(Slot slot, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(api[slot])(arguments...);
}

template <typename... Arguments> bool succeeds(Slot slot, Arguments... arguments) {
    Status *status = call<Status *>(slot, arguments...);
    if (!status)
        return true;
    failure = call<const char *>(GET_ERROR_MESSAGE, status);
    call<void>(RELEASE_STATUS, status);
    return false;
}

struct AllocationFailed : std::bad_alloc {
    std::string message = std::string("vmmem: ") + vmmem_last_error();
    const char *what() const noexcept override { return message.c_str(); }
};

void *allocate(Adapter *adapter, size_t nbytes) {
    void *ptr;
    if (vmmem_hooks_alloc(adapter->allocator, nbytes, 0, &ptr) != VMMEM_OK)
        throw AllocationFailed();
    return ptr;
}

void deallocate(Adapter *, void *ptr) { vmmem_hooks_free(ptr); }

const MemoryInfo *describe(const Adapter *) { return cpu_memory; }

Adapter *adapter_for(vmmem_allocator *allocator) {
    for (Adapter *adapter = adapters; adapter; adapter = adapter->next)
        if (adapter->allocator == allocator)
            return adapter;
    adapters =
        new Adapter{API_VERSION, allocate, deallocate, describe, allocate, allocator, adapters};
    vmmem_allocator_ref(allocator);
    return adapters;
}

bool replace_allocator(Env *env, vmmem_allocator *allocator) {
    if (!cpu_memory &&
        !succeeds(CREATE_CPU_MEMORY_INFO, DEVICE_ALLOCATOR, DEFAULT_MEMORY, &cpu_memory))
        return false;
    if (registered && !succeeds(UNREGISTER_ALLOCATOR, env, cpu_memory))
        return false;
    registered = nullptr;
    if (allocator && !succeeds(REGISTER_ALLOCATOR, env, adapter_for(allocator)))
        return false;
    registered = allocator;
    return true;
}

} // namespace

// ONNX Runtime's Python module does not export its C API. It does pass the API to a library of
// custom operators, so this library poses as one.
EXPORT Status *RegisterCustomOps(void *, const ApiBase *base) {
    api = base->get_api(API_VERSION);
    return nullptr;
}

// NULL uninstalls the hook. Returns NULL, or the reason for failing.
EXPORT const char *vmmem_onnxruntime_select(vmmem_allocator *allocator) {
    if (!api)
        return "it does not offer version 18 of its C API";
    // A session that another thread creates in the middle of a replacement would miss the hook.
    if (allocator == registered)
        return nullptr;
    Env *env;
    if (!succeeds(CREATE_ENV, LOG_WARNINGS, "vmmem", &env))
        return failure.c_str();
    bool replaced = replace_allocator(env, allocator);
    call<void>(RELEASE_ENV, env);
    return replaced ? nullptr : failure.c_str();
}
