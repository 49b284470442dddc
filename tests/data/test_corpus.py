"""Raw text for continued pretraining: .txt files and folders, and `data.overlong=split`."""

import gzip
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from padless.chat.tokenizer import ChatTokenizer
from padless.data import documents
from padless.data import examples as stored
from padless.data import load as loading
from padless.errors import UserError

WORDS = ["the", "river,", "Paris", "naïve", "東京。", "12", "runs.\n", "\n\n", "  far", "\tx", "y" * 150]


def prose(seed, words=400):
    return f"Tale {seed} " + " ".join(random.Random(seed).choices(WORDS, [20] * 10 + [0.5], k=words))


def targets(examples):
    return [token for example in examples for token in example.sequences[0].response.tolist()]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture(scope="module")
def with_bos():
    """A tokenizer like Llama 2's, which adds a BOS, and a space before the first word."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["</s>", "<s>"], show_progress=False)
    bpe.train_from_iterator([prose(0), "abcdefghijklmnopqrstuvwxyz P"], trainer)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")
    return ChatTokenizer(tokenizer, None, {}, {0})


@pytest.mark.parametrize("max_length", [2, 3, 50])
@pytest.mark.parametrize("has_bos", [False, True])
def test_each_token_of_a_split_text_is_a_target_once(has_bos, max_length, load, chat, with_bos, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 200)
    chat, text = with_bos if has_bos else chat, prose(0)
    whole = chat.tokenizer(chat.bos + text + chat.tokenizer.eos_token, add_special_tokens=False).input_ids
    from_file = load(text, name="book.txt", chat=chat, max_length=max_length).train
    from_row = load([{"text": text}], chat=chat, max_length=max_length, overlong="split").train
    assert from_file.fingerprint == from_row.fingerprint
    assert targets(from_file) == whole[1:] and set(from_file.lengths[:-1]) == {max_length}
    position = 1
    for example in from_file:  # the context is the true one, after any BOS
        (sequence,) = example.sequences
        bos = [1] if has_bos and position > 1 and max_length > 2 else []
        assert sequence.tokens[: sequence.prompt_length].tolist() == [*bos, whole[position - 1]]
        position += sequence.response_length


def test_a_text_without_any_space_and_one_that_just_fits_lose_nothing(load, chat, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 200)
    examples = load("x" + "東京。" * 300, name="dense.txt").train
    assert chat.decode(targets(examples)) == "東京。" * 300 + "<|end|>"
    (example,) = load([{"text": "x" * 397}], overlong="split").train  # a block would end inside its EOS
    assert example.sequences[0].tokens[-1] == chat.tokenizer.eos_token_id
    length = int(load(prose(1), name="fits.txt", max_length=9999).train.lengths[0])
    for overlong in ("drop", "split"):
        assert len(load(prose(1), name="fits.txt", max_length=length, overlong=overlong).train) == 1
    assert load(prose(1), name="fits.txt", max_length=length - 1).train.lengths.tolist() == [length - 1, 2]
    with pytest.raises(UserError, match=rf"(?s)data\.overlong=split.*shortest has {length:,} tokens"):
        load(prose(1), name="fits.txt", max_length=length - 1, overlong="drop")


def test_a_long_row_is_tokenised_in_blocks_and_stores_its_columns_once(load, chat, monkeypatch, tmp_path):
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 200)
    monkeypatch.setenv("PADLESS_CACHE", str(tmp_path / "cache"))
    sizes, encode = [], ChatTokenizer.encode
    monkeypatch.setattr(
        ChatTokenizer, "encode", lambda *args: sizes.extend(map(len, args[1])) or encode(*args)
    )
    rows = [{"text": prose(n, 1000), "html": str(n) * 100_000} for n in range(2)]
    examples = load(rows, max_length=50, overlong="split").train
    assert max(sizes) <= 3 * 200 and examples.metadata["sizes"]["details"] < 201_000
    in_first = len(load(rows[:1], max_length=50, overlong="split").train)
    expected = [rows[0]["html"]] * in_first + [rows[1]["html"]] * (len(examples) - in_first)
    assert [example.row["html"] for example in examples] == expected


def test_the_progress_bar_of_a_large_file_names_streaming(load, monkeypatch):
    shown, show = [], stored.show_progress
    monkeypatch.setattr(stored, "show_progress", lambda text, *args: shown.append(text) or show(text, *args))
    monkeypatch.setattr(loading, "SLOW_BYTES", 1000)
    load(prose(11, 10), name="small.txt"), load(prose(11), name="large.txt")
    assert ["data.streaming=true" in text for text in shown] == [False, True]


def test_a_folder_is_read_however_its_files_were_saved(load, tmp_path):
    texts = [prose(seed, 30) for seed in range(5)]
    texts[3] = "Question\n" + texts[3]
    files = {
        "1.txt": texts[0].encode("utf-8-sig"),
        "2.TXT": texts[1].replace("\n", "\r\n").encode("utf-16"),
        "10_how_to_train_a_dog.txt.gz": gzip.compress(texts[2].encode()),
        "a/b/dev notes.txt": texts[3],
        "z.txt": texts[4],
        "empty.txt": "",
        "blank.txt": " \r\n",
        "README.txt": "About this corpus",
        "index.json": "{}",
        "cover.png": b"\x89PNG",
        ".DS_Store": b"\0",
    }
    data = load(write(tmp_path / "corpus", files))
    assert data.train.fingerprint == load([{"text": text} for text in texts]).train.fingerprint
    assert "3 other files are not read: README.txt, cover.png, index.json" in "\n".join(data.notes)


def test_a_corpus_keeps_its_splits_apart(load, tmp_path):
    folder = write(
        tmp_path / "wiki", {"train/a.txt": "one two", "train/b/c.txt": "three", "test/a.txt": "four"}
    )
    data = load(folder, eval_split="test")
    assert (len(data.train), len(data.eval)) == (2, 1)
    with pytest.raises(UserError, match="has the splits"):
        load(write(tmp_path / "unclear", {"corpus.txt": "one", "test.txt": "two"}))


def test_what_cannot_be_a_corpus_is_an_error_that_names_the_remedy(load):
    with pytest.raises(UserError, match=r"line 3: .*data\.encoding"):
        load("one\ntwo\ncafé au lait".encode("cp1252"), name="old.txt")
    with pytest.raises(UserError, match="put a first line `prompt`"):
        load("What is 2+2?\nWhat is 3+3?\n", "prompts", name="prompts.txt")
    with pytest.raises(UserError, match=r"(?s)Found: task, fix.*data\.txt_format=text"):
        load("task\tfix\na\tb\n", name="table.txt")
    assert len(load("task\tfix\na\tb\n", name="table.txt", txt_format="text").train) == 1
    for content in ('{"text": "a"}\n{"text": "b"}\n', '[\n  {\n    "text": "a"\n  }\n]'):
        with pytest.raises(UserError, match=r"holds JSON.*\.jsonl"):
            load(content, name="rows.txt")
    assert load("My export\nprompt,completion\na,b\n", name="titled.txt").train[0].prompt == "a"
    assert len(load("One line\twith a tab", name="line.txt").train) == 1
    with pytest.raises(UserError, match="cannot be split"):
        load([{"prompt": "a", "completion": "b"}], overlong="split", eval_fraction=0.1)


def test_dropping_text_rows_says_what_share_of_the_tokens_is_lost(load):
    notes = load([{"text": "ab"}] * 20 + [{"text": prose(0, 2000)}]).notes
    assert any("hold 99% of the tokens" in note and "data.overlong=split" in note for note in notes)


def test_documents_are_held_out_whole_unless_all_are_too_long(load, tmp_path):
    rows = [{"text": prose(n % 30, 2000 if n == 7 else 60), "id": n % 30} for n in range(36)]
    everything = load(rows, max_length=32, overlong="split").train
    data = load(rows, max_length=32, overlong="split", eval_fraction=0.1)
    trained, held_out = ({example.row["id"] for example in split} for split in (data.train, data.eval))
    assert trained.isdisjoint(held_out) and len(data.train) + len(data.eval) == len(everything)
    assert len(data.eval) == pytest.approx(0.1 * len(everything), rel=0.2)

    data = load(prose(0, 3000), name="book.txt", max_length=32, eval_fraction=0.1)
    everything = load(tmp_path / "book.txt", max_length=32).train
    assert sorted(targets(data.train) + targets(data.eval)) == sorted(targets(everything))
    assert len(data.eval) == pytest.approx(0.1 * len(everything), rel=0.2)
    assert any("too long to hold out whole" in note for note in data.notes)
