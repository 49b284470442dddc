"""Every file format gives the same rows, and a broken file is reported with its line."""

import csv
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from padless.config import DataConfig
from padless.data.files import open_files
from padless.data.load import load_data
from padless.data.rows import MAX_ROW_CHARACTERS
from padless.errors import UserError
from tests.chat.helpers import turns

ANSWERS = ["007", "NA", "1.50", "2024-01-02"]
PROMPTS = ["Code, agent?", 'Say "café"', "Two\nlines; here", " When\t"]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, ANSWERS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), rows=None):
    text = io.StringIO()
    rows = rows or zip(PROMPTS, ANSWERS)
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


SPELLINGS = {
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "wrapped-indented.jsonl": json.dumps({"rows": ROWS}, indent=1),
    "lists.json": json.dumps({"prompt": PROMPTS, "answer": ANSWERS}),
    **{
        f"pandas-{orient}.json": pd.DataFrame(ROWS).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "little.jsonl": JSONL.encode("utf-16"),
    "big.json.gz": gzip.compress(("\ufeff" + json.dumps(ROWS)).encode("utf-16-be")),
    "excel.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "known-title.csv": "Conversations\n" + table(),
    "spaced-title.csv": "Prompt, first draft\n\n" + table(),
    "plain.csv": table(),
    "windows.CSV": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": table(";"),
    "titled.csv": "Questions, first draft\n\n" + table(";") + ";\n\n",
    "headers.csv": table(header=(" PROMPT", "Answer ")),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "plain.tsv": table("\t"),
    "plain.parquet": parquet(ROWS),
    "zipped.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_same_rows_give_the_same_tokens_in_every_file_format(load, name):
    assert load(SPELLINGS[name], name=name).train.fingerprint == load(ROWS).train.fingerprint
    examples = load(SPELLINGS[name], "prompts", name=name).train
    assert [(example.prompt, example.row["answer"]) for example in examples] == list(zip(PROMPTS, ANSWERS))


def test_saved_folders_and_the_hub_give_the_same_tokens(load, chat, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    expected = load(ROWS).train.fingerprint
    splits = {"train": ROWS, "test": ROWS[:1]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path / "saved")
    assert load(tmp_path / "saved" / "train").train.fingerprint == expected
    assert len(load(tmp_path / "saved", eval_split="test").eval) == 1
    with pytest.raises(UserError, match="has the splits train, test"):
        load(tmp_path / "saved", split="dev")

    repository = tmp_path / "repository"
    repository.mkdir()
    for name, rows in splits.items():
        (repository / f"{name}.parquet").write_bytes(parquet(rows))

    def from_hub(**keys):
        return load_data(DataConfig(source="hub", name=str(repository), **keys), chat, "replies", 0, 512)

    data = from_hub(eval_split="test")
    assert (data.train.fingerprint, len(data.eval)) == (expected, 1)
    assert len(from_hub(split="train[:2]").train) == 2
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    with pytest.raises(UserError, match="Cannot load the split dev"):
        from_hub(split="dev")


def test_messages_are_the_same_in_every_format(load):
    rows = [
        {"messages": turns("a", "b", "c", "d")},
        {"messages": [*turns("e"), turns("", "f")[1] | {"x": 1}]},
    ]
    cells = table(header=["messages"], rows=[[json.dumps(row["messages"])] for row in rows])
    assert load(rows).train.fingerprint == load(cells, name="a.csv").train.fingerprint
    assert load(rows).train.fingerprint == load(parquet(rows), name="a.parquet").train.fingerprint


def test_json_values_are_not_coerced(load, chat):
    written = ["42", '"007"', '"1.50"', '"NA"', '"2024-01-02"', "1.50"]
    text = "".join(f'{{"prompt": "p", "answer": {value}}}\n' for value in written)
    answers = [example.row["answer"] for example in load(text, "prompts").train]
    assert answers == [42, "007", "1.50", "NA", "2024-01-02", 1.5]
    assert str(answers[-1]) == "1.50"
    replies = [chat.decode(example.sequences[0].response[:-1]) for example in load(text).train]
    assert replies == [value.strip('"') for value in written]


@pytest.mark.parametrize("step", [1, -1])
def test_a_field_may_be_null_or_absent_in_some_rows(load, step):
    rows = [{"prompt": "p", "answer": None}, {"prompt": "q", "answer": "a", "hint": "h"}]
    data = load(rows[::step], "prompts")
    assert [e.row for e in data.train][::step] == [
        {"answer": None, "hint": None},
        {"answer": "a", "hint": "h"},
    ]
    assert "no answer in 1 of 2 rows" in data.notes[1]


def test_a_non_utf8_file_is_read_when_its_encoding_is_configured(load):
    assert (
        load(table().encode("cp1252"), name="a.csv", encoding="cp1252").train.fingerprint
        == load(ROWS).train.fingerprint
    )


def read(path, **keys):
    return [row for _, row in open_files(str(path), DataConfig(**keys), None).read()]


@pytest.mark.parametrize(
    ("text", "texts"),
    [
        ("text,label\na,1\nquestion,answer\nb,0\n", ["a", "question", "b"]),
        ("text,label\nquestion,answer\nb,0\n", ["question", "b"]),
        (",text,label\n0,a,1\n1,question,answer\n", ["a", "question"]),
        ("text;label\na;1\nx,question,answer,y;0\n", ["a", "x,question,answer,y"]),
        ('text\n"A table:\nquestion,answer\n1,2"\nb\n', ["A table:\nquestion,answer\n1,2", "b"]),
    ],
)
def test_a_data_row_that_holds_column_names_is_not_taken_for_the_header(tmp_path, text, texts):
    (tmp_path / "a.csv").write_text(text)
    assert [row["text"] for row in read(tmp_path / "a.csv")] == texts


@pytest.mark.parametrize(
    ("cells", "quoted"),
    [(['"Open', "b", 'shut"', "d"], ["Open\tx\nb\tx\nshut", "d"]), (['"Hello"', "b"], ["Hello", "b"])],
)
def test_a_tsv_with_ambiguous_quotes_raises_and_suggests_the_quoting_option(load, tmp_path, cells, quoted):
    with pytest.raises(UserError, match=r"line 2: .*data.quoting=csv.*data.quoting=none"):
        load("prompt\tanswer\n" + "".join(f"{cell}\tx\n" for cell in cells), name="a.tsv")
    assert [row["prompt"] for row in read(tmp_path / "a.tsv", quoting="none")] == cells
    assert [row["prompt"] for row in read(tmp_path / "a.tsv", quoting="csv")] == quoted


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("a.tsv", '"Hello" she said', '"Hello" she said'),
        ("a.tsv", '"Say ""hello"""', 'Say "hello"'),
        ("excel.txt", '"One, two"', "One, two"),
    ],
)
def test_a_tsvs_quoting_is_detected_where_it_is_unambiguous(tmp_path, name, cell, value):
    (tmp_path / name).write_text(f"prompt\tanswer\n{cell}\tx\n")
    assert read(tmp_path / name) == [{"prompt": value, "answer": "x"}]


def test_a_json_array_is_streamed_row_by_row(tmp_path, monkeypatch):
    monkeypatch.setattr("padless.data.json_files.MAX_ROW_CHARACTERS", 2000)
    monkeypatch.setattr("padless.data.json_files.BLOCK_CHARACTERS", 777)
    rows = [{"text": "é" * (n % 1900)} for n in range(3000)]
    text = json.dumps(rows, indent=1, ensure_ascii=False)
    (tmp_path / "a.json").write_text(text)
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b'[{"text": "' + b"a" * 3_000_000))
    sources = [open_files(str(tmp_path / name), DataConfig(), None) for name in ("a.json", "bomb.json.gz")]
    tracemalloc.start()
    try:
        assert sum(found == (2 + 3 * n, rows[n]) for n, found in enumerate(sources[0].read())) == 3000
        with pytest.raises(UserError, match="over the limit"):
            list(sources[1].read())
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()

    line = json.dumps(rows[:200])[:-1] + ", {oops}]"
    (tmp_path / "a.json").write_text(line)
    with pytest.raises(UserError, match=f"character {line.index('oops') + 1}"):
        read(tmp_path / "a.json")


