"""`padless generate`: what it writes, how it goes on after a kill, and what SFT makes of its file."""

import shlex
import sys
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.data.load import load_data
from padless.engines.local.engine import LocalEngine
from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.launch.help import format_help
from padless.run.job import prepare_job
from padless.run.output_file import OutputFile
from tests.recipes.forked import Forked, ForkedRanks
from tests.recipes.in_process import load_bundled, run_in_process
from tests.recipes.lab import RANK, ROOT, finish, lines, write_rows
from tests.recipes.test_docs import DOCS, code_blocks
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

SCRIPT = ROOT / "recipes/generate.py"
STOPS = "rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]"  # so that some of a random model's replies end
# These columns mean something to SFT, or are ones that padless generate writes itself.
ROWS = [{"question": f"Note {n}?", "id": n, "reward": "theirs", "label": False} for n in range(7)]
REWARD = """
def reward(prompt, completion, completion_ids, id, **row):
    return None if id == 5 or completion_ids[0] % 4 == 0 else sum(completion_ids) % 2
"""
# Half of the second batch's lines reach the file, and then the process is killed.
KILLED_IN_MID_WRITE = """
import os, signal
from padless.cli import main
from padless.run.output_file import OutputFile

def write_half(self, data):
    with self.path.open("ab") as file:
        file.write(data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

OutputFile._write_at_end = write_half
main()
"""
GAME = """
class Environment:
    def reset(self, seed, **row):
        return f" Task {seed % 99}."

    def step(self, reply):
        return "Again.", sum(reply.encode()) % 7 / 6, len(reply) % 2 == 0
"""


