"""Pickles the reward functions of `padless.train` into a file that `reward=file` loads."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from padless.api.staging import stage
from padless.errors import UserError, first_line
from padless.worker.imports import is_installed, source_digest

Reward = Callable[..., Any]
Rewards = Reward | Sequence[Reward] | Mapping[str, Reward]
Weights = Sequence[float] | Mapping[str, float]

LOADER = '''"""The rewards that were given to padless.train. Their digest: {digest}"""

import pickle as _pickle
import sys as _sys

with open(__file__.removesuffix(".py") + ".pickle", "rb") as _file:
    _sys.path += [path for path in _pickle.load(_file) if path not in _sys.path]
    globals().update(_pickle.load(_file))
'''


def reward_overrides(
    rewards: Rewards | None, weights: Weights | None, given_keys: set[str]
) -> dict[str, Any]:
    """Pickle reward functions to a temporary file, and return the config overrides that load and weigh them.

    `given_keys` are the config keys that the caller has overridden already. If `reward` is one of them, that
    reward is summed with the functions.
    """
    named = _name_rewards(rewards)
    if weights is not None and not isinstance(weights, Mapping):
        if len(weights) != len(named):
            raise UserError(f"There are {len(weights)} reward_weights for {len(named)} rewards.")
        weights = dict(zip(named, weights))
    overrides: dict[str, Any] = {}
    if named:
        if both := given_keys & {"reward.path", "reward.functions"}:
            raise UserError(f"Give rewards= or {min(both)}, not both.")
        if "reward" not in given_keys:
            overrides["reward"] = "file"
        elif "reward.weights.file" not in given_keys:
            overrides["++reward.weights.file"] = 1.0
        overrides["reward.path"] = stage("rewards", partial(_write_rewards, named)) / "callables.py"
        overrides["reward.functions"] = list(named)
    if both := given_keys & {f"reward.weights.{name}" for name in weights or ()}:
        raise UserError(f"Give reward_weights= or {min(both)}, not both.")
    return overrides | {f"++reward.weights.{name}": weight for name, weight in (weights or {}).items()}


def _name_rewards(rewards: Rewards | None) -> dict[str, Reward]:
    """Return the rewards by name. In a list, a repeated name gets a suffix: `f`, `f_2`, `f_3`."""
    if isinstance(rewards, Mapping):
        named = dict(rewards)
    else:
        named = {}
        for reward in [rewards] if callable(rewards) or isinstance(rewards, str) else rewards or ():
            name, number = _function_name(reward), 1
            while name in named:
                number += 1
                name = f"{_function_name(reward)}_{number}"
            named[name] = reward
    for name, reward in named.items():
        if not callable(reward):
            raise UserError(
                f"rewards takes callables, not {reward!r}. "
                'Choose a built-in reward or a model among the overrides: {"reward": "math"}.'
            )
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise UserError(
                f'{name!r} cannot name a reward. Use letters, digits and _: rewards={{"name": f}}.'
            )
    return named


def _function_name(reward: Any) -> str:
    while isinstance(reward, partial) and not hasattr(reward, "__name__"):
        reward = reward.func
    return str(getattr(reward, "__name__", type(reward).__name__)).strip("<>")


def _write_rewards(named: dict[str, Reward], folder: Path) -> str:
    """Pickle the rewards, write the Python file that loads them, and return their digest."""
    # Unlike its pickle, a function's `datasets` hash stays the same after a notebook's kernel restarts.
    from datasets.fingerprint import Hasher

    with (folder / "callables.pickle").open("wb") as file:
        pickle.dump([str(Path(path).absolute()) for path in sys.path], file)
        pickler = _RewardPickler(file)
        try:
            pickler.dump(named)
            parts = [Hasher.hash(list(named.items())), *sorted(map(str, map(source_digest, pickler.files)))]
        except Exception as error:  # whatever an object's `__reduce__` raises
            raise UserError(
                f"The rewards ({', '.join(named)}) run in another process, but cannot be pickled: "
                f"{first_line(error)}. Create any client, lock or connection inside the reward function."
            ) from error
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    (folder / "callables.py").write_text(LOADER.format(digest=digest))
    return digest


class _RewardPickler(cloudpickle.Pickler):
    """A pickler that records the source files of the user's modules that the pickled rewards refer to.

    A pickle holds only those modules' names, so their files are hashed too, to detect an edited reward.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            file = name != "__main__" and getattr(sys.modules.get(name), "__file__", None)
            if file and not is_installed(Path(file)):
                self.files.add(file)
        return super().reducer_override(value)
