"""Tables and JSON as people and their tools save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.index import open_corpus
from asrkit.data.readers.fields import clean_text
from asrkit.data.scan import scan
from tests.data.files import problems, row, write_audio

NAME = "é 1.wav"
texts = st.lists(st.text('ab é,;|"\t\n{}[]\\', min_size=1), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    write_audio(folder / NAME, 1.5)
    return folder / "data"


def read(file, content, encoding="utf-8"):
    file.write_bytes(content.replace("@", NAME).encode(encoding))
    return list(open_corpus(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "path,duration,text\n@,1.5,NA\n",
        "Path;Duration (s);Text\r\n\r\n@;1,500;NA\r\n;;\r\n",
        'sep=,\nMy corpus, by me\n\n"WAV_FILENAME","duration","Transcript"\n"@","1,5","NA"',
        "\tfile_name\tduration[ms]\tsentence\n0\t@\t1500\tNA\n",
        "audio , duration , text,,\n  @ ,  1.5 ,  NA  ,,\naudio , duration , text,,\n",
        "File,export.csv\npath,text\n@,NA,,",
        "wav,begin_time (ms),END (ms),text\n@,0,1500,NA",
        '{"audio_filepath": "@", "text": "NA", "channel": 0, "channel_selector": null}',
        "text|audio|notes\nNA|@\n",
        "file,audio_filepath,normalized_text,text\nx,@,na,NA",
        f"path,text\n{unicodedata.normalize('NFD', NAME)},NA",
        "path,text\n.\\@,NA",
        '[{"Audio_Filepath": "@", "DURATION": "1.5", "Text": "NA"}]',
        '[\n  {\n    "audio_filepath": "@",\n    "more": {"a": [1]},\n    "text": "NA"\n  }\n]\n',
        '{\n "audio_filepath": "@",\n "duration": "1,5",\n "offset": "",\n "text": "NA"\n}',
    ],
)
def test_it_reads_as_the_clean_file_does(file, content, encoding):
    [utterance] = read(file, content, encoding)
    assert (utterance.text, utterance.duration) == ("NA", 1.5)
    assert file.with_name(NAME).samefile(utterance.audio)


@given(texts, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_whatever_pythons_csv_writes(file, texts, delimiter, quoting):
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([["path", "text", "votes"], *(["@", text, 1] for text in texts)])
    assert [u.text for u in read(file, content.getvalue())] == [*map(clean_text, texts)]


@given(texts, st.sampled_from([None, 0, 2]))
def test_whatever_pythons_json_writes_as_an_array(file, texts, indent):
    content = json.dumps([row("@", text) for text in texts], indent=indent)
    utterances = read(file, content)
    assert [utterance.text for utterance in utterances] == [*map(clean_text, texts)]
    assert all("{" in content.split("\n")[utterance.line - 1] for utterance in utterances)


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("layout", ["@|{}", "@|{}|1", "{}|@"])
def test_an_unpaired_quote_swallows_nothing(file, delimiter, layout):
    transcripts = [
        '"so he began',
        "and went on",
        'to the end"',
        '"Stop!" she transcripts',
        'a 5" nail',
        '"',
    ]
    header = layout.replace("@", "path").format("text")
    content = "\n".join([header, *map(layout.format, transcripts)]).replace("|", delimiter)
    utterances = read(file, content)
    assert [(u.line, u.text) for u in utterances] == list(enumerate(transcripts, start=2))


def test_quotes_around_a_whole_common_voice_sentence_are_its_own(file):
    assert read(file, 'path\tsentence\n@\t"Go."')[0].text == '"Go."'


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("path,text\n@,well, well", 2, "3 cells and the header 2"),
        ("path,votes,text\n@,well", 2, "2 cells and the header 3"),
        ("path,duration,text\n@,1,5,well", 2, "4 cells"),
        ('path,offset,text\n@,"1,250",well', 2, "decimals or thousands"),
        ("path,text,sentence\n@,a,b", 1, "'text' and 'sentence' could each be"),
        ("title\npath,txt\n@,a", 2, "no column holds transcripts"),
        ("path,start,end,duration,text\n@,0,1,0.5,a", 2, "all three in seconds"),
        ("path,start,end,text\n@,1,0.5,a", 2, "before its start"),
        ("path,text,speaker\n@,yes, go,", 2, "4 cells"),
        ("path,text,,\n@,yes, go,", 2, "4 cells and the header 2"),
        ("path,speaker,text,duration\n@,hello,1.5", 2, "3 cells"),
        ("path,onset,offset,text\n@,0,1,a", 1, "could each be the start"),
        ("path,seg_start,seg_end,text\n@,0,1,a", 1, "'seg_start' may bound"),
        ("path,from,end,text\n@,0,1,a", 1, "no start"),
        ("path,text\n,a", 2, "audio cell is empty"),
        ('[{"audio_filepath": "@", "text": "a"},\n{"audio_filepath": "@"', 2, "not valid JSON"),
        ('[{"audio_filepath": "@", "text": "a"},', 1, "ends too soon"),
        ('[\n{"audio_filepath": "@",\n "text": a}]', 3, "not valid JSON"),
    ],
)
def test_where_the_meaning_is_unclear_it_says_why(file, content, line, cause):
    file.write_text(content.replace("@", NAME))
    [problem] = problems(file)
    assert (problem.line, cause in problem.reason) == (line, True), problem


@given(
    st.sampled_from(["path,text\n", "wav\ttext\tstart\n", "[{", "{\n"]), st.text('@1,\t"\n{}[]:')
)
def test_any_text_gives_rows_or_problems(file, start, rest):
    file.write_text((start + rest).replace("@", NAME))
    assert all(item.line >= 1 for item in scan(str(file), strict=True))
