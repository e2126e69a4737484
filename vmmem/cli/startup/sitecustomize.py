"""Hooks each host library as a program under ``vmmem run`` imports it.

Python imports this at its start, because native/run/start.c has put its folder on PYTHONPATH. The
program must find nothing changed. So until it imports a host library, this file imports only what
Python already has; and it ends by making way for the sitecustomize that it has hidden.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_FOLDER))

# For each hook's name in the summary: its library, and the options with which that library's
# `install` covers a program that knows nothing of vmmem.
_HOOKS: dict[str, tuple[str, dict[str, object]]] = {
    "numpy": ("numpy", {"all_threads": True}),
    "torch": ("torch", {}),
    "onnxruntime": ("onnxruntime", {"all_sessions": True}),
    "tvm": ("tvm", {}),
}
if "VMMEM_RUN_CUDA" in os.environ:
    _HOOKS["torch on CUDA"] = "torch", {"device": "cuda"}
    _HOOKS["cupy"] = "cupy", {"device": "cuda"}
_HOSTS = {host for host, _ in _HOOKS.values()}
_PREFIX = "vmmem.integrations."
# A hook needs vmmem, and its module for that host. Either may be what is importing the host.
_WATCHED = {*_HOSTS, "vmmem", *(_PREFIX + host for host in _HOSTS)}


def _tell_summary(function: str, text: str) -> None:
    """Calls native/run/report.c."""
    import ctypes

    getattr(ctypes.CDLL(None), f"vmmem_run_{function}")(text.encode(errors="backslashreplace"))


def _install_hook(host: str, options: dict[str, object]) -> None:
    import importlib.util

    found = importlib.util.find_spec("vmmem")
    if not (
        found and found.origin and os.path.samefile(os.path.dirname(found.origin), _PACKAGE_FOLDER)
    ):
        raise ImportError(f"{sys.executable} does not have this copy of vmmem")
    manager = importlib.import_module("vmmem").MemoryManager()
    # A device's pool is left to the hook, which opens the device only if the program uses it.
    pool = None if "device" in options else manager.get_or_create_allocator("cpu", "pooled")
    importlib.import_module(_PREFIX + host).install(pool, **options)


def _import_watcher_class() -> "Any":
    """Importing its module in the usual way would import vmmem, and so NumPy."""
    name, loader_class = "vmmem.integrations._imports", type(globals()["__loader__"])
    loader = loader_class(name, os.path.join(_PACKAGE_FOLDER, "integrations", "_imports.py"))
    names = {"__name__": name}
    exec(loader.get_code(name), names)
    return names["ImportWatcher"]


class HostHooker:
    """Hooks each host as soon as both it and vmmem's module for it have finished loading."""

    def __init__(self) -> None:
        self._outcomes = dict.fromkeys(_HOOKS, "not imported")
        self._waiting: list[str] = []  # the hooks whose library has been imported
        self._watcher = _import_watcher_class()(_WATCHED, self._after_loading)

    def start(self) -> None:
        sys.meta_path.insert(0, self._watcher)
        for host in _HOSTS & sys.modules.keys():  # A .pth file has imported it.
            self._after_loading(host)

    def _after_loading(self, name: str) -> None:
        for hook, (host, _) in _HOOKS.items():
            if host == name and self._outcomes[hook] == "not imported":
                self._outcomes[hook] = "not hooked"
                self._waiting.append(hook)
        for hook in self._waiting.copy():
            if not self._watcher.loading & {"vmmem", _PREFIX + _HOOKS[hook][0]}:
                self._install(hook)

    def _install(self, hook: str) -> None:
        try:
            self._waiting.remove(hook)
        except ValueError:  # Another thread, or an import made by an earlier hook, has done this.
            return
        try:
            _install_hook(*_HOOKS[hook])
            self._outcomes[hook] = "hooked"
        except Exception as error:
            _tell_summary("say", f"{hook} is not hooked, so no limit applies to it: {error}")
        _tell_summary("describe_hosts", ", ".join(map(" ".join, self._outcomes.items())))


def _leave_the_path() -> None:
    sys.path.remove(_FOLDER)
    sys.path_importer_cache.pop(_FOLDER, None)
    if rest := os.environ.pop("PYTHONPATH", "").removeprefix(_FOLDER).removeprefix(":"):
        os.environ["PYTHONPATH"] = rest


def _before_python_shuts_down() -> None:
    """As the first exit handler to be registered, this is the last to run."""
    import ctypes

    library = ctypes.CDLL(None)
    library.vmmem_stacks_end()  # The program may never import vmmem, which does this too.
    # Python is about to drop the program's variables, which would make every leak look freed. A
    # program that embeds Python has no orig_argv, and may go on working without it.
    if sys.orig_argv:
        library.vmmem_run_stop_traces()


_leave_the_path()
if os.environ.get("VMMEM_RUN_TRACE"):
    __import__("atexit").register(_before_python_shuts_down)
HostHooker().start()
# If there is no other sitecustomize, Python expects the error that this raises.
del sys.modules[__name__]
__import__("sitecustomize")
