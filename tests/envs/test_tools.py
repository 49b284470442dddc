"""`env=tools`: environments written for TRL, and lists of tools."""

import re
import runpy

import pytest
from transformers.utils import get_json_schema

from padless.envs.environments import EnvironmentFailed, EnvResult
from padless.errors import UserError
from tests.envs.helpers import PATIENCE, calling, results, started

COUNTER = '''
import enum, typing

class Way(enum.Enum):
    UP = "up"
    DOWN = "down"

def run(code: str, ways: list[Way] | None = None, *, mode: typing.Literal["a", "b"] = "a") -> dict[str, int]:
    """Evaluate.

    Args:
        code: An expression.
        ways: Unused.
        mode: Unused.

    Returns:
        Its value.
    """
    return eval(code)

tools = [run]

class Counter:
    def reset(self, **kwargs):
        self.count = 0
    async def show(self) -> "Way":
        """Read the count."""
        return self.count
    def add(self, amount: int = 1) -> int:
        """Add to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count
    def get_reward(self):
        return 1 / self.count
    def _secret(self): ...
    @property
    def half(self): raise SystemExit
'''


def test_schemas_are_those_that_transformers_makes_of_the_functions(load):
    counters = load(COUNTER, "tools")
    names = runpy.run_path(counters.cfg.path)
    instance = names["Counter"]()
    assert counters.tools == [get_json_schema(tool) for tool in (names["run"], instance.add, instance.show)]
    assert results(counters, started(counters), ("run", {"code": "'torch' in sys.modules"})) == ["False"]


def test_tool_calls_run_in_order_and_a_reply_without_any_ends_the_episode(load):
    counters = load(COUNTER, "tools")
    handle = started(counters)
    outcome = counters.step(handle, calling(("add", {"amount": 3}), ("show", {}), ("add", {}))).result(
        PATIENCE
    )
    assert outcome.messages == [
        {"role": "tool", "name": name, "tool_call_id": f"call{number}", "content": text}
        for number, (name, text) in enumerate([("add", "3"), ("show", "3"), ("add", "4")])
    ]
    assert (outcome.tool_calls, outcome.tool_errors, outcome.done, outcome.reward) == (3, 0, False, None)
    assert counters.step(handle, calling()).result(PATIENCE) == EnvResult(done=True)
    assert counters.finish(handle).result(PATIENCE).reward == 0.25

    codes = ["{'a': None}", "[(1, 'a')]", "[]", "[{'type': 'text', 'text': 'a'}] * 2"]
    record = "[{'type': 'video', 'video': 'a.mp4', 'title': 'A'}]"
    assert results(counters, handle, ("run", {"code": record})) == [record]
    assert results(counters, handle, *(("run", {"code": code}) for code in codes)) == [*codes[:3], "aa"]
    with pytest.raises(EnvironmentFailed, match="cannot be shown images"):
        results(counters, handle, ("run", {"code": "[{'type': 'image', 'image': object()}]"}))
    with pytest.raises(EnvironmentFailed, match=r"get_reward\(\) .* ZeroDivisionError"):
        counters.finish(started(counters)).result(PATIENCE)


def test_a_bad_tool_call_returns_its_error_to_the_model(load):
    counters = load(COUNTER, "tools")
    mistakes = [
        (("add", {}, "Not JSON."), "Not JSON."),
        *(
            ((name, {}), f"Tool {name} not found.")
            for name in ("nope", "_secret", "reset", "get_reward", "half")
        ),
        (("add", {"size": 1}), "Counter.add() got an unexpected keyword argument 'size'"),
        (("run", {"code": "1 / 0"}), "division by zero"),
        (("run", {"code": "sys.exit()"}), "SystemExit"),
    ]
    reply = calling(*(call for call, _ in mistakes), ("show", {}))
    outcome = counters.step(started(counters), reply).result(PATIENCE)
    texts = [message["content"] for message in outcome.messages]
    assert texts == [*(str({"error": error}) for _, error in mistakes), "0"]
    assert (outcome.tool_calls, outcome.tool_errors) == (10, 9)


def test_a_list_of_tools_needs_no_class(load):
    tools = load(COUNTER.partition("class Counter")[0], "tools")
    handle = started(tools)
    assert results(tools, handle, ("run", {"code": "6 * 7"})) == ["42"]
    assert (tools.gives_reward, tools.finish(handle).result(PATIENCE).reward) == (False, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (COUNTER + "    def helper(self): ...", "has no docstring"),
        (COUNTER.replace("amount: int", "amount: threading.Event"), "Couldn't convert the type hint"),
        (COUNTER.replace("def add", "def run"), "two tools named `run`"),
        ("\ntools = [{'name': 'a'}]", "a list of functions"),
    ],
    ids=range(4),
)
def test_an_invalid_tool_is_refused_on_loading(load, source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(source, "tools")
