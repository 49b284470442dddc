"""`padless selftest` passes on correct code, and fails exactly the checks that an injected bug affects."""

import json
import sys

import pytest

from tests.recipes.forked import FORK_RANKS, Forked
from tests.recipes.lab import PRETEND_GPU, ROOT, finish

MAIN = "from padless.cli import main\nmain()\n"
SMALLER = """
from padless.selftest import exactness, recipes, speed
from padless.run import summary
speed.SHAPES["small"], speed.MATMUL_SIZE["cuda"] = (256, 32, 32, 1, 2, 1, 16), 64
# One plain model, one whose fast kernels are rejected, and one hybrid. tests/gpu has the other families.
exactness.MODELS = {name: exactness.MODELS[name] for name in ("qwen3", "gemma2", "qwen3_5_text")}
del exactness.COMPILED_MODELS["qwen3"]  # the hybrid has attention layers too
speed.ROUNDS, speed.GROUP_SIZE = 1, 2
summary.PREVIEW_TOKENS = 2
for row in recipes.ROWS:  # the test that injects a bug into the recipes uses the full prompts
    row["prompt"] = row["prompt"][-len(row["prompt"]) // 4 :]
"""
# To save import time, the launcher is a fork of this process, made before the self-test starts anything.
FORKED_LAUNCHER = f"""
import multiprocessing, os, subprocess, sys
from unittest import mock
from padless.selftest import recipes

receiving, sending = multiprocessing.Pipe(duplex=False)
if launcher := os.fork():
    def launched(command, **options):
        sending.send((command, dict(os.environ)))
        status = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
        return subprocess.Popen(["sh", "-c", f"exit {{status}}"], **options)
    recipes.subprocess = mock.Mock(Popen=launched, PIPE=subprocess.PIPE, DEVNULL=None)
else:
    sending.close()
    command, environment = receiving.recv()
    assert command[:3] == [sys.executable, "-m", "padless"]
    sys.argv = command[2:]
    os.environ.update(environment | {FORK_RANKS})
"""
# Bugs to inject, by the section that must catch them. No start-up check looks for these.
BUGS = {
    "layouts": """
from padless.layout import inputs
from padless import learner
from padless.selftest import exactness
exactness.MODELS = {"qwen3": exactness.MODELS["qwen3"]}
def right_padded(*arguments):
    rows, column = inputs.restore_rows(*arguments)
    return rows, column.flip(1)
learner.restore_rows = right_padded
""",
    "recipes": """
from padless import losses
losses.pair_weights = lambda rows, real=losses.pair_weights: 1.2 * real(rows)
losses.whiten = lambda column, mask: column
""",
    "kernels": """
from padless.kernels import fused_head
fused_head._ChunkedReduction.backward = staticmethod(lambda *_: 1 / 0)
""",
}


def selftest(folder, *arguments, before="", gpu=None, fails=False):
    (script := folder / "start.py").write_text(before + MAIN)
    pretend = [] if gpu is None else [str(PRETEND_GPU), *gpu.split()]
    result = finish(Forked([sys.executable, *pretend, str(script), "selftest", *arguments], folder), fails)
    return result, [json.loads(file.read_text()) for file in folder.glob("selftest_*.json")]


def named(report, status):
    return [check["name"] for check in report["checks"] if check["status"] == status]


@pytest.mark.parametrize("sections", ["kernels layouts compiled", "recipes speed sharding"])
def test_the_selftest_passes_on_a_simulated_gpu_and_skips_nothing(sections, tmp_path):
    before = SMALLER + FORKED_LAUNCHER if "sharding" in sections else SMALLER
    result, (report,) = selftest(tmp_path, "--only", *sections.split(), before=before, gpu="")
    assert ("pretend GPU x 1, sharded" in result.stdout) == ("sharding" in sections)
    assert report["passed"] and (report["machine"]["device"], report["machine"]["precision"]) == (
        "pretend GPU",
        "bf16",
    )
    assert {(check["section"], check["status"]) for check in report["checks"]} == {
        (s, "passed") for s in sections.split()
    }


@pytest.mark.parametrize(
    ("section", "failed"),
    [
        (
            "kernels",
            [f"chunked head{kind}" for kind in ("", ", soft-capped", ", entropy", ", soft-capped entropy")],
        ),
        ("recipes", ["dpo", "ppo"]),
        ("layouts", None),
    ],
)
def test_an_injected_bug_fails_only_the_checks_it_affects_and_the_report_holds_no_local_path(
    section, failed, tmp_path
):
    arguments = ["--only", section, "--precision", "fp32"]
    result, (report,) = selftest(tmp_path, *arguments, before=BUGS[section], fails=True)
    assert report["passed"] is False and f"{len(named(report, 'failed'))} failed" in result.stdout
    if failed:
        assert named(report, "failed") == failed
    else:
        assert all(name.endswith(("start-up", "decoder")) for name in named(report, "passed"))
    assert str(ROOT) not in json.dumps(report) and str(tmp_path) not in json.dumps(report)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--out mine.json", "Name another with --out"), ("--only kernel", "takes kernels,")],
)
def test_a_bad_argument_is_explained_and_no_file_is_overwritten(arguments, words, tmp_path):
    (tmp_path / "mine.json").write_text("mine")
    result, reports = selftest(tmp_path, *arguments.split(), fails=True)
    assert words in result.stderr and not reports and (tmp_path / "mine.json").read_text() == "mine"