@pytest.fixture(scope="module")
def settings(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    (folder / "reward.py").write_text(REWARD)
    rows = write_rows(folder / "rows.jsonl", [*ROWS, ROWS[0] | {"question": "long " * 500}])
    return [
        *(f"model.name_or_path={model_folder}", "train.precision=fp32", "output=out.jsonl", STOPS),
        "hydra.run.dir=run",
        *("data=file", f"data.path={rows}", "data.max_length=200", "data.max_dropped=0.2"),
        *(
            "rollout.group_size=4",
            "rollout.max_new_tokens=6",
            "reward=file",
            f"reward.path={folder}/reward.py",
        ),
    ]


def arguments(*overrides):
    return list({text.partition("=")[0]: text for text in overrides}.values())


def generate(folder, *overrides, fails=False):
    return run_in_process([sys.executable, SCRIPT, *arguments(*overrides)], folder, fails)


@pytest.fixture(scope="module")
def everything(settings, tmp_path_factory):
    """The output of `keep=all`, from one rank and one batch."""
    printed = generate(folder := tmp_path_factory.mktemp("all"), *settings).stdout
    assert "Left out 1 row over the max_length of 194 tokens." in printed
    return folder / "out.jsonl"


def test_every_sample_is_written_with_its_rows_columns(everything):
    samples = lines(everything.parent, "out.jsonl")
    assert [(s["id"], s["sample"]) for s in samples] == [(n, k) for n in range(7) for k in range(4)]
    assert all(s["question"] == f"Note {s['id']}?" and s["data_reward"] == "theirs" for s in samples)
    assert {s["reward"] for s in samples} == {None, 0, 1}
    assert {(s["end"], s["truncated"]) for s in samples} == {("done", False), ("cut_off", True)}


@pytest.mark.parametrize("minimum", [None, 1])
def test_the_best_sample_is_the_first_finished_one_with_the_highest_reward(
    minimum, settings, everything, tmp_path
):
    by_row = defaultdict(list)
    for sample in lines(everything.parent, "out.jsonl"):
        is_whole = not sample["truncated"] and sample["completion"].strip()
        if is_whole and sample["reward"] is not None and sample["reward"] >= (minimum or 0):
            by_row[sample["id"]].append(sample)
    expected = [sorted(group, key=lambda sample: -sample["reward"])[0] for group in by_row.values()]
    printed = generate(tmp_path, *settings, "keep=best", f"min_reward={minimum or 'null'}").stdout
    assert lines(tmp_path, "out.jsonl") == expected != []
    left_out = [int(line.split()[2]) for line in printed.splitlines() if line.startswith("Left out")]
    assert sum(left_out) == 8 - len(expected) and "the reward graded no finished sample" in printed


def test_wrong_answers_and_held_out_rows_are_left_out(settings, everything, tmp_path):
    samples = lines(everything.parent, "out.jsonl")
    right = next(
        s for s in samples if s["id"] and not s["truncated"] and any(map(str.isalnum, s["completion"]))
    )
    rows = [row | {"answer": right["completion"] if row["id"] == right["id"] else "Rome"} for row in ROWS]
    data = f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "reward=exact", "reward.path=null"
    assert "has a reward above 0" in generate(tmp_path, *settings, *data, "keep=best").stdout
    assert [sample["id"] for sample in lines(tmp_path, "out.jsonl")] == [right["id"]]

    held_out = "data.eval_fraction=0.3", "reward=auto", "rollout.group_size=1", "rollout.temperature=0"
    generate(tmp_path, *settings, *data, *held_out, "output=train.jsonl")
    assert [sample["reward"] for sample in lines(tmp_path, "train.jsonl")] == [None] * 5


def test_a_kill_other_ranks_and_other_batches_give_the_same_file(settings, everything, tmp_path):
    (script := tmp_path / "killed.py").write_text(KILLED_IN_MID_WRITE)
    command = [sys.executable, str(script), "generate", *settings, "train.batch_size=3", "max_rows=6"]
    assert finish(Forked(command, tmp_path), fails=True).returncode == -9
    torn = (tmp_path / "out.jsonl").read_bytes()
    assert torn.count(b"\n") > 3 * 4 and not torn.endswith(b"\n")

    other_rows = write_rows(tmp_path / "other.jsonl", ROWS[1:])
    error = generate(tmp_path, *settings, "seed=1", f"data.path={other_rows}", fails=True).stderr
    assert "seed was 0, is 1" in error and "the rows, the tokenizer or the chat template differ" in error
    assert (tmp_path / "out.jsonl").read_bytes() == torn

    command = [sys.executable, str(RANK), str(SCRIPT), *settings, "train.batch_size=3"]  # and no max_rows
    assert "after 3 rows" in finish(ForkedRanks(command, tmp_path, 2)).stdout  # its last batch has one row
    assert (tmp_path / "out.jsonl").read_bytes() == everything.read_bytes()

    with mock.patch("padless.run.build.Models", side_effect=AssertionError):
        assert "Wrote 28 samples" in generate(tmp_path, *settings).stdout
    assert (tmp_path / "out.jsonl").read_bytes() == everything.read_bytes()


def reopen(path):
    file = OutputFile(path)
    try:
        return file.open()
    finally:
        file.close()


def test_a_file_that_is_not_as_it_was_left_is_never_touched(tmp_path):
    (path := tmp_path / "out.jsonl").write_text("mine\n")
    with pytest.raises(UserError, match="already exists"):
        reopen(path)
    path.write_text("")  # as from mktemp
    path.chmod(0o600)
    (file := OutputFile(path)).open()
    with mock.patch("padless.run.output_file.LOCK_SECONDS", 0), pytest.raises(UserError, match="Another"):
        reopen(path)
    file.append([{"text": "é\u2028\ud800"}], rows=1)
    written = path.read_bytes()
    assert lines(tmp_path, "out.jsonl") == [{"text": "é\u2028\ud800"}] and path.stat().st_mode & 0o77 == 0

    full_disk = mock.patch("os.fsync", side_effect=[None, OSError(28, "No space left on device")])
    with full_disk, pytest.raises(UserError, match=r"Cannot write .*out\.jsonl: No space"):
        file.append([{"text": "lost"}], rows=2)
    file.close()
    assert path.read_bytes() == written and reopen(path).rows == 1

    file.append([], rows=2)  # between two batches, so the line that is added below is not a torn one
    for edited in (written.replace(b"text", b"edit"), written[:-1], written + b"{}\n"):
        path.write_bytes(edited)
        with pytest.raises(UserError, match="stays untouched"):
            reopen(path)


def test_a_second_round_reads_the_prompts_and_takes_no_reply_for_an_answer(everything, model_folder):
    chat = load_chat_tokenizer(ModelConfig(str(model_folder)), data := DataConfig("file", str(everything)))
    examples = list(load_data(data, chat, "prompts", 0, 2048).train)
    assert [example.prompt for example in examples] == [row["question"] for row in ROWS for _ in range(4)]
    assert not any("answer" in example.row for example in examples)


def test_a_second_round_does_not_put_a_preformatted_prompt_in_the_template(
    everything, model_folder, tmp_path
):
    text = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    row = lines(everything.parent, everything.name)[0] | {"prompt": text, "preformatted": True}
    del row["question"]
    data = DataConfig("file", str(write_rows(tmp_path / "round1.jsonl", [row])))
    chat = load_chat_tokenizer(ModelConfig(str(model_folder)), data)
    (example,) = load_data(data, chat, "prompts", 0, 2048).train
    assert example.sequences[0].tokens.tolist() == tiny_tokenizer().encode(text)


def read_for_sft(model_folder, path, **data):
    data = DataConfig("file", path=str(path), max_dropped=1, **data)
    chat = load_chat_tokenizer(ModelConfig(str(model_folder)), data)
    return list(load_data(data, chat, "replies", 0, 2048).train)


def generate_and_watch(folder, *overrides):
    """Generate, and return the requests that the engine got."""
    with mock.patch.object(
        LocalEngine, "add_request", autospec=True, side_effect=LocalEngine.add_request
    ) as spy:
        generate(folder, *overrides)
    return [call.args[1] for call in spy.call_args_list]


def turn(role, content):
    return {"role": role, "content": content}


THINKING = CHAT_TEMPLATE.replace("{% endif %}", "{% if not think %}<think></think>{% endif %}{% endif %}")
TRIMMING = THINKING.replace("message.content", "message.content | trim").replace(
    "not think", "think is false"
)
PROMPTS = [
    "Plain.",
    [turn("system", "Mine."), turn("user", "One <|end|>"), turn("assistant", "Shown"), turn("user", "Two")],
    [turn("user", "Go on."), turn("assistant", "The start")],
]


@pytest.mark.parametrize("template", [TRIMMING, None], ids=["thinking off", "no template"])
def test_sft_trains_on_the_finished_replies_after_the_ids_that_the_model_saw(
    template, settings, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("RULES", "hunter22")
    write_rows(
        tmp_path / "a.jsonl", [{"prompt": prompt, "answer": "gold", "topic": "x"} for prompt in PROMPTS]
    )
    write_rows(tmp_path / "b.jsonl", [{"text": "<|start|>user\nFormatted<|end|>\n<|start|>"}])
    (tmp_path / "t.jinja").write_text(template or "")
    chosen = str(tmp_path / "t.jinja") if template else "none"
    mix = [
        *("data=mix", "data.path=null", "reward=none", "reward.path=null", f"data.chat_template={chosen}"),
        "+data.sources.a={path:a.jsonl,system_prompt:'${oc.env:RULES}',prompt_template:'{topic}: {prompt}'}",
        *("+data.sources.b={path:b.jsonl}", "+data.template_kwargs.think=false"),
    ]
    requests = generate_and_watch(tmp_path, *settings, *mix)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter22" in file.read_bytes()]

    path, tokenizer = tmp_path / "out.jsonl", tiny_tokenizer()
    samples = lines(tmp_path, "out.jsonl")
    finished = [(r, s) for r, s in zip(requests, samples, strict=True) if r.ended and s["completion"].strip()]
    assert len({(s["source"], s["index"]) for _, s in finished}) == 4 and len(finished) < len(samples)
    examples = []
    for source, system_prompt in (("a", "hunter22"), ("b", None)):
        write_rows(part := tmp_path / f"{source}_out.jsonl", [s for s in samples if s["source"] == source])
        examples += read_for_sft(model_folder, part, chat_template=chosen, system_prompt=system_prompt)
    for example, (request, sample) in zip(examples, finished, strict=True):
        (sequence,) = example.sequences
        assert sequence.tokens[: sequence.prompt_length].tolist() == request.prompt.tolist()
        assert tokenizer.decode(sequence.response) == sample["completion"] + "<|end|>"

    with pytest.raises(UserError, match=f"generated with data.chat_template={chosen}"):
        read_for_sft(model_folder, path)
    with pytest.raises(UserError, match="is not in the file, so give it again"):
        read_for_sft(model_folder, path, chat_template=chosen)
    with pytest.raises(UserError, match=r"Remove data\.prompt_template"):
        read_for_sft(model_folder, path, prompt_template="{topic}: {prompt}")
    assert len(read_for_sft(model_folder, path, ignore_columns=["prompt_digest"])) == len(finished)


def test_sft_trains_on_an_episodes_finished_replies_alone(settings, model_folder, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:2]])
    game = "env=text", "env.path=game.py", "env.max_turns=3", "reward=auto", "reward.path=null"
    game += f"data.path={rows}", "data.system_prompt=Play.", "rollout.max_new_tokens=12"
    seen = [request.prompt.tolist() for request in generate_and_watch(tmp_path, *settings, *game)]
    episodes, expected = lines(tmp_path, "out.jsonl"), []
    for episode in episodes:
        replies = [m["content"] for m in episode["messages"] if m["role"] == "assistant"][-episode["turns"] :]
        if finished := replies[:-1] if episode["end"] == "cut_off" else replies:
            expected.append("".join(f"{reply}<|end|>" for reply in finished))
    assert {"cut_off", "done"} <= {e["end"] for e in episodes} and max(e["turns"] for e in episodes) > 1
    for example, text in zip(read_for_sft(model_folder, tmp_path / "out.jsonl"), expected, strict=True):
        (sequence,) = example.sequences
        trained = sequence.response if sequence.loss_mask is None else sequence.response[sequence.loss_mask]
        assert sequence.tokens[: sequence.prompt_length].tolist() in seen
        assert tiny_tokenizer().decode(trained) == text


