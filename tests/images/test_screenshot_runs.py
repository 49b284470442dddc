"""Whole runs on an environment that returns screenshots: ranks, logs, the report and `padless generate`."""

import base64
import re

import pytest

from padless.chat.readable import dialogue_text
from padless.logging import thumbnails
from padless.report.page import render_page
from padless.report.runs import find_runs
from tests.recipes.lab import assert_same_run, lines, write_rows
from tests.recipes.test_generate import generate
from tests.tiny_vision import noise_png, save_tiny_vision

# The second screenshot depends on the reply, so only the rank that ran the episode has seen it.
SCREEN = """
import random, zlib
from PIL import Image

class Environment:
    def reset(self, image):
        return f"The first pixel is {image.getpixel((0, 0))}."

    def step(self, reply):
        number = zlib.crc32(reply.encode(errors="replace"))
        screenshot = Image.frombytes("RGB", (20, 16), random.Random(number).randbytes(960))
        return [screenshot, "<b>Next</b>"], number % 5, False
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("screen")
    for number in range(3):
        (folder / f"{number}.png").write_bytes(noise_png(number))
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Click.", "image": f"{n}.png"} for n in range(3)])
    (folder / "screen.py").write_text(SCREEN)
    return [
        f"model.name_or_path={save_tiny_vision(folder / 'model')}",
        *(f"data.path={rows}", f"data.eval_path={rows}", "eval.max_examples=1", "train.max_steps=2"),
        *("env=text", f"env.path={folder / 'screen.py'}", "env.max_turns=2", "rollout.max_new_tokens=40"),
        *("rollout.stop=[a,e,i,o,t,n,s]", "rollout.group_size=2"),
    ]


def test_two_ranks_train_on_each_others_screenshots_and_the_report_shows_them(
    lab, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(thumbnails, "MAX_TRAINING_FILES", 5)
    lab.run("grpo", one := tmp_path / "one", *settings)
    lab.run("grpo", two := tmp_path / "two", *settings, ranks=2)
    assert_same_run(two, one)
    assert [s["messages"] for s in lines(two, "samples.jsonl")] == [
        s["messages"] for s in lines(one, "samples.jsonl")
    ]
    assert (
        len(list(one.glob("thumbnails/samples/*"))) == 5
        and "ufdd0" not in (one / "samples.jsonl").read_text()
    )

    messages = lines(two, "eval_samples.jsonl")[-1]["messages"]
    assert "user: [image 20x16]\nuser: <b>Next</b>" in dialogue_text(messages)
    page = render_page(find_runs([two]))
    thumbnail = (two / f"thumbnails/eval_samples/{messages[2]['content'][0]['id']}.jpg").read_bytes()
    assert base64.b64encode(thumbnail).decode() in re.findall(
        '<img src="data:image/jpeg;base64,([^"]*)', page
    )
    assert "&lt;b&gt;Next" in page and "<b>Next" not in page


def test_sft_reads_generated_rows_back_with_their_images(lab, settings, tmp_path):
    output = tmp_path / "data/best.jsonl"
    own = [text for text in settings if not text.startswith(("data.eval", "eval.", "train."))]
    generate(tmp_path, *own, "data=file", f"output={output}", "keep=best", "hydra.run.dir=generate")
    rows = lines(output.parent, output.name)
    assert (output.parent / rows[0]["image"]).read_bytes() == noise_png(0) and rows[0]["prompt"] == "Click."
    assert len(list(output.parent.glob("best_images/*.png"))) == 3 + 2 * len(rows)

    data = f"data.path={output}", f"data.eval_path={output}", "train.max_steps=1"
    lab.run("sft", tmp_path / "sft", settings[0], *data)  # which checks each prompt's ids against its digest
    assert lines(tmp_path / "sft")[1]["padding/images"] >= 6
