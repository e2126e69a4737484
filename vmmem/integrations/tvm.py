"""The Relax VM's storage, and tvm-ffi's environment allocator, from a vmmem allocator."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

from vmmem.allocators import Allocator
from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.manager import choose_allocator

__all__ = ["install"]

tvm = _hooks.import_host("tvm")


@functools.cache
def _native_arguments() -> tuple[int, int]:
    """libtvm_ffi's handle, and a Shape (0,) that lasts as long as the process."""
    tvm_ffi = importlib.import_module("tvm_ffi")
    library = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())
    shape = tvm_ffi.Shape((0,))._tvm_ffi_cached_object
    address = shape.__chandle__()
    library.TVMFFIObjectIncRef(ctypes.c_void_p(address))
    return library._handle, address


def _select(allocator: Allocator | None) -> None:
    select = _hooks.native_hooks().vmmem_tvm_select
    if reason := select(allocator and allocator.handle, *_native_arguments()):
        raise HookError(f"TVM {tvm.__version__} cannot be hooked: {reason.decode()}")


_switch = _hooks.Switch(_select)


def _tensor_from_a_new_vm() -> Any:
    relax = importlib.import_module("tvm.relax")
    code = relax.ExecBuilder()
    with code.function("main", num_inputs=0):
        shape = code.convert_constant(tvm.runtime.ShapeTuple([1]))
        dtype = code.convert_constant(tvm.DataType("uint8"))
        place = [code.vm_state(), shape, code.imm(0), dtype, code.convert_constant("global")]
        code.emit_call("vm.builtin.alloc_storage", place, dst=code.r(0))
        view = [code.r(0), code.imm(0), shape, dtype]
        code.emit_call("vm.builtin.alloc_tensor", view, dst=code.r(1))
        code.emit_ret(code.r(1))
    return relax.VirtualMachine(code.get(), tvm.cpu())["main"]()


def _verify(hook: _hooks.Hook) -> None:
    tensor = _tensor_from_a_new_vm()
    cause = "something else has replaced vm.builtin.alloc_storage"
    _hooks.require_served("TVM", hook.allocator, tensor.data_ptr(), cause)


def _require_supported() -> None:
    _hooks.require_version("TVM", tvm.__version__, "0.27", "0.28")


def follow_budgets() -> None:
    _require_supported()
    _switch.put_in_place(_verify)


def install(allocator: Allocator | None = None) -> _hooks.Hook:
    """Take TVM's CPU memory from ``allocator``, by default the CPU's.

    Install before creating a ``relax.VirtualMachine``: one that has already bound TVM's own
    allocation functions keeps them.
    """
    _require_supported()
    return _switch.install(_hooks.Hook, choose_allocator("cpu", allocator), _verify)
