import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.data.readers.json_rows import read_json_rows
from asrkit.data.readers.lines import MAX_LINE_LENGTH, read_lines
from asrkit.data.records import Problem

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
characters = st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("lines") / "file"


@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=15)
@given(
    lines=st.lists(st.text(characters)),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    compress=st.booleans(),
)
def test_lines_and_their_numbers_survive_any_way_of_saving(
    file, encoding, lines, newline, compress
):
    lines = ["first", *lines]
    data = newline.join(lines).encode(encoding)
    file.write_bytes(gzip.compress(data) if compress else data)
    expected = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    assert list(read_lines(str(file))) == expected


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"a":']), st.binary())
def test_any_bytes_give_rows_or_problems(file, head, data):
    file.write_bytes(head + data)
    for entry in read_json_rows(str(file)):
        assert isinstance(entry, Problem) or isinstance(entry[1], dict)


def test_a_line_in_another_encoding_is_named_and_the_rest_are_read(file):
    file.write_bytes("one\ncafé\nthree\n".encode("latin-1"))
    first, problem, third = read_lines(str(file))
    assert (first, third) == ((1, "one"), (3, "three"))
    assert str(problem).startswith(f"{file}:2: this is not UTF-8")


def test_joined_files_lose_each_byte_order_mark(file):
    file.write_bytes("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig"))
    assert list(read_lines(str(file))) == [(1, "a"), (2, "b")]


def test_truncated_gzip_is_a_problem(file):
    file.write_bytes(gzip.compress("".join(f"{n}\n" for n in range(9999)).encode())[:-100])
    assert "cut short" in list(read_lines(str(file)))[-1].reason


def test_an_endless_line_is_refused(file):
    file.write_bytes(gzip.compress(b"a\n" + b"x" * (MAX_LINE_LENGTH + 1), compresslevel=1))
    _, problem = read_lines(str(file))
    assert problem.line == 2
    assert "characters long" in problem.reason


def test_deeply_nested_json_is_a_problem(file):
    file.write_text("[[" * 50_000 + "\n{}")
    problem, good = read_json_rows(str(file))
    assert (problem.line, good) == (1, (2, {}))
