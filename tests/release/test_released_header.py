"""C programs that were built against a released header run on the present library."""

import re
import shutil

from support import TESTS, compile_c, run


def test_a_program_built_against_the_first_header(tmp_path):
    header = shutil.copy(TESTS / "data/vmmem-0.1.0.h", tmp_path / "vmmem.h")
    functions = re.findall(r"^\w[\w *]*?(vmmem_\w+)\(", header.read_text(), re.MULTILINE)
    assert len(functions) > 50
    references = tmp_path / "references.c"
    references.write_text(f"void *const functions[] = {{{', '.join(functions)}}};\n")
    # The old header comes first, so its include guard keeps the present one out.
    program = compile_c("released_program.c", tmp_path / "program", "-include", header, references)
    assert run(program).stderr == ""
