/* The Relax VM's two allocation builtins, and tvm-ffi's environment allocator.
 *
 * A VM keeps the builtins that it first bound. So the hook's are never removed, and pass on to
 * TVM's any call that they do not serve. The hook's alloc_storage returns a tensor and TVM's
 * returns a Storage, which is how alloc_tensor tells them apart. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "hooks/blocks.h"
#include "hooks/tvm_abi.h"

enum { STORAGE_VM, STORAGE_SHAPE, STORAGE_DEVICE, STORAGE_DTYPE, STORAGE_SCOPE, STORAGE_ARGS };
enum { TENSOR_STORAGE, TENSOR_OFFSET, TENSOR_SHAPE, TENSOR_DTYPE, TENSOR_ARGS };
enum { DL_UINT = 1, MAX_RANK = 64 };

/* Beside tvm-ffi's 0 for success and -1 for failure: the call is to be passed on. */
enum { NOT_SERVED = 1 };

static struct ffi_api ffi;
static struct ffi_object *tvm_alloc_storage, *tvm_alloc_tensor, *empty_shape;
static _Atomic(ffi_tensor_allocator) earlier_env_allocator;

/* ---- The selected allocator ----
 *
 * One thread may switch the hook, and drop the earlier allocator, just after another has read
 * `selected`. The switch cannot wait for that allocation, which may need the GIL for a Python
 * backend. So if any allocation is in progress, the switch makes the earlier handle permanent.
 * Otherwise, as is usual, that allocator is freed with its last reference and its last tensor. */

static _Atomic(vmmem_allocator *) selected; /* holds a reference */
static atomic_size_t allocations_in_progress;

/* The result, which is NULL if the hook is off, stays valid until end_allocation. */
static vmmem_allocator *begin_allocation(void) {
    allocations_in_progress++;
    return selected;
}

static void end_allocation(void) { allocations_in_progress--; }

static bool is_serving(void) { return selected || vmmem_hooks_have_budget(); }

static void select_allocator(vmmem_allocator *allocator) {
    if (allocator)
        vmmem_allocator_ref(allocator);
    vmmem_allocator *earlier = atomic_exchange(&selected, allocator);
    if (earlier && allocations_in_progress)
        vmmem_allocator_keep_handle(earlier);
    vmmem_allocator_unref(earlier);
}

/* ---- Tensors ---- */

struct owned_tensor {
    struct dl_versioned managed;
    int64_t dims[]; /* the shape, then the strides */
};

/* False if an extent is negative or the size overflows. */
static bool measure(const struct dl_tensor *tensor, size_t *nbytes) {
    /* TVM gives a whole byte to each element of its old boolean type. */
    bool old_bool = tensor->code == DL_UINT && tensor->bits == 1 && tensor->lanes == 1;
    int64_t bits = old_bool ? 8 : tensor->bits * tensor->lanes;
    for (int axis = 0; axis < tensor->ndim; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bits, tensor->shape[axis], &bits))
            return false;
    *nbytes = ((size_t)bits + 7) / 8;
    return true;
}

static void lay_out_in_rows(struct dl_tensor *tensor) {
    uint64_t stride = 1;
    for (int axis = tensor->ndim; axis-- > 0; stride *= (uint64_t)tensor->shape[axis])
        tensor->strides[axis] = (int64_t)stride;
}

static void delete_tensor(struct dl_versioned *managed) {
    vmmem_hooks_free(managed->tensor.data);
    free(managed);
}

static int fail(void *context, ffi_set_error set_error, const char *kind, const char *message) {
    set_error(context, kind, message);
    return -1;
}

static int new_tensor(const struct dl_tensor *prototype, struct dl_versioned **result,
                      void *context, ffi_set_error set_error) {
    size_t nbytes, ndim = (size_t)prototype->ndim;
    if (prototype->ndim < 0 || !measure(prototype, &nbytes))
        return fail(context, set_error, "ValueError", "vmmem: the shape is negative or too large");
    struct owned_tensor *owned = malloc(sizeof *owned + 2 * ndim * sizeof(int64_t));
    if (!owned)
        return fail(context, set_error, "MemoryError", "vmmem: no memory for a tensor's shape");
    owned->managed = (struct dl_versioned){DL_MAJOR, DL_MINOR, NULL, delete_tensor, 0, *prototype};
    struct dl_tensor *tensor = &owned->managed.tensor;
    tensor->shape = owned->dims;
    tensor->strides = owned->dims + ndim;
    tensor->byte_offset = 0;
    for (size_t axis = 0; axis < ndim; axis++)
        tensor->shape[axis] = prototype->shape[axis];
    lay_out_in_rows(tensor);

    vmmem_status status = vmmem_hooks_alloc(begin_allocation(), nbytes, 0, &tensor->data);
    end_allocation();
    if (status != VMMEM_OK) {
        free(owned);
        if (status == VMMEM_NOT_FOUND) /* the hook or the budget has just ended */
            return NOT_SERVED;
        const char *kind = status == VMMEM_OUT_OF_MEMORY ? "MemoryError" : "RuntimeError";
        return fail(context, set_error, kind, vmmem_last_error());
    }
    *result = &owned->managed;
    return 0;
}