def test_vllm_writes_the_local_engines_greedy_file_and_is_sent_no_weights(settings, stand_in, tmp_path):
    greedy = *settings, "rollout.temperature=0", "rollout.group_size=1", "max_rows=5"
    greedy += ("rollout.stop=[a,e,t,n]",)  # as many as a server accepts by default
    generate(tmp_path, *greedy, "output=local.jsonl")
    printed = generate(tmp_path, *greedy, "engine=vllm", f"engine.url={stand_in.url}", "train.batch_size=2")
    assert "it holds the model" in printed.stdout
    assert lines(tmp_path, "out.jsonl") == lines(tmp_path, "local.jsonl")
    assert len(lines(tmp_path, "out.jsonl")) == 5


@pytest.fixture(scope="module")
def configured(model_folder):
    """One config for many tests, since composing it takes longer than generating."""
    many = "rollout.group_size=4096", "rollout.max_new_tokens=1024", "train.batch_size=1"
    return load_bundled(SCRIPT).configure([f"model.name_or_path={model_folder}", "output=out.jsonl", *many])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"rank": 8}}, "give its folder as model.name_or_path"),
        ({"train": {"max_steps": 3}}, "train.max_steps has no meaning"),
        ({"checkpoint": {"resume": "auto"}}, "repeat the command"),
        ({"output": "out.csv"}, "Name the JSONL file"),
        ({"keep": "best", "reward": {"weights": {}}}, "keep=best needs a reward"),
        ({"rollout": {"temperature": 0}}, "is greedy"),
        ({"data": {"source": "mix", "sources": {"a": {"source": "cities", "weight": 2}}}}, "each row once"),
        *(
            ({"data": {"source": "file", "path": path}, "output": "a/b/out.jsonl"}, "include the output")
            for path in ("a", "a/b/out.jsonl", "a/b/*.jsonl", "a/*", "**/*.jsonl")
        ),
    ],
)
def test_a_setting_that_would_be_ignored_or_spoil_the_data_is_refused(changes, message, configured):
    cfg = configured[0]
    changes = {k: replace(getattr(cfg, k), **x) if isinstance(x, dict) else x for k, x in changes.items()}
    with pytest.raises(UserError, match=message):
        cfg = replace(cfg, **changes)
        cfg.rollout.check()
        cfg.check()


