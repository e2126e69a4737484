"""What works well on glibc's malloc must work as well under the library."""

import pytest


@pytest.mark.parametrize(
    "scenario",
    [
        "a_late_limit_on_addresses",
        "a_limit_in_a_child_of_vfork",
        "a_limit_on_data",
        "locking_all_memory",
        "a_filter_on_system_calls",
        "unsharing",
        "guard_pages",
        "locked_pages",
        "pages_locked_on_fault",
        "pages_kept_from_children",
        "pages_wiped_in_children",
        "dropped_pages",
        "a_guard_page_that_realloc_cuts_off",
        "huge_page_advice",
        "a_few_of_the_largest_small_blocks",
    ],
)
def test_habit(build, preloaded, scenario):
    if preloaded(build("malloc_habits.c"), scenario) == "refused\n":
        pytest.skip("this system does not allow it")


@pytest.mark.parametrize("scenario", ["many_small_objects", "buffers_that_grow_in_turn"])
def test_page_faults_are_about_as_few_as_on_glibc(build, preloaded, scenario):
    command = build("malloc_habits.c"), scenario
    # Where every mapping may get huge pages, the count depends on where glibc's happen to lie.
    assert int(preloaded(*command)) < 1.2 * max(int(preloaded(*command, ours=False)), 2000)