static int allocate_for_kernel(struct dl_tensor *prototype, struct dl_versioned **result,
                               void *context, ffi_set_error set_error) {
    bool served = is_serving() && prototype->device_type == VMMEM_CPU;
    int status = served ? new_tensor(prototype, result, context, set_error) : NOT_SERVED;
    if (status != NOT_SERVED)
        return status;
    ffi_tensor_allocator earlier = earlier_env_allocator;
    if (earlier)
        return earlier(prototype, result, context, set_error);
    return fail(context, set_error, "RuntimeError",
                "tvm-ffi has no environment allocator for this device");
}

/* ---- The VM's builtins ---- */

static void raise_in_tvm(void *unused, const char *kind, const char *message) {
    (void)unused;
    ffi.ErrorSetRaisedFromCStr(kind, message);
}

static void discard_error(void) {
    struct ffi_object *error;
    ffi.ErrorMoveFromRaised(&error);
    ffi.ObjectDecRef(error);
}

static bool is_global_scope(const struct ffi_any *scope) {
    struct ffi_bytes text;
    if (scope->type == FFI_SMALL_STRING)
        text = (struct ffi_bytes){scope->small_string, scope->small_length};
    else if (scope->type == FFI_RAW_STRING)
        text = (struct ffi_bytes){scope->raw_string, strlen(scope->raw_string)};
    else if (scope->type == FFI_STRING)
        text = scope->object->string;
    else
        return false;
    return !text.size || (text.size == strlen("global") && !memcmp(text.data, "global", text.size));
}

static bool read_prototype(const struct ffi_any *shape, const struct ffi_any *dtype,
                           struct dl_tensor *prototype) {
    if (shape->type != FFI_SHAPE || dtype->type != FFI_DTYPE ||
        shape->object->shape.ndim > MAX_RANK)
        return false;
    *prototype = (struct dl_tensor){
        .device_type = VMMEM_CPU,
        .ndim = (int32_t)shape->object->shape.ndim,
        .code = dtype->dtype.code,
        .bits = dtype->dtype.bits,
        .lanes = dtype->dtype.lanes,
        .shape = shape->object->shape.extents,
    };
    return true;
}

/* The call names its device by an index into the VM's list, and no C function reads that list. So
 * this asks TVM's own builtins for an empty tensor at that index, and looks at its device. */
static bool is_for_cpu(const struct ffi_any *args) {
    struct ffi_any request[STORAGE_ARGS], storage = {0}, tensor = {0};
    memcpy(request, args, sizeof request);
    request[STORAGE_SHAPE].object = empty_shape;
    request[STORAGE_DTYPE].dtype = (struct ffi_dtype){DL_UINT, 8, 1};
    if (ffi.FunctionCall(tvm_alloc_storage, request, STORAGE_ARGS, &storage)) {
        discard_error();
        return false;
    }
    struct ffi_any view[TENSOR_ARGS] = {
        storage, {.type = FFI_INT}, request[STORAGE_SHAPE], request[STORAGE_DTYPE]};
    bool on_cpu = false;
    if (ffi.FunctionCall(tvm_alloc_tensor, view, TENSOR_ARGS, &tensor)) {
        discard_error();
    } else {
        on_cpu = tensor.object->tensor.device_type == VMMEM_CPU;
        ffi.ObjectDecRef(tensor.object);
    }
    ffi.ObjectDecRef(storage.object);
    return on_cpu;
}

