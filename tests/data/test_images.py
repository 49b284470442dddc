"""Rows with images, in every shape that users have, give the tokens of the model's own processor."""

import base64
import io
import json
import os
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from padless.api.data import data_overrides
from padless.chat.tokenizer import load_chat_tokenizer
from padless.chat.transcript import prompt_with_images
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError
from padless.images.identity import image_keys, marker
from tests.tiny_vision import load_chat, noise_png, save_tiny_vision

CAT, DOG = noise_png(0), noise_png(1)
CAT_64 = base64.b64encode(CAT).decode()
PLACE, ASK = {"type": "image"}, {"type": "text", "text": "Who?"}
REPLY = {"role": "assistant", "content": "Tom"}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def vision_chat(vision_folder):
    return load_chat(vision_folder)


@pytest.fixture
def see(load, vision_chat, tmp_path):
    """`load` for a vision model, with cat.png and dog.png beside the data."""
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(DOG)
    return partial(load, chat=vision_chat)


def files_of(chat, sequence):
    return [chat.images.store.read(key) for key in image_keys(sequence.tokens)]


def test_every_shape_of_a_row_gives_the_same_tokens(see, vision_chat):
    parts = [
        {"type": "image", "path": "cat.png"},
        {"type": "image", "image": "cat.png", "text": None},
        {"type": "image", "base64": CAT_64},
        {"type": "image", "data": CAT_64, "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": CAT_64}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{CAT_64}", "detail": "auto"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{CAT_64}"},
    ]
    plain = {"role": "user", "content": "Who?"}
    rows = [{"messages": [user(part, ASK), REPLY]} for part in parts] + [
        {"messages": [user(PLACE, ASK), REPLY], "images": ["cat.png"]},
        {"messages": [plain, REPLY], "image": {"bytes": None, "path": "cat.png"}},
        {"messages": [plain, REPLY], "image": " .\\cat.png "},
        {
            "messages": [user(PLACE | {"image": {"bytes": None, "path": None}}, ASK), REPLY],
            "image": "cat.png",
        },
        {"messages": [plain | {"images": [CAT_64]}, REPLY]},
        {"messages": [{"from": "human", "value": "<image>Who?"}, REPLY], "images": "['cat.png']"},
        {"messages": json.dumps([user(parts[0], ASK), REPLY]), "image": "cat.png"},
    ]
    data = see([*rows, {"messages": [plain, REPLY], "images": [None, " ", {"path": None}]}])
    *with_image, without = [example.sequences[0] for example in data.train]
    text = marker(vision_chat.images.store.add(CAT)) + "Who?"
    (prompt,) = vision_chat.encode([vision_chat.render([{"role": "user", "content": text}], generate=True)])
    for sequence in with_image:
        assert sequence.tokens[: sequence.prompt_length].tolist() == prompt
        assert sequence.response.tolist() == without.response.tolist()
    assert without.tokens.min() >= 0
    assert data.train.has_images
    assert "1 distinct images" in data.notes[0]


@pytest.mark.parametrize("kind", ["replies", "pairs", "labelled", "prompts"])
def test_a_warm_cache_finds_the_images_of_every_kind_of_data(see, vision_folder, kind):
    turns = [user(ASK, PLACE), REPLY, user(PLACE)]
    sides = {"chosen": [*turns, REPLY], "rejected": [*turns, REPLY | {"content": "Rex"}]}
    rows = [sides | {"images": ["dog.png", CAT_64]}, sides | {"images": [CAT_64, "dog.png"]}]
    see(rows, kind)
    chat = load_chat(vision_folder)
    for example, expected in zip(see(rows, kind, chat=chat).train, ([DOG, CAT], [CAT, DOG]), strict=True):
        assert all(files_of(chat, sequence) == expected for sequence in example.sequences)


def test_a_part_with_an_index_gets_that_image_of_the_column(see, vision_chat):
    prompt = [user(PLACE | {"index": 1}, ASK, PLACE | {"index": 0})]
    (example,) = see([{"prompt": prompt, "images": "['cat.png' 'dog.png']"}], "prompts").train
    assert files_of(vision_chat, example.sequences[0]) == [DOG, CAT]


def test_no_setting_drops_an_image_unasked(see, vision_chat, vision_folder):
    rows = [{"prompt": [user({"type": "image", "path": "dog.png"})], "image": "ubuntu:22.04"}]
    assert files_of(vision_chat, see(rows, "prompts", ignore_columns=["image"]).train[0].sequences[0]) == [
        DOG
    ]

    rows = [{"prompt": "Who?", "image": "cat.png"}]
    with pytest.raises(UserError, match="write <image> instead"):
        see(rows, "prompts", prompt_template="{image} {prompt}")

    text_only = load_chat(vision_folder)  # with the same tokenizer, and so the same key in the token cache
    text_only.images.are_supported = False
    assert not see(rows, "prompts", chat=text_only, strict_columns=False).train.has_images
    assert see(rows, "prompts", strict_columns=False).train.has_images


