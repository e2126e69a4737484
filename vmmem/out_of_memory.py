"""Recognises each library's way of saying that memory ran out, without importing any of them."""

import errno
import re

from vmmem.errors import InvalidTypeError

# Libraries written in C++ raise one class for many failures, so only the message tells. The words
# "out of memory" alone prove nothing: a message may be quoting a file's name, or another machine.
_MESSAGES = (
    r"std::bad_alloc\b",  # any of them
    r"vmmem: out of memory on ",  # a hook, under a library that passes on just the text
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",  # PyTorch
    r"unable to mmap .*: Cannot allocate memory",  # PyTorch
    r"Failed to allocate memory for requested buffer",  # ONNX Runtime's arena
    r"Available memory of \d+ is smaller than requested bytes",  # the same, at its own limit
    r"RESOURCE_EXHAUSTED: .*([Oo]ut of memory|[Ff]ailed to allocate)",  # JAX
    r"\(-4:Insufficient memory\)",  # OpenCV
    r"CUDA\b.{0,20}out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY",
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED",
)

# The classes that carry such messages, each as its top package and its name.
_CARRIERS = {
    ("builtins", "RuntimeError"),
    ("cv2", "error"),
    ("onnxruntime", "EPFail"),
    ("onnxruntime", "Fail"),
    ("onnxruntime", "RuntimeException"),
}


def _says_so_itself(error: BaseException) -> bool:
    if isinstance(error, MemoryError):  # NumPy, CuPy, Arrow and vmmem derive theirs from it
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    classes = {(str(c.__module__).partition(".")[0], c.__name__) for c in type(error).__mro__}
    if ("torch", "OutOfMemoryError") in classes:
        return True
    message = " ".join(argument for argument in error.args if isinstance(argument, str))
    # JAX turns the error of a call that it has already compiled into a ValueError.
    from_jax = isinstance(error, ValueError) and message.startswith("RESOURCE_EXHAUSTED: ")
    if not (from_jax or classes & _CARRIERS):
        return False
    return any(re.search(pattern, message) for pattern in _MESSAGES)


def _ran_out(error: BaseException, enclosing: frozenset[int]) -> bool:
    """``enclosing`` has the ids of the errors that led here, because causes can form a circle."""
    seen = set(enclosing)
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if isinstance(link, BaseExceptionGroup):
            return all(_ran_out(member, frozenset(seen)) for member in link.exceptions)
        if _says_so_itself(link):
            return True
        link = link.__cause__
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an exception says that memory ran out, with or without a hook.

    It knows ``MemoryError``, ``OSError`` with ``ENOMEM``, and the errors of PyTorch, ONNX Runtime,
    TVM, CuPy, JAX, Arrow and OpenCV. An error that was raised ``from`` one of these counts too; one
    that merely happened while handling it does not. A group counts if all its members do, so
    ``group.split(vmmem.is_out_of_memory)`` separates a mixed one.
    """
    if not isinstance(error, BaseException):
        raise InvalidTypeError(f"error must be an exception, got {error!r}")
    return _ran_out(error, frozenset())
