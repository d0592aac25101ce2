"""Each format gives the same records however its file was saved, and a bad file is refused with its cause."""

import csv
import gzip
import io
import json
import random
import tarfile
import unicodedata

import datasets
import pytest
from xopen import xopen

from hf_moe.data.columns import Columns
from hf_moe.data.files import json_values, read_file
from hf_moe.data.records import Chat, Completion
from hf_moe.data.sources import read_texts
from tests.data.chats import answer, call, chat_tokenizer, tokenized, user, write_rows

TEXTS = ["Hello, world", 'Café is "open"; come', "two\nlines", "NA", "007", "力枫 ✅"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(header=("id", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(tmp_path, name, content, field=None):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_texts(str(path), field))


CLEAN = {
    "txt": ("\n".join(TEXTS) + "\n", ["\n".join(TEXTS)]),
    "jsonl": (lines(), TEXTS),
    "json": (json.dumps(ROWS, indent=2), TEXTS),
    "csv": (table(), TEXTS),
    "tsv": (table(delimiter="\t"), TEXTS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n{text}\n  \n".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("extension", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, extension, saved):
    content, expected = CLEAN[extension]
    assert read(tmp_path, f"my files [2]/data (copy) [1].{extension.upper()}", SAVED[saved](content)) == expected
    assert read(tmp_path, f"data.{extension}.gz", gzip.compress(SAVED[saved](content))) == expected


@pytest.mark.parametrize("compression", ["bz2", "xz", "zst"])
@pytest.mark.parametrize("extension", ["txt", "jsonl", "tsv"])
def test_a_compressed_file_reads_whole_or_not_at_all(tmp_path, extension, compression):
    content, expected = CLEAN[extension]
    with xopen(path := tmp_path / f"a.{extension}.{compression}", "wb", threads=0) as file:
        file.write(content.encode())
    assert list(read_texts(str(path))) == expected
    with pytest.raises(ValueError, match="is not a complete"):
        read(tmp_path, path.name, path.read_bytes()[:-9])


FORMS = {
    "far-down.csv": "\n" * 100 + table(),
    "own-lists.json": json.dumps([{"sources": [{"text": "no"}], "text": text} for text in TEXTS]),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header-case.csv": table(("ID", "Text ")),
    "title.csv": "Export of 3 May, by text\n\n" + table(),
    "title-is-text.csv": "Text\n\n" + table(),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "blank-rows.csv": table().replace("\n3,", "\n\n,\n3,") + ",\n,\n",
    "padded.csv": table(quoting=csv.QUOTE_NONNUMERIC).replace(',"', ', "'),
    "one-column.csv": 'text\nHello, world\n"Café is ""open""; come"\n"two\nlines"\nNA\n007\n力枫 ✅\n',
    "array.jsonl": json.dumps(ROWS),
    "lines.json": lines(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "trailing-commas.jsonl": lines().replace("}\n", ', "tags": ["a, ]", ],},\n'),
    "strings.json": json.dumps(TEXTS),
    "key-case.jsonl": lines({"TEXT": text} for text in TEXTS),
    "joined.jsonl": lines(ROWS[:2]) + "\ufeff" + lines(ROWS[2:]),
    "empty-rows.jsonl": lines([{"text": None}, *ROWS, {"text": " "}]),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_of_the_same_rows(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == TEXTS


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"Stop," she said\n2\t"open\n') == ['"Stop," she said', '"open']


def tar(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("rows.jsonl")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


BAD = {
    "rows.jsonl.txt": (lines(), "seems to hold rows .* end in .jsonl"),
    "rows.dat": (table(), "seems to hold rows .* end in .csv"),
    "rows.tar.gz": (tar(lines().encode()), "a tar archive"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "table.arrow": (b"ARROW1\0\0\xff\xff\xff\xff", "a binary file"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), r"rows under \['train', 'test'\]"),
    "header.csv": (
        "kind,body\nphoto,A gull.\ntext,It is late.\ntext,It has left.\n",
        "line 1: no column .*'kind', 'body'",
    ),
    "legacy.txt": ("Café noir".encode("cp1252"), "not utf-8 text, near .*Caf.*dataset_encoding"),
    "sheet.xlsx": (b"PK\x03\x04rest", "Office document"),
    "empty.txt": ("\n", "no text to learn"),
    "header-only.csv": ("id,text\n", "no text to learn"),
    "other-column.csv": ("id,body\n1,a\n", "line 1: no column 'text'.*'body'.*dataset_text_field"),
    "same-column.csv": ("text,text\na,b\n", "same name"),
    "two-forms.csv": ("text,prompt,completion\na,b,c\n", "could be in 'text' or 'prompt' with 'completion'"),
    "unquoted-comma.csv": ("id,text\n1,a\n2,b, c\n", r"line 3: 3 cell\(s\) under a header of 2"),
    "unquoted-break.csv": ("text,id\na\nb,1\n", "line 2: 1 cell"),
    "open-quote.csv": ('id,text\n1,"a\n2,b\n', "line 2: unexpected end"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b}\n{"text": "c"}\n', "line 3: .*not valid JSON"),
    "fenced.jsonl": ('```json\n{"text": "a"}\n```\n', "line 1: the record that starts '```json'"),
    "cut.json": ('[{"text": "a"},', "cut short"),
    "missing.jsonl": ('{"text": "a"}\n{"body": "b"}\n', "line 2: no column"),
    "number.jsonl": ('{"text": 1.50}\n', "expected text, not 1.5"),
    "half-emoji.jsonl": ('{"text": "a \\ud83d"}\n', "line 1: .*half of a character"),
    "deep.jsonl": ('{"a":' * 100_000, "nested too deeply"),
    "long-number.jsonl": ('{"text": "a"}\n{"text": "b", "n": ' + "7" * 3_000_000 + "}", "line 2: .*over 4,300 digits"),
    "long-number.json": ('{"data": [{"text": "b", "n": ' + "7" * 3_000_000 + "}]}", "over 4,300 digits"),
    "cut-line.jsonl": ('{"text": "a"}\n{"text": "b', "line 2: .*Unterminated string. The file was probably cut short"),
    "wrapped-row.json": ('{"data": [\n{"text": "a"},\n{"body": "b"}]}', "line 3: no column"),
    "no-comma.json": ('[{\n"id": 1\n"text": "a"}]', "line 1: .*Expecting ',' delimiter on line 3"),
    "role.jsonl": ('{"messages": [{"role": "bot", "content": "a"}]}', "unknown role 'bot'"),
    "no-role.jsonl": ('{"messages": [{"speaker": "gpt", "value": "a"}]}', "needs a 'role' and a 'content'"),
    "no-answer.jsonl": ('{"messages": [{"role": "user", "content": "a"}]}', "none of its rows has an answer"),
    "cut.txt.gz": (gzip.compress(b"a" * 100)[:-6], "not a complete gzip file"),
    "cut.parquet": (b"PAR1", "not a complete Parquet file"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("dump", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))], ids=["array", "lines"])
def test_half_a_character_does_no_harm_in_a_column_that_is_not_used(tmp_path, dump):
    """The lines are long, so the pieces in which they are read end at every place in an escape."""
    chance = random.Random(0)
    whole, halves = ["😀", "é", "a", "\\", "\\ud83d", "\n"], ["\ud83d", "\ude00"]
    texts = ["<" + "".join(chance.choices(whole, k=20_000)) + ">" for _ in range(20)]
    rows = [{"title": "".join(chance.choices(whole + halves, k=20_000)), "text": text} for text in texts]
    assert read(tmp_path, "a.json", dump(rows)) == texts


@pytest.mark.parametrize("chunk", range(1, 12))
def test_json_reads_the_same_wherever_the_pieces_of_its_file_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_values, "_CHUNK", chunk)
    rows = [{"n": [-1.5e-30, float("-inf"), None], "text": text + '😀\\",}'} for text in TEXTS]
    wrapped = json.dumps({"version": 123456789.25e3, "data": rows, "count": 1234567890123456}, indent=1)
    for content in (json.dumps(rows), "\n".join(map(json.dumps, rows)), wrapped, wrapped.replace("null", "null,")):
        assert read(tmp_path, "a.json", content) == [row["text"] for row in rows]


def test_half_a_character_is_refused_wherever_a_template_would_write_it(tmp_path):
    row = {"messages": [user("When?"), answer("", tool_calls=[call({"pier": "north \ud83d"})])]}
    with pytest.raises(ValueError, match=r"a.jsonl, line 1: .*'\\ud83d', half of a character"):
        tokenized(write_rows(tmp_path / "a.jsonl", row), chat_tokenizer())


def test_a_named_encoding_and_named_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("Frage;Antwort\nWo?; Im Café\n".encode("cp1252"))
    columns = Columns(prompt="frage", completion="antwort")
    assert list(read_file(path, columns, "cp1252")) == [Completion("Wo?", " Im Café")]


def test_chats_come_from_messages_from_a_cell_and_from_a_pair_of_lists(tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user", "assistant")]
    path = tmp_path / "a.jsonl"
    rows = [{"messages": turns}, {"Messages": json.dumps(turns)}, {"prompt": turns[:3], "completion": turns[3:]}]
    path.write_text(lines(rows))
    chats = list(read_file(path, Columns()))
    assert chats == [Chat(turns, [1, 3]), Chat(turns, [1, 3]), Chat(turns, [3])]


def test_json_may_hold_whatever_python_writes(tmp_path):
    rows = [row | {"flags": [True, None, -1.5e3, float("nan"), float("-inf"), 10**30]} for row in ROWS]
    for content in (json.dumps(rows), json.dumps(rows, indent=1), lines(rows)):
        assert read(tmp_path, "a.json", content) == TEXTS


@pytest.mark.parametrize("gaps", [[""], [" "], [" ", "\n"], [" "] * 50 + ["\n", "\n\n"]])
def test_the_passages_of_a_long_file_join_up_to_it(tmp_path, gaps):
    choose = random.Random(0).choice
    text = "".join("word" + choose(gaps) for _ in range(20_000)).strip()
    path = tmp_path / "a.txt"
    path.write_text(text + "\n" * 9000)
    passages = list(read_file(path, Columns()))
    assert "".join(passage.text for passage in passages) == text
    assert max(len(passage.text) for passage in passages) < 10_000
    inner = [(False, False)] * (len(passages) - 2)
    assert [(passage.starts, passage.ends) for passage in passages] == [(True, False), *inner, (False, True)]


def test_parquet_and_saved_datasets(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a [1].parquet")
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(tmp_path / "two")
    for name in ("a [1].parquet", "one", "two"):
        assert list(read_texts(str(tmp_path / name))) == TEXTS


def test_a_folder_gives_its_data_files_and_says_what_it_left_out(tmp_path, caplog):
    (tmp_path / "deep").mkdir()
    files = {"a.txt": "one", "deep/b.jsonl": '{"text": "two"}', "test drive.txt": "three"}
    for name, content in (
        files | {"README.md": "no", ".hidden.txt": "no", "photo.png": "no", "notes.pdf": "no"}
    ).items():
        (tmp_path / name).write_text(content)
    assert list(read_texts(str(tmp_path))) == ["one", "two", "three"]
    assert "notes.pdf" in caplog.text and "photo.png" not in caplog.text  # which a chat may name


def test_a_column_named_for_plain_text_is_not_ignored_in_silence(tmp_path, caplog):
    (tmp_path / "rows.dat").write_text("body: a")
    assert list(read_texts(str(tmp_path / "rows.dat"), "body")) == ["body: a"]
    assert "rows.dat is read as plain text" in caplog.text


def test_a_misspelt_file_name_gets_a_suggestion(tmp_path):
    (tmp_path / "stories.txt").write_text("a")
    with pytest.raises(FileNotFoundError, match="Did you mean .*stories.txt"):
        read_texts(str(tmp_path / "storys.txt"))