def test_a_json_array_keeps_nan_large_integers_and_the_spelling_of_numbers(tmp_path):
    values = ["NaN", "123456789012345678901234567890", "1e5", "0.0000001"]
    (tmp_path / "a.json").write_text("[" + ",\n".join(f'{{"answer": {value}}}' for value in values) + "]")
    assert [str(row["answer"]) for row in read(tmp_path / "a.json")] == ["nan", *values[1:]]


GOOD = '{"prompt": "p", "completion": "c"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + '\n{"prompt": "p', "line 3: Not valid JSON"),
    "twice.jsonl": (GOOD.strip() + GOOD, "line 1: There is more after"),
    "list.jsonl": (GOOD + "[1]", "line 2: A row must be a JSON object"),
    "lacking.jsonl": (GOOD + '{"prompt": "p", "answer": "a"}', "line 2: The row has no completion"),
    "unknown.jsonl": ('{"q": "p", "a": "c"}', "line 1: Needed columns: prompt and completion.*Found: q, a"),
    "nested.jsonl": (GOOD + '{"prompt": "p", "completion": {"a": 1}}', "line 2: completion must be text"),
    "role.jsonl": ('{"messages": [{"role": "robot", "content": ""}]}', "line 1: .*role 'robot'"),
    "sound.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "line 1: .*audio"),
    "half.jsonl": (GOOD + '{"prompt": "\\ud83d", "completion": "c"}', "line 2: .*lone surrogate"),
    "deep.jsonl": ('{"prompt": ' + "[" * 100_000, "line 1: The JSON is nested too deeply"),
    "huge.jsonl": (GOOD + " " * (MAX_ROW_CHARACTERS + 1), "line 2: The row is over the limit"),
    "chatty.jsonl": (json.dumps({"messages": turns(*"a" * 1001)}), "line 1: .*limit of 1,000 messages"),
    "empty.jsonl": ("\n", "has no rows"),
    "broken.json": (f"[\n{GOOD},{{oops}}]", "line 3: Not valid JSON"),
    "cut.json": (f"[{GOOD}", "line 2: A JSON array file must hold exactly one array, and end with"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
    "inner.json": (json.dumps({"data": [*ROWS, {"prompt": "p"}]}), "line 1, row 5: The row has no answer"),
    "large.json": (json.dumps({"data": [{"text": "a" * MAX_ROW_CHARACTERS}]}), "holds all the rows"),
    "chat.jsonl": (json.dumps({"chat": turns("a", "b")}), "Found: chat"),
    "unknown.csv": ("q,a\nx,y\nquestion,answer\nz,w\n", "Needed columns.*Found: q, a"),
    "ragged.csv": ('prompt,answer\n"a\nb",c\nd,e,f\n', "line 4: The row has 3 cells and the header has 2"),
    "quote.csv": ('prompt,answer\n"a,b\nc,d\n', "line 2: A quoted value is not closed"),
    "double.csv": ("prompt,Prompt,answer\na,b,c\n", "line 1: Two columns are called prompt"),
    "latin.csv": (table().encode("cp1252"), "line 3: .*data.encoding"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "Cannot read"),
    "text.parquet": (GOOD, "as Parquet"),
    "sheet.xlsx": (GOOD, "must end in one of"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_the_error_for_a_malformed_file_names_the_file_and_line(load, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}|{message}.*{name}"):
        load(content, name=name)
