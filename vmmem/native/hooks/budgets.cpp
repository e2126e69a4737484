// Finds the budget of the code that is allocating.
//
// The open blocks are in a context variable (see vmmem/manager.py), so that asyncio tasks which
// take turns on one thread each have their own. Reading it needs the GIL. PyTorch and ONNX Runtime
// allocate without that, and waiting for it on each allocation would make them crawl.
//
// So each thread keeps a copy of what it last read. Python counts the times that a thread has
// changed contexts, and only the thread itself writes that count, so it can read it with no GIL.
// While the count stays the same, so does the context, and the copy is good.
#include <Python.h>

#include "hooks/budgets.h"

#include <vector>

#include "hooks/blocks.h"
#include "support/assert.h"

std::atomic<size_t> open_cpu_budgets, open_cuda_budgets;

namespace {

const char CAPSULE_NAME[] = "vmmem.budget";

PyObject *get_tables, *budget_key;
size_t context_version_offset;

struct ContextCopy {
    // A thread that calls Python from C gets a new state each time. No state's id is 0.
    uint64_t state_id = 0, context_version = 0;
    std::vector<std::weak_ptr<Budget>> budgets; // the latest first
};

thread_local ContextCopy this_threads_copy;

uint64_t context_version(PyThreadState *state) {
    ASSERT(context_version_offset);
    return *reinterpret_cast<uint64_t *>(reinterpret_cast<char *>(state) + context_version_offset);
}

std::shared_ptr<Budget> *budget_in(PyObject *capsule) {
    void *budget = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    ASSERT(budget);
    return static_cast<std::shared_ptr<Budget> *>(budget);
}

void end_budget(PyObject *capsule) {
    std::shared_ptr<Budget> *budget = budget_in(capsule);
    (*budget)->ended = true;
    open_budgets_like((*budget)->device)--;
    delete budget;
}

// With the GIL. No Python code runs here, because NumPy may be in the middle of making an array.
void read_context(ContextCopy &copy) {
    PyThreadState *state = PyThreadState_Get();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *tables = PyObject_CallNoArgs(get_tables);
    ASSERT(tables && PyTuple_CheckExact(tables));
    copy.state_id = PyThreadState_GetID(state);
    copy.context_version = context_version(state);
    copy.budgets.clear();
    for (Py_ssize_t index = 0; index < PyTuple_Size(tables); index++) {
        PyObject *table = PyTuple_GetItem(tables, index);
        // On free-threaded Python, another thread may end the block between these two calls.
        PyObject *capsule =
            PyDict_Contains(table, budget_key) ? PyObject_GetItem(table, budget_key) : nullptr;
        PyErr_Clear();
        if (capsule)
            copy.budgets.push_back(*budget_in(capsule));
        Py_XDECREF(capsule);
    }
    Py_DECREF(tables);
    PyErr_Restore(type, value, traceback);
}

} // namespace

std::shared_ptr<Budget> find_budget(vmmem_device device) {
    // A library's own worker threads have no state. At exit, Python frees those of daemon threads.
    PyThreadState *state = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
    if (!state)
        return nullptr;
    ContextCopy &copy = this_threads_copy;
    if (copy.state_id != PyThreadState_GetID(state) ||
        copy.context_version != context_version(state)) {
        PyGILState_STATE gil = PyGILState_Ensure();
        read_context(copy);
        PyGILState_Release(gil);
    }
    for (const std::weak_ptr<Budget> &entry : copy.budgets) {
        std::shared_ptr<Budget> budget = entry.lock();
        if (budget && !budget->ended && budget->device.type == device.type &&
            budget->device.id == device.id)
            return budget;
    }
    return nullptr;
}

vmmem_allocator *vmmem_hooks_ref_cuda_budget(int device_id) {
    std::shared_ptr<Budget> budget = budget_in_force({VMMEM_CUDA, device_id});
    if (!budget)
        return nullptr;
    vmmem_allocator_ref(budget->allocator);
    return budget->allocator;
}

// `get` returns the tables of the open blocks, in which a budget is under `key`. `offset` is that
// of `context_ver` in a PyThreadState. This comes before the first budget.
EXPORT void vmmem_budgets_configure(PyObject *get, PyObject *key, size_t offset) {
    if (get_tables) // two threads entered their first blocks together
        return;
    budget_key = Py_NewRef(key);
    context_version_offset = offset;
    get_tables = Py_NewRef(get);
}

// A capsule for the table of a block that the caller is entering. The budget ends with it.
EXPORT PyObject *vmmem_budgets_open(vmmem_allocator *allocator) try {
    vmmem_device device = vmmem_allocator_get_device(allocator);
    ASSERT(get_tables && (device.type == VMMEM_CPU || device.type == VMMEM_CUDA));
    auto budget = std::make_unique<std::shared_ptr<Budget>>(std::make_shared<Budget>(allocator));
    PyObject *capsule = PyCapsule_New(budget.get(), CAPSULE_NAME, end_budget);
    if (capsule) {
        budget.release();
        if (device.type == VMMEM_CPU)
            hooks_require_the_route();
        open_budgets_like(device)++;
    }
    return capsule;
} catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
}

// Call this once the capsule is in its table. Setting a variable is no change of context.
EXPORT void vmmem_budgets_reread(void) { read_context(this_threads_copy); }
