"""Schema of the `reward` section."""

import math
from dataclasses import dataclass

from padless.config.fields import LocatedSection, Resume, choice, number, setting
from padless.errors import UserError

REWARDS = ("f1", "exact", "math", "model", "file")


@dataclass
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
        help="The seconds that one call of a reward function may take. null sets no limit.",
    )
    concurrency: int = number(
        16,
        at_least=1,
        resume=Resume.FREE,
        help="The most calls of an async reward function in flight on each rank.",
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
            if name in (*REWARDS, "mean"):
                raise UserError(f"{functions}: `{name}` is a built-in metric's name. Rename the function.")
            if self.functions.count(name) > 1:
                raise UserError(f"{functions} lists {name} twice. Use +{weights}.{name}=2.")
        known = (*REWARDS, *self.functions)
        for name, weight in self.weights.items():
            if name not in known:
                raise UserError(f"{weights}.{name} names no reward. Choose from {', '.join(known)}.")
            if not math.isfinite(weight):
                raise UserError(f"{weights}.{name} must be finite, not {weight}.")
        for reward, key, example in (("file", "path", "my_reward.py"), ("model", "name_or_path", "<model>")):
            if reward in self.weights and not getattr(self, key):
                raise UserError(f"reward={reward} needs {self.key(key)}={example}.")
        for reward, keys in (("file", ["path"]), ("model", ["name_or_path", "label", "input"])):
            for key in keys:
                if reward not in self.weights and getattr(self, key) != getattr(RewardConfig, key):
                    raise UserError(f"{self.key(key)} needs reward={reward}.")