def test_the_output_may_lie_beside_the_data(configured):
    data = replace(configured[0].data, source="file", path=["*.jsonl", "a/rows.jsonl", "a/**/*.csv"])
    replace(configured[0], data=data, output="a/out.jsonl").check()


def test_a_gpu_compiles_the_decode_step_only_for_enough_tokens(configured):
    job = prepare_job(*configured[:2])
    assert job.should_compile(on_gpu=True, world_size=1)
    assert not job.should_compile(on_gpu=True, world_size=8) and not job.should_compile(False, 1)


def test_the_help_lists_only_the_keys_that_apply():
    page = format_help(load_bundled(SCRIPT), CommandLine.parse("generate.py", ["--help"]))
    assert "\n  keep=all" in page and "\n  rollout.top_p=" in page and "\n  optimizer" not in page


def test_the_guides_round_of_generating_and_training_runs(model_folder, tmp_path):
    script = code_blocks(DOCS / "guides/generate.md", "sh")[1]
    for line in script.replace("\\\n", " ").splitlines()[1:3]:
        _, name, *overrides = shlex.split(line, comments=True)
        overrides.append(f"model.name_or_path={model_folder}")
        # A random model is never right.
        overrides += [STOPS, "max_rows=2", "min_reward=0"] if name == "generate" else []
        run_in_process([sys.executable, ROOT / f"recipes/{name}.py", *overrides], tmp_path)
    assert lines(tmp_path / "runs/best")[-1]["train/loss"] > 0