def test_cached_images_are_refused_by_a_run_that_did_not_check_any(see, vision_folder):
    see(rows := [{"prompt": "Who?", "image": "cat.png"}], "prompts")
    (chat := load_chat(vision_folder)).images.refusal = "it is unchecked"
    with pytest.raises(UserError, match="it is unchecked"):
        see(rows, "prompts", chat=chat)


def test_a_changed_file_or_setting_is_tokenised_again(see, vision_chat, vision_folder, tmp_path):
    rows = [{"prompt": "Who?", "completion": "Tom", "image": "cat.png"}]
    (tmp_path / "cat.png").write_bytes(noise_png(4))
    before = see(rows).train
    (tmp_path / "cat.png").write_bytes(noise_png(5))
    with pytest.raises(UserError, match="has changed since"):
        files_of(vision_chat, before[0].sequences[0])
    after = see(rows).train
    assert after.fingerprint != before.fingerprint
    assert files_of(vision_chat, after[0].sequences[0]) == [noise_png(5)]

    (tmp_path / "other").mkdir()
    (tmp_path / "other/cat.png").write_bytes(DOG)
    assert files_of(vision_chat, see(rows, name="other/rows.jsonl").train[0].sequences[0]) == [DOG]
    both = see(tmp_path / "**/rows.jsonl").train
    assert [files_of(vision_chat, example.sequences[0]) for example in both] == [[DOG], [noise_png(5)]]

    one_tile = DataConfig(image_kwargs={"do_image_splitting": False})
    tokens = (
        see(rows, chat=load_chat_tokenizer(ModelConfig(str(vision_folder)), one_tile))
        .train[0]
        .sequences[0]
        .tokens
    )
    assert (tokens < 0).sum() == 4 < (after[0].sequences[0].tokens < 0).sum()


def test_rows_are_duplicates_only_if_their_images_have_the_same_content(see, tmp_path):
    (tmp_path / "copy.png").write_bytes(CAT)
    rows = [{"prompt": "Who?", "answer": "Tom", "image": f"{name}.png"} for name in ("cat", "copy", "dog")]
    train = see(rows, "prompts").train
    for digests in (train.message_digests, train.compute_token_digests()):
        assert digests[0] == digests[1] != digests[2]
    mix = see(rows, "prompts", eval_fraction=0.3)
    assert mix.has_images
    assert sorted([len(mix.train), len(mix.eval)]) == [1, 2]


def test_an_answer_has_a_tag_for_an_image(see):
    reply = REPLY | {"content": [{"type": "image", "path": "cat.png"}, ASK]}
    assert see([{"messages": [user(ASK), reply]}], "prompts").train[0].row["answer"] == "<image>Who?"


