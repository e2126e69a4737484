"""PyTorch's tensors from vmmem's allocators."""

from __future__ import annotations

import ctypes
import warnings
import weakref
from typing import Any, NoReturn

from vmmem.allocators import Allocator
from vmmem.devices import CPU, CUDA, DeviceLike
from vmmem.errors import HookError, InvalidValueError
from vmmem.integrations import _hooks
from vmmem.integrations.torch._shim import (
    full_allocator,
    full_allocator_without_gil,
    require_supported,
    shim,
    torch,
)
from vmmem.manager import choose_allocator
from vmmem.native.binding import lib

# PyTorch goes on calling what is in these until the process ends.
_cuda_hooks: list[_hooks.Hook] = []
_basic_hook: list[object] = []


def _select_for_cpu(allocator: Allocator | None) -> None:
    select, hooks = shim().vmmem_torch_cpu_select, _hooks.native_hooks()
    if allocator:
        # Any thread may have just read the handle from the shim, however the hook changes next.
        lib.vmmem_allocator_keep_handle(allocator.handle)
    select(allocator and allocator.handle, hooks.vmmem_hooks_alloc, hooks.vmmem_hooks_free)


_cpu_switch = _hooks.Switch(_select_for_cpu)


def _verify(hook: _hooks.Hook) -> None:
    probe = torch.empty(1, device=str(hook.allocator.device))
    cause = "another library has set its allocator"
    _hooks.require_served("PyTorch", hook.allocator, probe.data_ptr(), cause)


def follow_budgets() -> None:
    require_supported()
    _cpu_switch.put_in_place(_verify)


def _require_cuda_build() -> None:
    """``torch.cuda.is_available`` would start the driver, and a program may yet fork."""
    if not torch.version.cuda:
        raise HookError(f"PyTorch {torch.__version__} has no CUDA device to hook")


def _pluggable(alloc: str, free: str) -> Any:
    names = f"vmmem_torch_{alloc}", f"vmmem_torch_{free}"
    return torch.cuda.memory.CUDAPluggableAllocator(shim()._name, *names)


def _address_of(name: str) -> int | None:
    return ctypes.cast(getattr(shim(), f"vmmem_torch_{name}"), ctypes.c_void_p).value


def _refuse_to_uninstall(_hook: _hooks.Hook) -> NoReturn:
    raise HookError(
        "PyTorch cannot change its CUDA allocator once it has used it, so this hook stays. "
        "To use vmmem for a part of a program, use mem_pool()"
    )


def _refuse_as_too_late() -> NoReturn:
    raise HookError(
        "PyTorch has already used CUDA, and so keeps its allocator. Install the hook before "
        "the first CUDA tensor, or use mem_pool()"
    )


def _install_full_allocator(handle: int | None) -> bool:
    """Raises HookError if there can be none. Returns False if PyTorch is using its own."""
    if (backend := torch.cuda.get_allocator_backend()) not in ("native", "vmmem"):
        raise HookError(
            f"PyTorch's allocator is already {backend!r}: leave it as 'native', with no backend in "
            "PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF"
        )
    return bool(full_allocator().vmmem_torch_allocator_install(handle))


def _install_basic_hook(handle: int | None) -> None:
    if not _basic_hook:
        pluggable = _pluggable("cuda_alloc", "cuda_free")
        pluggable.allocator().set_record_stream_fn(_address_of("cuda_record_stream"))
        pluggable.allocator().set_reset_fn(_address_of("cuda_empty_cache"))
        torch.cuda.memory.change_current_allocator(pluggable)
        _basic_hook.append(pluggable)
    if handle:
        shim().vmmem_torch_cuda_select(handle)


