"""The example episodes on the page."""

import json

from padless.chat.call_tree import drop_repeats, reply_indices, tree_text
from padless.chat.readable import dialogue_text
from padless.report import runs
from padless.report.runs import find_runs
from tests.recipes.lab import write_rows
from tests.report.test_page import Page


def episode(step, index, text="Hi"):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": "é"}}}
    messages = [
        {"role": "user", "content": f"task {index} at {step}"},
        {"role": "assistant", "reasoning_content": f"think {text}", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": f"got {text}"},
    ]
    counts = {"reward": 0.5, "turns": 1, "end": "out_of_turns", "tool_calls": 2, "tool_errors": 0}
    return {"step": step, "index": index, "prompt": "", "completion": "", "messages": messages} | counts


def test_a_dialogue_rendered_as_text_includes_reasoning_tool_calls_and_tool_results():
    assert dialogue_text(episode(0, 1)["messages"]).splitlines() == [
        "user: task 1 at 0",
        "assistant (reasoning): think Hi",
        'assistant (call): add({"a": "é"})',
        "tool: got Hi",
    ]


def test_the_first_and_last_evaluations_episodes_are_found_without_reading_the_whole_log(
    tmp_path, monkeypatch
):
    lines = [json.dumps(episode(step, n // 2)) for step in range(0, 500, 10) for n in range(40)]
    lines[-40] = lines[1] = lines[1000] = "damaged"
    (tmp_path / "eval_samples.jsonl").write_text("\n".join(lines) + '\n{"step": 500, "ind')
    read, real = [], runs.parse_log_line
    monkeypatch.setattr(runs, "parse_log_line", lambda line: read.append(line) or real(line))
    assert runs.read_episodes(tmp_path) == {
        f"Held out, step {step}": [episode(step, index) for index in range(3)] for step in (0, 490)
    }
    assert len(read) < 100


def test_a_run_without_evaluations_shows_its_last_steps_episodes_even_if_they_are_very_long(tmp_path):
    rows = [episode(step, index, "long" * 9000) for step in (1, 2) for index in (7, 5)]
    write_rows(tmp_path / "samples.jsonl", rows)
    assert runs.read_episodes(tmp_path) == {"Step 2": rows[2:]}
    assert runs.read_last_rows(tmp_path / "samples.jsonl", 9) == rows
    write_rows(tmp_path / "samples.jsonl", [{"step": 1, "prompt": "a", "completion": "b"}])
    assert runs.read_episodes(tmp_path) == {}


def test_the_page_escapes_episode_text_and_plots_tool_calls_only_if_there_were_any(tmp_path):
    text = "</div><script>alert(1)</script>"
    write_rows(tmp_path / "eval_samples.jsonl", [episode(0, 0, text), episode(9, 0, text)])
    for calls in (0, 2):
        metrics = [{"step": n, "rollout/turns": n, "env/tool_calls": n * calls} for n in (1, 2)]
        write_rows(tmp_path / "metrics.jsonl", metrics)
        page = Page(*find_runs([tmp_path]))
        assert page.charts == ["rollout/turns", "env/tool_calls"][: 1 + bool(calls)]
    assert "script" not in page.tags
    for shown in (f"think {text}", f"got {text}", 'add({"a": "é"})', "2 tool calls", "out of turns"):
        assert page.text.count(shown) == 2


def agent_episode(text="Hi"):
    """Return an episode with a sub-agent, a second try at a call, a summary, and an unrelated question."""

    def call(parent, reply, *messages):
        sent = [{"role": role, "content": f"{content} {text}"} for role, content in messages]
        return {"parent": parent, "messages": sent, "reply": {"role": "assistant", "content": reply}}

    start = ("system", "Rules"), ("user", "Task")
    calls = [
        call(None, "delegate", *start),
        call(None, "found", start[0], ("user", "Subtask")),
        call(0, "summary", ("tool", "Result")),
        call(0, "summary", ("tool", "Result")),
        call(None, "almost", *start, ("assistant", "Summary"), ("user", "Resume")),
        call(4, "done", ("user", "Finish")),
        call(None, "yes", ("user", "Unrelated")),
    ]
    return episode(0, 0) | {"calls": calls}


def test_an_agents_calls_are_stored_and_shown_as_a_tree_with_each_shared_message_once():
    calls = agent_episode()["calls"]
    stored = drop_repeats(calls)
    assert [call.get("repeats") for call in stored] == [
        *(None, {"call": 0, "messages": 1}, None),
        *({"call": 2, "messages": 4}, {"call": 0, "messages": 2}, None, None),
    ]
    assert [json.dumps(stored).count(text) for text in ("Rules", "Task", "Result")] == [1, 1, 1]
    assert reply_indices(stored) == [2, 2, 4, 4, 4, 6, 1]
    assert tree_text(stored) == tree_text(calls)
    assert tree_text(stored).replace(" Hi", "").splitlines() == [
        "system: Rules",
        "user: Task",
        "assistant, call 1: delegate",
        "│ [Starts with the first message of call 1]",
        "│ user: Subtask",
        "│ assistant, call 2: found",
        "[Continues the reply of call 1]",
        "tool: Result",
        "assistant, call 3: summary",
        "│ [Starts with the first 4 messages of call 3]",
        "│ assistant, call 4: summary",
        "│ [Starts with the first 2 messages of call 1]",
        "│ assistant: Summary",
        "│ user: Resume",
        "│ assistant, call 5: almost",
        "│ user: Finish",
        "│ assistant, call 6: done",
        "│ [Starts a new conversation]",
        "│ user: Unrelated",
        "│ assistant, call 7: yes",
    ]


def test_the_page_shows_an_agents_tree_and_a_failed_episodes_error_as_text(tmp_path):
    text = "</div><script>{{ 7 * 7 }}</script>"
    failed = episode(0, 1) | {"end": "failed", "reward": None, "messages": [], "error": f"Raised {text}"}
    write_rows(tmp_path / "samples.jsonl", [agent_episode(text), failed])
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "rollout/turns": 7}])
    page = Page(*find_runs([tmp_path]))
    assert "script" not in page.tags and "task 0 at 0" not in page.text
    assert [page.text.count(f"{start} {text}") for start in ("Rules", "Subtask", "Raised")] == [1, 1, 1]
    assert page.attributes.count(("class", "message reply")) == 7
    assert page.attributes.count(("class", "branch side")) == 4
