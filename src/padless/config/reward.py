"""Schema of the `reward` section."""

import math
from dataclasses import dataclass, fields
from typing import Any

from padless.config.fields import LocatedSection, Resume, choice, number, setting
from padless.config.rollout import is_address
from padless.errors import UserError

REWARDS = ("f1", "exact", "math", "model", "file", "judge")
JUDGE_KEYS = ("url", "model", "prompt", "max_score", "api_key_env", "request", "max_retries")


@dataclass(repr=False)
class RewardConfig(LocatedSection):
    """The rewards whose weighted sum scores a completion.

    Checkpoints store a digest of this class's `repr`, so its name and the order of its fields must stay.
    """

    USUAL_LOCATION = "reward"

    weights: dict[str, float] = setting(
        {},
        help="The weight of each reward in the sum, by name. `reward=math` gives `math` a weight of 1, and "
        "`+reward.weights.exact=0.5` adds a second reward.",
    )
    path: str | None = setting(
        None, resume=Resume.SAME_FILES, help="For `reward=file`, the Python file with the reward function."
    )
    functions: list[str] = setting(
        [],
        help="For `reward=file`, the names of functions to call as TRL or verl would. Each can have its own "
        "entry in `reward.weights`. If the list is empty, the function named `reward` is called.",
    )
    timeout: float | None = number(
        60.0,
        above=0,
        resume=Resume.FREE,
        help="The seconds that one call of a reward function, or one request to a judge, may take. null "
        "sets no limit.",
    )
    concurrency: int = number(
        16,
        at_least=1,
        resume=Resume.FREE,
        help="The most calls of an async reward function, or requests to a judge, in flight on each rank.",
    )
    name_or_path: str | None = setting(
        None, help="For `reward=model`, the sequence classifier: a Hub name or a folder."
    )
    label: str | None = setting(
        None,
        help="For `reward=model`, the name of the class whose probability is the score. null takes the "
        "second of two classes.",
    )
    input: str = choice(
        "auto",
        "chat",
        "pair",
        "joined",
        "completion",
        help="What the reward model reads: the dialogue in its own chat template (`chat`), the prompt and "
        "completion as a text `pair` or `joined` into one text, or the `completion` alone. `auto` is `chat` "
        "if the model has a template, and `pair` otherwise.",
    )
    max_tokens: int = number(
        4096,
        at_least=1,
        resume=Resume.FREE,
        help="The most tokens, padding included, in one forward pass of the reward model.",
    )

    url: str | None = setting(
        None,
        resume=Resume.FREE,
        help="For `reward=judge`, the base URL of an OpenAI-compatible server, such as "
        "`http://127.0.0.1:8000/v1`. Prompts and completions are sent to it.",
    )
    model: str | None = setting(None, help="For `reward=judge`, the name of the judge model on that server.")
    prompt: str | None = setting(
        None,
        help="For `reward=judge`, the instructions for grading. `{prompt}`, `{completion}` and `{<column>}` "
        "are filled in. Without `{completion}`, the prompt and the completion follow the instructions.",
    )
    max_score: float = number(
        1.0,
        above=0,
        help="For `reward=judge`, the top of the judge's scale, which starts at 0. The reward is the judge's "
        "score divided by it.",
    )
    api_key_env: str | None = setting(
        None,
        resume=Resume.FREE,
        help="For `reward=judge`, the name of the environment variable that holds the server's API key. null "
        "sends `OPENAI_API_KEY` to OpenAI's own API, and no key to any other server.",
    )
    request: dict[str, Any] = setting(
        {},
        help="For `reward=judge`, further fields of each request, as in `+reward.request.temperature=0`.",
    )
    max_retries: int = number(
        5,
        at_least=0,
        resume=Resume.FREE,
        help="For `reward=judge`, how often a request is repeated after a timeout, a lost connection, a rate "
        "limit or a server error.",
    )

    def __repr__(self) -> str:
        # Without a judge its keys are left out, so that the digests in older checkpoints still match.
        omitted = ("url", "api_key_env", "max_retries") if self.has_judge else JUDGE_KEYS
        shown = [spec.name for spec in fields(self) if spec.name not in omitted]
        return f"RewardConfig({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @property
    def has_judge(self) -> bool:
        """Whether `reward=judge` is selected. A user's function may be named `judge` as well."""
        return "judge" in self.weights and "judge" not in self.functions

    def part_weights(self) -> dict[str, float]:
        """Return the weight of each reward in the sum, by name.

        `file` stands for the user's reward file. If `reward.functions` names several functions in it, each
        replaces `file` as an entry of its own, with its weight multiplied by that of `file`.
        """
        weights = {name: weight for name, weight in self.weights.items() if name in REWARDS}
        scale = weights.pop("file") if self.functions else 1
        return weights | {name: scale * self.weights.get(name, 1.0) for name in self.functions}

    def check(self) -> None:
        functions, weights = self.key("functions"), self.key("weights")
        if self.functions and "file" not in self.weights:
            raise UserError(f"{functions} needs reward=file.")
        for name in self.functions:
            if name in (*REWARDS, "mean") and (name != "judge" or self.url):
                raise UserError(f"{functions}: `{name}` is a built-in metric's name. Rename the function.")
            if self.functions.count(name) > 1:
                raise UserError(f"{functions} lists {name} twice. Use +{weights}.{name}=2.")
        known = dict.fromkeys((*REWARDS, *self.functions))
        for name, weight in self.weights.items():
            if name not in known:
                raise UserError(f"{weights}.{name} names no reward. Choose from {', '.join(known)}.")
            if not math.isfinite(weight):
                raise UserError(f"{weights}.{name} must be finite, not {weight}.")
        selected = {"file": "file" in self.weights, "model": "model" in self.weights, "judge": self.has_judge}
        for reward, key, example in (
            ("file", "path", "my_reward.py"),
            ("model", "name_or_path", "<model>"),
            ("judge", "url", "<the server's base URL, such as http://127.0.0.1:8000/v1>"),
            ("judge", "model", "<the judge's name on the server>"),
            ("judge", "prompt", "<instructions for grading>"),
        ):
            if selected[reward] and not getattr(self, key):
                raise UserError(f"reward={reward} needs {self.key(key)}={example}.")
        unset = RewardConfig()
        owners = {"file": ["path"], "model": ["name_or_path", "label", "input"], "judge": JUDGE_KEYS}
        for reward, keys in owners.items():
            for key in keys:
                if not selected[reward] and getattr(self, key) != getattr(unset, key):
                    raise UserError(f"{self.key(key)} needs reward={reward}.")
        if self.has_judge:
            self._check_judge()

    def _check_judge(self) -> None:
        # The messages quote neither the URL nor the variable's name, which may hold a secret by mistake.
        url, api_key_env = str(self.url), self.key("api_key_env")
        if "@" in url or "?" in url or not (self.api_key_env or "unset").isidentifier():
            raise UserError(
                f"{self.key('url')} and {api_key_env} are stored with the run, so they must hold no API key. "
                f"Put the key in an environment variable, and set {api_key_env} to that variable's name."
            )
        if not is_address(url):
            raise UserError(f"{self.key('url')} must be like http://127.0.0.1:8000/v1.")
        if taken := self.request.keys() & {"model", "messages", "stream", "n"}:
            raise UserError(f"{self.key('request')} cannot set `{min(taken)}`, which padless sets.")
