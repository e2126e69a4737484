"""The id,lower,upper,size format."""

import gzip

import pytest
from support import TESTS, run_python

import vmmem
from vmmem.lifetimes import Lifetime, Lifetimes, load, text

CLEAN = "id,lower,upper,size\ncafé,0,2,1048576\nb,1,3,64\n"
EXPECTED = [Lifetime("café", 0, 2, 1048576), Lifetime("b", 1, 3, 64)]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "t.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return list(load(tmp_path / "t.csv"))

    return read


SAME = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows code page": CLEAN.encode("cp1252"),
    "gzipped UTF-16": gzip.compress(CLEAN.encode("utf-16-le")),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "DOS's end": CLEAN + "\x1a",
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": 'A 12" model, by id and size\nid, size\n\n' + CLEAN,
    "spaces and case": CLEAN.replace("id,lower", " Buffer ID,LOWER").replace(",", " , "),
    "trailing commas": CLEAN.replace("64", "64,,"),
    "other columns": 'Note,size,end,start,buffer\n"x,\ny",1048576,1,0,café\n,64,2,1,b\n',
    "formatted numbers": CLEAN.replace("1048576", '"1,048,576.00"').replace("64", "+064.0"),
    "numpy.savetxt": CLEAN.replace("1048576", f"{1048576:.18e}").replace("64", "6.4E+01"),
    "European numbers": CLEAN.replace(",", ";")
    .replace("1048576", "1.048.576")
    .replace("64", "64,0"),
    "blank options": "id,lower,upper,size,alignment,offset,hint,gaps\n"
    "café,0,2,1048576\nb,1,3,64,,,-1,",
}


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them(read, form):
    assert read(SAME[form]) == EXPECTED


WRONG = {
    "line 4: duplicate id 'b'; line 3 has it too": CLEAN + "b,5,6,1",
    r"line 5: upper \(5\) is not above lower \(5\)": CLEAN + "\nc,5,5,1",
    "line 4: size '-1' is negative": CLEAN + "c,0,1,-1",
    "line 4: lower '0.5' is not a whole number": CLEAN + "c,0.5,1,1",
    "line 4: size '1.000' could be a fraction or thousands": CLEAN + "c,0,1,1.000",
    "line 4: size '1.05E.06' may have lost digits": CLEAN + "c,0,1,1.05E+06",
    "line 4: upper '9223372036854775808' overflows": CLEAN + f"c,0,{2**63},1",
    "line 4: size '9999.*' overflows": CLEAN + "c,0,1," + "9" * 5000,
    "line 2: end overflows": f"id,lower,end,size\na,0,{2**63 - 1},1",
    "line 4: sizes and offsets overflow": CLEAN + f"c,0,1,{2**62}",
    "line 4: size '4KiB' is not a number": CLEAN + "c,0,1,4KiB",
    "line 4: size is empty": CLEAN + "c,0,1",
    "line 4: this row looks like a total": CLEAN + "Total,1,5,1048640",
    "line 4: id is empty": CLEAN + ",0,1,1",
    "line 4: there are 5 cells": CLEAN + "c,0,1,1,024",
    "line 4: a quoted": CLEAN + '"c,0,1,1\nd,0,1,1',
    "line 2: the header has no column size": "title\nid,lower,upper\na,0,1",
    "line 1: the columns 'upper' and 'end' both give upper": "id,lower,upper,end,size",
    "line 1: no header": "a,0,1,5",
    "line 1: the file is empty": "",
    "line 1: a buffer stands above the header": "a,0,1,5\n" + CLEAN,
    "line 1: this is a zip archive or a workbook": b"PK\3\4....",
    "line 4: the bytes are not text": CLEAN.encode() + b"\x81,0,1,1",
    "line 2: alignment is 0": "id,lower,upper,size,alignment\na,0,1,1,0",
    "line 2: offset .3. is not a multiple": "id,lower,upper,size,alignment,offset\na,0,1,1,2,3",
    "line 2: gap '3' is not of the form": "id,lower,upper,size,gaps\na,0,9,1,3",
    "line 2: hint 'x'": "id,lower,upper,size,hint\na,0,9,1,x",
    r"line \d: the gzip data is truncated": gzip.compress(CLEAN.encode())[:-6],
    r"line \d: the gzip data is damaged": gzip.compress(CLEAN.encode())[:-8] + bytes(8),
    "line 16777217: .*limit of 16,777,216 lines": gzip.compress(b"\n" * (2**24 + 1)),
    "line 1: the line is over the limit": gzip.compress(b"x" * 2**21),
}


@pytest.mark.parametrize("message", WRONG)
def test_what_is_wrong_is_named(read, message):
    with pytest.raises(vmmem.InvalidValueError, match=f"t.csv, {message}"):
        read(WRONG[message])


def sizes_file(cells):
    return "id;lower;upper;size\n" + "".join(f"{i};0;1;{cell}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize("marks", [",.", ".,"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["995,328", "1,000,448", "64"], [995_328, 1_000_448, 64]),
        (["1,024.00", "+2,048"], [1024, 2048]),
        (["64.0", "1,024", "3.000"], [64, 1024, 3]),
        (["512.000", "1024.000"], [512, 1024]),
        (["1,000,448", "1.000.448"], [1_000_448] * 2),
        (["995,328", "1000448", "1 024"], "line 2: size '995.328' could be a fraction or thous"),
        (["64.0", "1.500"], "line 3: size '1.500' is not a whole number in a column that has '64"),
        (["64,0", "1,000", "1,000,448"], "line 3: .* the column has both '64.0' and '1.000.448'"),
    ],
)
def test_the_column_says_what_a_comma_or_a_point_means(read, marks, cells, expected):
    data = sizes_file(cells).translate(str.maketrans(",.", marks))
    if isinstance(expected, str):
        with pytest.raises(vmmem.InvalidValueError, match=expected):
            read(data)
    else:
        assert [buffer.size for buffer in read(data)] == expected


def test_the_limit_on_bytes(read, monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", 1000)
    for data in CLEAN.encode() * 100, gzip.compress(CLEAN.encode() * 100):
        with pytest.raises(ValueError, match="over the limit of 1,000 bytes"):
            read(data)


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz"])
def test_what_is_saved_loads_again(tmp_path, name):
    awkward = [
        Lifetime('a,"b"', 0, 2**63 - 1, 0, label="line\nbreak"),
        Lifetime("id", 1, 2, 5, 4, 8, "carriage\rreturn;\t€"),
    ]
    for buffers in awkward, EXPECTED, []:
        Lifetimes(buffers).save(tmp_path / name)
        assert list(load(tmp_path / name)) == buffers
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_a_stored_plan_keeps_opening():
    assert list(load(TESTS / "data/plan-format-1.csv")) == [
        Lifetime("0", 0, 3, 4096, 64, 0, "encoder/attention"),
        Lifetime("1", 1, 2, 100, 4096, 4096),
    ]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    output = run_python(f"""
        import signal
        table = vmmem.lifetimes.Lifetimes((index, 0, 1, 1) for index in range(10_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            table.save("{tmp_path}/out.csv")
        except OSError as error:
            print(error.filename)
    """)
    assert output == f"{tmp_path}/out.csv\n"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_saving_keeps_a_link_and_a_mode(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    Lifetimes(EXPECTED).save(link)
    assert (target.read_text("utf-8"), target.stat().st_mode & 0o777) == (CLEAN, 0o600)
    assert link.is_symlink()
