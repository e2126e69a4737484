"""Text that a spreadsheet would take for a formula."""

import csv
import io
import itertools

import pytest
from support import command

import vmmem
from vmmem.lifetimes import Lifetime, Lifetimes, load

FORMULAS = ["=1+1", "+A1", "-1", "@SUM(A1)", "\t=1", "\r=1", "\tx", "  =1 ", "\n-x", "\uff1d1"]
OTHERS = ["'=1+1", "''=1+1", "'", "'tis", " padded ", "a;=1", "a\t=1", 'a,"=1', "plain"]
BUFFERS = [Lifetime(text, 0, 1, 8, label=text) for text in FORMULAS + OTHERS]


def cells_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def assert_no_formula(path):
    for cell in itertools.chain(*cells_of(path.read_bytes().decode())):
        assert not cell.startswith(("\t", "\r"))
        assert not cell.lstrip().startswith(("=", "+", "-", "@", "\uff1d"))


def test_ids_and_labels_stay_text_and_are_read_back(tmp_path):
    path = tmp_path / "t.csv"
    for buffers in [*([buffer] for buffer in BUFFERS), BUFFERS]:
        Lifetimes(buffers).save(path)
        assert_no_formula(path)
        assert list(load(path)) == buffers
    # Another program that reads only the four columns still finds distinct ids.
    header, *rows = cells_of(path.read_bytes().decode())
    assert header[:4] == ["id", "lower", "upper", "size"]
    assert len({row[0] for row in rows}) == len(BUFFERS)


def test_every_short_text_is_read_back(tmp_path):
    texts = [
        "".join(p) for n in (1, 2, 3, 4) for p in itertools.product("='\" \t\r\n,;a", repeat=n)
    ]
    buffers = [Lifetime(text, 0, 1, 1, label=text) for text in texts]
    Lifetimes(buffers).save(tmp_path / "t.csv")
    assert list(load(tmp_path / "t.csv")) == buffers


def test_the_form_of_the_file(tmp_path):
    path = tmp_path / "t.csv"
    Lifetimes([Lifetime("a", 0, 1, 8, label="=x"), Lifetime("b;=1", 0, 1, 8)]).save(path)
    assert path.read_text() == (
        'id,lower,upper,size,label,vmmem_escaped\na,0,1,8,\'=x,yes\n"b;=1",0,1,8,,\n'
    )
    Lifetimes([Lifetime("a", 0, 1, 8, label="'=x")]).save(path)
    assert path.read_text() == "id,lower,upper,size,label\na,0,1,8,'=x\n"


def test_an_apostrophe_is_removed_only_in_a_marked_row(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("id,lower,upper,size,label\n'=a,0,1,8,'=x\n=a,0,1,8,''\n")
    assert (load(path).ids, load(path).labels) == (["'=a", "=a"], ["'=x", "''"])
    # Some spreadsheets drop the apostrophe when they save.
    path.write_text("id,lower,upper,size,vmmem_escaped\n'=a,0,1,8,\n'=b,0,1,8,YES\n=c,0,1,8,yes\n")
    assert load(path).ids == ["'=a", "=b", "=c"]
    path.write_text("id,lower,upper,size,vmmem_escaped\na,0,1,8,maybe\n")
    with pytest.raises(vmmem.InvalidValueError, match="line 2: vmmem_escaped 'maybe' is neither"):
        load(path)


def test_the_plan_command_keeps_ids_and_labels(tmp_path):
    Lifetimes(BUFFERS).save(tmp_path / "0.csv")
    for source, target in ("0.csv", "1.csv"), ("1.csv", "2.csv"):
        assert command("plan", source, "-o", target, cwd=tmp_path).returncode == 0
        assert_no_formula(tmp_path / target)
        assert [buffer._replace(offset=None) for buffer in load(tmp_path / target)] == BUFFERS
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()


@pytest.mark.parametrize(
    ("given", "planned"),
    [
        (
            "id,lower,upper,size,label\n-a,0,1,8,'=x\n",
            "id,lower,upper,size,label,offset,vmmem_escaped\n'-a,0,1,8,''=x,0,yes\n",
        ),
        (
            "id,lower,upper,size,hint,=note\na,0,1,8,-1,=B2\nb,1,2,8,-1,-2.5\n",
            "id,lower,upper,size,hint,'=note,offset,vmmem_escaped\n"
            "a,0,1,8,-1,'=B2,0,yes\nb,1,2,8,-1,-2.5,0,\n",
        ),
        (
            "id,lower,upper,size,note\n'a,0,1,8,-2.5\n",
            "id,lower,upper,size,note,offset\n'a,0,1,8,-2.5,0\n",
        ),
    ],
)
def test_the_plan_command_escapes_every_column_of_text(given, planned):
    for text in given, planned:
        assert command("plan", "/dev/stdin", input=text).stdout == planned
