from support import compile_c, run


def test_the_calls_that_the_library_is_built_on(tmp_path):
    assert run(compile_c("exempt.c", tmp_path / "exempt"), "fork").stderr == ""