def _install_on_cuda(chosen: Allocator | _hooks.DefaultOf) -> _hooks.Hook:
    _require_cuda_build()
    if torch.cuda.is_initialized():
        _refuse_as_too_late()
    if not _basic_hook and torch.cuda.get_allocator_backend() == "pluggable":
        raise HookError("another library has set PyTorch's CUDA allocator, which cannot be changed")
    handle = chosen.handle if isinstance(chosen, Allocator) else None
    if _basic_hook:
        _install_basic_hook(handle)
    else:
        try:
            in_time = _install_full_allocator(handle)
        except HookError as error:
            _install_basic_hook(handle)
            warnings.warn(
                "vmmem serves PyTorch's CUDA tensors, but without memory statistics, snapshots, "
                f"graphs, MemPool or the memory fraction. To get those: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
        else:
            if not in_time:
                _refuse_as_too_late()
    hook = _hooks.Hook(chosen, _refuse_to_uninstall)
    _cuda_hooks.append(hook)
    return hook


def _require_full_allocator() -> None:
    """Nothing less can follow a budget. PyTorch's own allocator keeps a MemPool's freed blocks, and
    would hand them out while their pool sleeps. Nor does a MemPool follow an asyncio task."""
    if torch.cuda.get_allocator_backend() == "vmmem":
        return
    if _basic_hook:
        raise HookError("the basic hook is installed, and only the full one can follow budgets")
    if torch.cuda.is_initialized() or not _install_full_allocator(None):
        raise HookError(
            "PyTorch has already used CUDA, and so keeps an allocator that cannot follow budgets. "
            'Call vmmem.integrations.torch.install(device="cuda") before its first use of CUDA'
        )


_followed_on_cuda: weakref.WeakSet[Allocator] = weakref.WeakSet()


def follow_cuda_budget(allocator: Allocator) -> None:
    if not torch.version.cuda:  # such a build has no tensor that could miss the budget
        return
    require_supported()
    _require_full_allocator()
    if allocator not in _followed_on_cuda:  # it does no harm if two threads get past this
        library, hooks = full_allocator_without_gil(), _hooks.native_hooks()
        kept = library.vmmem_torch_budget_keep(allocator.handle, hooks.vmmem_hooks_ref_cuda_budget)
        weakref.finalize(allocator, library.vmmem_torch_budget_drop, kept).atexit = False
        _followed_on_cuda.add(allocator)


def install(allocator: Allocator | None = None, *, device: DeviceLike | None = None) -> _hooks.Hook:
    """Take the memory of PyTorch's tensors from ``allocator``, in every thread.

    ``allocator`` defaults to that of ``device``, which defaults to the CPU. A CUDA hook must come
    before PyTorch's first use of CUDA, and cannot be uninstalled. It makes no CUDA call, and gives
    each other CUDA device its default allocator when PyTorch first uses that device.
    """
    require_supported()
    chosen = _hooks.choose_lazily(device, allocator)
    if chosen.device.type == CUDA:
        return _install_on_cuda(chosen)
    if chosen.device.type == CPU and isinstance(chosen, Allocator):
        return _cpu_switch.install(_hooks.Hook, chosen, _verify)
    raise InvalidValueError(f"PyTorch takes an allocator for the CPU or CUDA, not {chosen.device}")


_pluggables_by_slot: dict[int, Any] = {}


def _pluggable_for_slot(slot: int) -> Any:
    if slot not in _pluggables_by_slot:  # of racing threads, the first one's result stays
        _pluggables_by_slot.setdefault(slot, _pluggable(f"pool_alloc_{slot}", f"pool_free_{slot}"))
    return _pluggables_by_slot[slot]


def mem_pool(allocator: Allocator | None = None) -> Any:
    """A ``torch.cuda.MemPool`` whose segments come from ``allocator``, by default ``cuda:0``'s.

    Pass it to ``torch.cuda.use_mem_pool``. A process can use up to 16 allocators in this way, and
    they then last until it ends.
    """
    require_supported()
    chosen = choose_allocator(None if allocator else "cuda", allocator)
    if chosen.device.type != CUDA:
        raise InvalidValueError(f"allocator must serve a CUDA device, not {chosen.device}")
    if not torch.cuda.is_available():
        raise HookError(f"PyTorch {torch.__version__} has no CUDA device to hook")
    slot = shim().vmmem_torch_pool_slot(chosen.handle)
    if slot < 0:
        raise HookError("16 allocators already serve a MemPool, and there is room for no more")
    pluggable, device = _pluggable_for_slot(slot), str(chosen.device)
    with torch.cuda.device(device):
        pool = torch.cuda.MemPool(pluggable.allocator())
    with torch.cuda.use_mem_pool(pool, device):
        probe = torch.empty(1, device=device)
    _hooks.require_served(
        "PyTorch", chosen, probe.data_ptr(), "its caching allocator is not in use"
    )
    return pool
