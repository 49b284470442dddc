"""Callables in the caller's memory, as the file that `reward=file` reads."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from padless.api.staging import keep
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


def reward_settings(rewards: Rewards | None, weights: Weights | None, given: set[str]) -> dict[str, Any]:
    """`given` holds the keys of the caller's own overrides. A `reward` among them adds to the callables."""
    named = _named(rewards)
    if weights is not None and not isinstance(weights, Mapping):
        if len(weights) != len(named):
            raise UserError(f"There are {len(weights)} reward_weights for {len(named)} rewards.")
        weights = dict(zip(named, weights))
    settings: dict[str, Any] = {}
    if named:
        if both := given & {"reward.path", "reward.functions"}:
            raise UserError(f"Give rewards= or {min(both)}, not both.")
        if "reward" not in given:
            settings["reward"] = "file"
        elif "reward.weights.file" not in given:
            settings["++reward.weights.file"] = 1.0
        settings["reward.path"] = keep("rewards", partial(_write, named)) / "callables.py"
        settings["reward.functions"] = list(named)
    if both := given & {f"reward.weights.{name}" for name in weights or ()}:
        raise UserError(f"Give reward_weights= or {min(both)}, not both.")
    return settings | {f"++reward.weights.{name}": weight for name, weight in (weights or {}).items()}


def _named(rewards: Rewards | None) -> dict[str, Reward]:
    if isinstance(rewards, Mapping):
        named = dict(rewards)
    else:
        named = {}
        for reward in [rewards] if callable(rewards) or isinstance(rewards, str) else rewards or ():
            name = _name(reward)
            names = [name, *(f"{name}_{number}" for number in range(2, len(named) + 2))]
            named[next(each for each in names if each not in named)] = reward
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


def _name(reward: Any) -> str:
    while isinstance(reward, partial) and not hasattr(reward, "__name__"):
        reward = reward.func
    return str(getattr(reward, "__name__", type(reward).__name__)).strip("<>")


def _write(named: dict[str, Reward], folder: Path) -> str:
    # Unlike a pickle, its hash is the same in another kernel and another cell.
    from datasets.fingerprint import Hasher

    with (folder / "callables.pickle").open("wb") as file:
        pickle.dump([str(Path(path).absolute()) for path in sys.path], file)
        pickler = _Pickler(file)
        try:
            pickler.dump(named)
            parts = [Hasher.hash(list(named.items())), *sorted(map(str, map(source_digest, pickler.files)))]
        except Exception as error:  # whatever an object's `__reduce__` raises
            raise UserError(
                f"The rewards ({', '.join(named)}) run in another process, and cannot be sent there: "
                f"{first_line(error)}. Make such a client, lock or connection inside the function."
            ) from error
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    (folder / "callables.py").write_text(LOADER.format(digest=digest))
    return digest


class _Pickler(cloudpickle.Pickler):
    """Notes the caller's own modules, which it only names: an edit there changes the reward too."""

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
