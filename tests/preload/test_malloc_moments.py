"""Large requests while a process starts, loads libraries, forks and ends."""

import pytest
from support import command


@pytest.mark.parametrize(
    "scenario",
    [
        "early_requests",
        "ending_threads",
        "main_ends_with_pthread_exit",
        "cancellation",
        "fork_handlers",
        "a_fork_handler_waits_for_malloc",
        "forks_beside_threads",
    ],
)
def test_moment(build, preloaded, next_malloc, scenario):
    preloaded(build("malloc_moments.c"), scenario, next_malloc=next_malloc)


def test_loading_and_unloading_a_library(build, preloaded, next_malloc):
    plugin = str(build("malloc_plugin.c", "-shared"))
    preloaded(
        build("malloc_moments.c"), "loading_libraries", next_malloc=next_malloc, PLUGIN=plugin
    )


def test_exit_handlers_and_destructors(build, preloaded, next_malloc):
    output = preloaded(build("malloc_moments.c"), "exiting", next_malloc=next_malloc)
    assert output == "handler 1\ndestructor 1\n"


def test_a_fork_in_a_signal_handler(build, preloaded):
    """Only glibc's malloc allows it."""
    preloaded(build("malloc_moments.c"), "fork_in_a_signal_handler")


def test_a_fork_in_a_signal_handler_under_vmmem_run(build):
    assert command("run", build("malloc_moments.c"), "fork_in_a_signal_handler").returncode == 0
