// The devices, and the allocators of each.
#include "device.h"

namespace vmmem_torch {
namespace {

// The allocators that install() was given, by device. Each holds a reference.
auto &chosen = *new std::map<int, vmmem_allocator *>;

// Building the message inline would slow every allocation.
[[noreturn]] C10_NOINLINE void refuse_device(DeviceIndex index) {
    C10_THROW_ERROR(Error,
                    c10::str("Invalid device argument ", int(index), ": did you call init?"));
}

} // namespace

void choose_allocator(vmmem_allocator *allocator) {
    vmmem_allocator_ref(allocator);
    int index = vmmem_allocator_get_device(allocator).id;
    vmmem_allocator_unref(std::exchange(chosen[index], allocator));
}

void create_devices(int count) {
    for (int index = devices.size(); index < count; index++)
        devices.push_back(new Device(index));
}

Device &device_at(DeviceIndex index) {
    if (C10_UNLIKELY(index < 0 || size_t(index) >= devices.size()))
        refuse_device(index);
    return *devices[index];
}

// A device keeps the allocator that it first had, so that its blocks can be freed to it.
vmmem_allocator *open(Device &device) {
    if (vmmem_allocator *opened = device.allocator; C10_LIKELY(opened))
        return opened;
    vmmem_allocator *allocator, *none = nullptr;
    if (auto given = chosen.find(device.index); given != chosen.end())
        vmmem_allocator_ref(allocator = given->second);
    else
        throw_unless_ok(
            vmmem_manager_get_or_create({VMMEM_CUDA, device.index}, VMMEM_DEFAULT, &allocator));
    if (!device.allocator.compare_exchange_strong(none, allocator)) {
        vmmem_allocator_unref(allocator);
        return none;
    }
    apply_memory_fraction(device); // it may have been set already, or come from the environment
    update_history(device);
    return allocator;
}

Allocators allocators_of(Device &device) {
    vmmem_allocator *usual = device.allocator;
    if (!usual)
        return {};
    Allocators allocators = {{Budget(), usual}}; // it owns nothing, since the device never ends
    for (Budget &budget : living_budgets(device.index))
        if (budget.get() != usual)
            allocators.push_back(std::move(budget));
    return allocators;
}

vmmem_allocator *owner_among(const Allocators &allocators, const void *ptr) {
    for (const auto &allocator : allocators)
        if (vmmem_allocator_owns(allocator.get(), ptr))
            return allocator.get();
    return nullptr;
}

} // namespace vmmem_torch