static int alloc_storage(void *self, const struct ffi_any *args, int32_t count,
                         struct ffi_any *result) {
    (void)self;
    struct dl_tensor prototype;
    struct dl_versioned *managed = NULL;
    bool served = is_serving() && count == STORAGE_ARGS && is_global_scope(&args[STORAGE_SCOPE]) &&
                  read_prototype(&args[STORAGE_SHAPE], &args[STORAGE_DTYPE], &prototype) &&
                  is_for_cpu(args);
    int status = served ? new_tensor(&prototype, &managed, NULL, raise_in_tvm) : NOT_SERVED;
    if (status == NOT_SERVED)
        return ffi.FunctionCall(tvm_alloc_storage, args, count, result);
    if (status)
        return status;
    if (ffi.TensorFromDLPackVersioned(managed, 0, 0, &result->object)) {
        delete_tensor(managed);
        return -1;
    }
    result->type = FFI_TENSOR;
    return 0;
}

static int alloc_tensor(void *self, const struct ffi_any *args, int32_t count,
                        struct ffi_any *result) {
    (void)self;
    if (count < TENSOR_ARGS || args[TENSOR_STORAGE].type != FFI_TENSOR)
        return ffi.FunctionCall(tvm_alloc_tensor, args, count, result);

    struct ffi_object *storage = args[TENSOR_STORAGE].object;
    struct dl_tensor view;
    if (args[TENSOR_OFFSET].type != FFI_INT ||
        !read_prototype(&args[TENSOR_SHAPE], &args[TENSOR_DTYPE], &view) ||
        (count > TENSOR_ARGS && !is_global_scope(&args[TENSOR_ARGS])))
        return fail(NULL, raise_in_tvm, "TypeError",
                    "vmmem: alloc_tensor takes an offset, a shape, a dtype and the global scope");
    size_t offset = (size_t)args[TENSOR_OFFSET].integer, needed, available;
    if (!measure(&view, &needed) || !measure(&storage->tensor, &available) || offset > available ||
        needed > available - offset)
        return fail(NULL, raise_in_tvm, "ValueError", "vmmem: the tensor does not fit its storage");

    /* Kernels refuse a byte_offset. */
    int64_t strides[MAX_RANK];
    view.data = (char *)storage->tensor.data + offset;
    view.strides = strides;
    lay_out_in_rows(&view);
    if (ffi.TensorCreateUnsafeView(storage, &view, &result->object))
        return -1;
    result->type = FFI_TENSOR;
    return 0;
}

/* ---- Installing ---- */

#define FIND(name) (*(void **)&ffi.name = dlsym(library, "TVMFFI" #name))

static bool find_api(void *library) {
    return FIND(ObjectDecRef) && FIND(FunctionCreate) && FIND(FunctionCall) &&
           FIND(FunctionGetGlobal) && FIND(FunctionSetGlobal) && FIND(ErrorSetRaisedFromCStr) &&
           FIND(ErrorMoveFromRaised) && FIND(TensorFromDLPackVersioned) &&
           FIND(TensorCreateUnsafeView) && FIND(EnvGetDLPackManagedTensorAllocator) &&
           FIND(EnvSetDLPackManagedTensorAllocator);
}

static bool override(const char *name, ffi_call replacement, struct ffi_object **original) {
    struct ffi_bytes key = {name, strlen(name)};
    struct ffi_object *function;
    if (*original)
        return true;
    if (ffi.FunctionGetGlobal(&key, original) || !*original ||
        ffi.FunctionCreate(NULL, replacement, NULL, &function))
        return false;
    int status = ffi.FunctionSetGlobal(&key, function, true);
    ffi.ObjectDecRef(function);
    return !status;
}

/* `library` is libtvm_ffi's handle, and `shape` is the Shape (0,), which the caller keeps alive.
 * With a NULL allocator, only budgets are served. Returns NULL, or the reason for failing. */
EXPORT const char *vmmem_tvm_select(vmmem_allocator *allocator, void *library,
                                    struct ffi_object *shape) {
    if (!empty_shape && !find_api(library))
        return "its tvm-ffi lacks a function that the hook needs";
    empty_shape = shape;
    /* Our alloc_tensor goes first, because TVM's cannot use what our alloc_storage returns. */
    if (!override("vm.builtin.alloc_tensor", alloc_tensor, &tvm_alloc_tensor) ||
        !override("vm.builtin.alloc_storage", alloc_storage, &tvm_alloc_storage))
        return "its VM's builtins cannot be replaced";
    ffi_tensor_allocator present = ffi.EnvGetDLPackManagedTensorAllocator();
    if (allocator && present != allocate_for_kernel) {
        earlier_env_allocator = present;
        ffi.EnvSetDLPackManagedTensorAllocator(allocate_for_kernel, true, NULL);
    }
    select_allocator(allocator);
    return NULL;
}
