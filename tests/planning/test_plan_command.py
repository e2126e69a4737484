import pytest

from vmmem.cli import main

HEADER = "id,lower,upper,size,note"


@pytest.mark.parametrize(
    "rows",
    [
        "a,0,2,8,x\nb,1,3,4,\n",
        "a,0,2,8,x\nb,1,3,4,",
        "a,0,2,8,x\r\nb,1,3,4,\r\n",
        "a,0,2,8,x\n,,,,\nb,1,3,4,\n",
        "a,0,2,8,x,\nb,1,3,4\n",
        '"a", 0,2,8,x\n\nb ,1,3,4,\n',
    ],
)
def test_copied_lines_and_parsed_rows_give_the_same_output(rows, tmp_path):
    given, written = tmp_path / "trace.csv", tmp_path / "plan.csv"
    given.write_bytes(f"{HEADER}\n{rows}".encode())
    assert main(["plan", str(given), "-o", str(written)]) == 0
    assert written.read_bytes().decode() == f"{HEADER},offset\na,0,2,8,x,0\nb,1,3,4,,8\n"