def test_a_reward_gets_images_in_place_of_markers(see, vision_chat):
    (example,) = see([{"prompt": [user(ASK, PLACE)], "images": ["dog.png"]}], "prompts").train
    prompt, row = vision_chat.images.unmark([example.prompt, example.row], vision_chat.images.store.read)
    assert prompt == [user(ASK, {"type": "image", "image": DOG})]
    assert row == {"images": [DOG]}
    (plain,) = see([{"prompt": [user(ASK)], "image": "dog.png"}], "prompts", system_prompt="Be brief.").train
    shown = vision_chat.images.unmark(prompt_with_images(plain), vision_chat.images.store.read)
    assert shown == [user({"type": "image", "image": DOG}, ASK)]  # with no system prompt, as on text
    assert np.asarray(vision_chat.images.unmark(example.row)["images"][0]).shape == (16, 24, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "absent.png"}, "absent.png: No such file"),
        ({"image": "cut.png"}, "cut.png: The image is broken"),
        ({"image": "rows.jsonl"}, "none of the formats"),
        ({"image": "pipe.png"}, "not a regular file"),
        ({"image": "http://localhost/cat.png"}, "data.fetch_images=true"),
        ({"image": "cat.png", "images": ["dog.png"]}, "both image and images"),
        ({"prompt": "<image> or <image>?", "image": "cat.png"}, r"2 <image> tag.*1 image"),
        ({"prompt": [user(PLACE, ASK)]}, r"1 image part.*0 image"),
        ({"prompt": [user(PLACE, ASK | {"text": "<image>"})], "image": "cat.png"}, "spells <image>"),
        ({"prompt": [user({"type": "image", "path": "cat.png", "max_pixels": 9})]}, "field 'max_pixels'"),
        ({"completion": [REPLY | {"content": [PLACE]}], "image": "cat.png"}, "A reply has an image"),
        ({"prompt": marker(7)}, "U\\+FDD0"),
        ({"system": marker(7)}, "U\\+FDD0"),
        ({"prompt": [user({"type": "input_audio", "input_audio": {}})]}, "holds audio"),
        ({"image": "cat.png", "image_2": "dog.png"}, "image_2 holds images that the model would not see"),
        ({"image": "ubuntu:22.04"}, r"No such file.*ignore_columns=\[image\]"),
        (
            {"prompt": [user(ASK), {"role": "tool", "content": [{"type": "audio", "data": "UklG"}]}]},
            "holds audio",
        ),
        ({"image": str({"bytes": CAT, "path": None})}, "Save the data as Parquet"),
        ({"prompt": "Who is <img>cat.png</img>?"}, "<img>cat.png</img>, but the row has no image"),
        ({"image": "cat.mp4"}, "cat.mp4 is video"),
        ({"prompt": "Is <image> a cat?", "image": None}, r"1 <image> tag.*0 image"),
        ({"prompt": [user(PLACE | {"text": "Who?"})], "image": "cat.png"}, "field 'text'"),
        ({"prompt": [user(*[PLACE | {"index": 0}] * 2)], "images": ["cat.png", "dog.png"]}, "only some of"),
        ({"image": "cat.png", "rejected_image_path": "dog.png"}, "for one side of a pair"),
        ({"videos": ["cat.mp4"], "image": "cat.png"}, "videos holds video"),
    ],
)
def test_a_bad_row_is_named(see, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(CAT[:-200])
    os.mkfifo(tmp_path / "pipe.png")
    good = {"prompt": "Who?", "completion": "Tom"}
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        see([good, good | row, good | {"image": "dog.png"}])


def test_a_text_only_model_stops_unless_the_images_are_ignored(load):
    rows = [{"messages": [user(PLACE, ASK), REPLY], "images": ["absent.png"]}]
    with pytest.raises(UserError, match=r"line 1: .*text-only model.*data.ignore_columns=\[images\]"):
        load(rows)
    text = load([{"messages": [user(ASK), REPLY]}]).train
    assert load(rows, ignore_columns=["images"]).train.fingerprint == text.fingerprint
    assert not text.has_images


def test_tables_and_folders_of_datasets_keep_their_images(see, vision_chat, tmp_path):
    import datasets

    features = datasets.Features({"prompt": datasets.Value("string"), "images": [datasets.Image()]})
    images = [[{"bytes": DOG, "path": "absent.png"}], [{"bytes": None, "path": "cat.png"}], []]
    table = datasets.Dataset.from_dict({"prompt": ["Who?"] * 3, "images": images}, features)
    pq.write_table(table.data.table, tmp_path / "rows.parquet")
    found = [files_of(vision_chat, e.sequences[0]) for e in see(tmp_path / "rows.parquet", "prompts").train]
    assert found == [[DOG], [CAT], []]

    captions = {"columns": {"completion": "text"}, "prompt_template": "<image>Who?"}
    (caption,) = see("file_name,text\ndog.png,Rex\n", name="metadata.csv", **captions).train
    (row,) = see([{"prompt": "Who?", "completion": "Rex", "image": "dog.png"}]).train
    assert caption.sequences[0].tokens.tolist() == row.sequences[0].tokens.tolist()


def test_rows_in_memory_may_hold_pil_images_bytes_and_paths(see, vision_chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [Image.open(io.BytesIO(CAT)), CAT, {"bytes": CAT, "path": None}, Path("cat.png")]
    path = data_overrides([{"prompt": "Who?", "image": image} for image in images], None, set())["data.path"]
    keys = [key for example in see(path, "prompts").train for key in image_keys(example.sequences[0].tokens)]
    assert [vision_chat.images.store.open(key).tobytes() for key in keys] == [images[0].tobytes()] * 4


def test_a_url_is_fetched_once_if_that_is_allowed(see, vision_chat, tmp_path):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "a dög.png").write_bytes(DOG)
        rows = [{"prompt": prompt, "image": f"{url}/a dög.png"} for prompt in "ab"]
        try:
            see(rows, "prompts", fetch_images=True)
            example = see(rows, "prompts", fetch_images=True).train[1]
            assert requests == ["/a%20d%C3%B6g.png"]
            with pytest.raises(UserError, match=r"line 1: Cannot fetch .*absent.png: .*404"):
                see([{"prompt": "a", "image": f"{url}/absent.png?secret"}], "prompts", fetch_images=True)
        finally:
            server.shutdown()
    assert files_of(vision_chat, example.sequences[0]) == [DOG]


def test_a_tool_result_may_have_an_image_but_its_json_stays_text(see, vision_chat):
    hit = {"type": "image", "url": "https://example.com/a.png", "title": "A cat"}
    results = [[{"type": "image", "path": "dog.png"}, ASK], [hit]]
    rows = [{"messages": [user(ASK), REPLY, {"role": "tool", "content": x}, REPLY]} for x in results]
    shown, as_text = (example.sequences[0] for example in see(rows).train)
    assert files_of(vision_chat, shown) == [DOG]
    assert vision_chat.decode(shown.response[shown.loss_mask]) == "Tom<|end|>" * 2
    assert json.dumps([hit]) in vision_chat.decode(as_text.tokens)


@pytest.mark.parametrize("case", ["only the processor's shows images", "it reads only parts"])
def test_templates_that_are_made_for_a_processor_work(see, vision_folder, tmp_path, case):
    folder = shutil.copytree(vision_folder, tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    if case == "it reads only parts":
        template = template.replace("message.content is string", "false")
    else:
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = template.replace("message.content is string", "true")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    rows = [{"prompt": "Who?", "completion": "Tom", "image": image} for image in ("cat.png", None)]
    assert see(rows, chat=load_chat(folder)).train.fingerprint == see(rows).train.fingerprint
