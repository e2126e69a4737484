"""ONNX Runtime's CPU memory from a vmmem allocator."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy

from vmmem.allocators import Allocator
from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.manager import MemoryManager, choose_allocator

__all__ = ["OnnxRuntimeHook", "install"]

onnxruntime = _hooks.import_host("onnxruntime")

_USE_ENV_ALLOCATORS = "session.use_env_allocators"
_covering_all_sessions: list[OnnxRuntimeHook] = []


def _select(allocator: Allocator | None) -> None:
    # Loading the hooks library as custom operators gives it ONNX Runtime's C API. The options
    # unload it again when they die, so it is loaded here first, for good.
    _hooks.native_hooks()
    onnxruntime.SessionOptions().register_custom_ops_library(_hooks.HOOKS_LIBRARY)
    if reason := _hooks.native_hooks().vmmem_onnxruntime_select(allocator and allocator.handle):
        raise HookError(f"ONNX Runtime refused the allocator: {reason.decode(errors='replace')}")


_switch = _hooks.Switch(_select)


def _setting(options: Any) -> str | None:
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(_USE_ENV_ALLOCATORS))
    return None


class OnnxRuntimeHook(_hooks.Hook):
    """A :class:`~vmmem.integrations.Hook` that a session uses if its options say so."""

    def session_options(self, options: Any = None) -> Any:
        """Set up ``options``, or new ``SessionOptions``, to use the hook, and return them."""
        if not self.installed:
            raise HookError("this ONNX Runtime hook has been uninstalled")
        options = onnxruntime.SessionOptions() if options is None else options
        if _setting(options) != "1":
            options.add_session_config_entry(_USE_ENV_ALLOCATORS, "1")
        return options


def _hook_for_session(options: Any) -> contextlib.AbstractContextManager[OnnxRuntimeHook | None]:
    # A "1" is no reason to stop here: an earlier budget may have left it, and its hook has gone.
    if options is not None and _setting(options) not in (None, "1"):
        return contextlib.nullcontext()
    if hooks := [hook for hook in _covering_all_sessions if hook.installed]:
        return contextlib.nullcontext(hooks[-1])
    if not _hooks.native_hooks().vmmem_hooks_have_budget():
        return contextlib.nullcontext()
    # Only a session that is created under a hook can follow budgets. It keeps the hook's allocator
    # for its runs outside any budget, and for good, so that must not be the budget's.
    latest = _switch.latest()
    usual = latest.allocator if latest else MemoryManager().get_or_create_allocator("cpu")
    return _switch.install(OnnxRuntimeHook, usual, _verify)


@functools.cache
def _intercept_sessions() -> None:
    create = onnxruntime.InferenceSession.__init__

    @functools.wraps(create)
    def create_hooked(
        self: object,
        path_or_bytes: object,
        sess_options: Any = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        with _hook_for_session(sess_options) as hook:
            options = hook.session_options(sess_options) if hook else sess_options
            create(self, path_or_bytes, options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = create_hooked


def _message(**fields: int | bytes) -> bytes:
    """A short protobuf message. Each name ends in its field's number."""
    encoded = b""
    for name, value in fields.items():
        tag = int(name.rpartition("_")[2]) << 3
        encoded += bytes([tag, value] if isinstance(value, int) else [tag | 2, len(value), *value])
    return encoded


def _negation_model() -> bytes:
    floats = _message(tensor_type_1=_message(elem_type_1=1))
    graph = _message(
        node_1=_message(input_1=b"x", output_2=b"y", op_type_4=b"Neg"),
        name_2=b"probe",
        input_11=_message(name_1=b"x", type_2=floats),
        output_12=_message(name_1=b"y", type_2=floats),
    )
    return _message(ir_version_1=8, graph_7=graph, opset_import_8=_message(version_2=13))


def _verify(hook: OnnxRuntimeHook) -> None:
    options = hook.session_options()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_negation_model(), options, ["CPUExecutionProvider"])
    x = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(1, numpy.float32))
    (y,) = session.run_with_ort_values(None, {"x": x})
    cause = "a session ignored the environment's allocator"
    _hooks.require_served("ONNX Runtime", hook.allocator, y.data_ptr(), cause)


def _require_supported() -> None:
    _hooks.require_version("ONNX Runtime", onnxruntime.__version__, "1.23", "2")


def follow_budgets() -> None:
    _require_supported()
    _intercept_sessions()


def install(allocator: Allocator | None = None, *, all_sessions: bool = False) -> OnnxRuntimeHook:
    """Make ``allocator``, by default the CPU's, the allocator of ONNX Runtime's environment.

    A session uses it if it is created with :meth:`OnnxRuntimeHook.session_options`. With
    ``all_sessions``, every new ``InferenceSession`` gets such options.
    """
    _require_supported()
    hook = _switch.install(OnnxRuntimeHook, choose_allocator("cpu", allocator), _verify)
    if all_sessions:
        _intercept_sessions()
        _covering_all_sessions.append(hook)
    return hook
