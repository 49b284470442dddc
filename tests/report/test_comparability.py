"""A report compares runs only by metrics that mean the same in each."""

from padless.api.training import Result
from padless.report.page import write_report
from padless.report.runs import find_runs
from tests.report.test_ranking import run, summary_text
from tests.report.test_sweep import write_run


def test_speed_is_ranked_by_tokens_per_second_and_not_by_step_time():
    def timed(name, tokens, seconds):
        return run(f"sampler={name}", {"padding/real_tokens": tokens, "time/step": seconds})

    short, long = timed("bucketed", [9, 100, 100], [9, 1, 1]), timed("shuffled", [9, 900, 300], [99, 3, 1])
    assert summary_text(short, long) == "Fastest: sampler=shuffled. Real tokens per second: 300."


def test_dry_runs_are_ranked_by_computed_tokens_per_real_token_and_not_by_their_total():
    def planned(name, real, computed):
        return run(f"sampler={name}", {"padding/real_tokens": [real], "padding/computed_tokens": [computed]})

    verdict = summary_text(planned("bucketed", 100, 150), planned("shuffled", 1000, 1100))
    assert verdict == "Least work: sampler=shuffled. Positions computed per real token: 1.100."


def test_runs_are_ranked_only_on_the_same_held_out_rows(tmp_path, capsys):
    for name, loss, rows in (("a", 2, "x"), ("b", 1, "x"), ("c", 0.5, "y")):
        metrics = [{"step": 1, "eval/loss": loss}]
        write_run(tmp_path / name, [f"data.path={name}"], metrics, held_out_rows={"": rows})
    assert (
        summary_text(*find_runs([tmp_path / "a", tmp_path / "b"]))
        == "Best: data.path=b. Held-out loss: 1.0000."
    )
    write_report([tmp_path], page := tmp_path / "report.html")
    for text in (capsys.readouterr().out, page.read_text()):
        assert "on different held-out rows" in text and "Best:" not in text


def test_an_older_runs_best_step_is_chosen_among_the_steps_that_have_a_checkpoint(tmp_path):
    metrics = [{"step": step, "eval/loss": loss} for step, loss in enumerate([9, 1, 3, 2])]
    write_run(folder := tmp_path / "run", metrics=metrics, config={"checkpoint": {"best": "eval/loss"}})
    for step in (2, 3):
        (folder / f"checkpoints/step_{step:06d}").mkdir(parents=True)
    assert Result.from_folder(folder).figure == find_runs([folder])[0].headline.value == 2
