"""Pickles the rewards, environment, tools and agent of `padless.train` into a file that the run loads.

`reward.path` and `env.path` both name that file, so a reward sees the same global variables as a tool.
"""

import hashlib
import inspect
import io
import pickle
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
Environment = Callable[[], Any]  # a class, or a function that returns an instance
Tools = Sequence[Callable[..., Any]]
Agent = Callable[..., Any]  # the `run` function of `env=agent`

# Checkpoints store a digest of this text, so a change to it would stop earlier runs from resuming.
LOADER = '''"""The rewards that were given to padless.train. Their digest: {digest}"""

import pickle as _pickle
import sys as _sys

with open(__file__.removesuffix(".py") + ".pickle", "rb") as _file:
    _sys.path += [path for path in _pickle.load(_file) if path not in _sys.path]
    globals().update(_pickle.load(_file))
'''


def callable_overrides(
    rewards: Rewards | None,
    weights: Weights | None,
    environment: Environment | None,
    tools: Tools | None,
    agent: Agent | None,
    given_keys: set[str],
) -> dict[str, Any]:
    """Pickle the caller's code to a temporary file, and return the config overrides that load it.

    `given_keys` are the config keys that the caller has overridden already.
    """
    named_rewards, env_names = _name_rewards(rewards), _name_environment(environment, tools, agent)
    reserved = {"run"} if agent else {"Environment", "tools"}
    if env_names and (both := named_rewards.keys() & reserved):
        raise UserError(f'A reward cannot be called {min(both)}. Rename it: rewards={{"name": f}}.')
    callables = named_rewards | env_names
    path = stage("rewards", partial(_write_callables, callables)) / "callables.py" if callables else None
    overrides = _reward_overrides(named_rewards, path, weights, given_keys)
    if env_names:
        if "env.path" in given_keys:
            argument = "agent" if agent else "tools" if tools else "environment"
            raise UserError(f"Give {argument}= or env.path, not both.")
        if "env" not in given_keys:
            overrides["env"] = "agent" if agent else "tools" if tools else _infer_env_kind(environment)
        overrides["env.path"] = path
    return overrides


def _reward_overrides(
    named: dict[str, Reward], path: Path | None, weights: Weights | None, given_keys: set[str]
) -> dict[str, Any]:
    """Return the overrides that weigh the functions. A reward that the caller chose is summed with them."""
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
        overrides["reward.path"] = path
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


def _name_environment(
    environment: Environment | None, tools: Tools | None, agent: Agent | None
) -> dict[str, Any]:
    """Return the environment, tools or agent under the names that a file at `env.path` gives them."""
    if agent is not None:
        if environment or tools:
            raise UserError("agent= takes no environment= or tools=, since an agent runs its own loop.")
        if not callable(agent) or inspect.isclass(agent):
            raise UserError("agent takes a function, as in `def run(base_url, api_key, model, seed)`.")
        return {"run": agent}
    if environment is not None and not callable(environment):
        raise UserError(
            f"environment takes a class, not a {type(environment).__name__}, because each episode makes its "
            'own instance. Choose a built-in environment or a file among the overrides: {"env": "drawers"}.'
        )
    if tools is not None and not (
        isinstance(tools, list | tuple)
        and all(callable(tool) and hasattr(tool, "__name__") for tool in tools)
    ):
        raise UserError("tools takes a list of functions, as in tools=[search, add].")
    named = {"Environment": environment, "tools": list(tools or ())}
    return {name: value for name, value in named.items() if value}


def _infer_env_kind(environment: Any) -> str:
    """Return the value of `env=` for a class: "text" if it has a `step` method, and otherwise "tools"."""
    while isinstance(environment, partial):
        environment = environment.func
    if not inspect.isclass(environment):
        raise UserError(
            'environment is a function, so say what it returns among the overrides: {"env": "text"} for an '
            'object with a step method, or {"env": "tools"} for one whose methods are tools. If it is an '
            "agent's function, pass it as agent=."
        )
    return "text" if hasattr(environment, "step") else "tools"


def _function_name(reward: Any) -> str:
    while isinstance(reward, partial) and not hasattr(reward, "__name__"):
        reward = reward.func
    return str(getattr(reward, "__name__", type(reward).__name__)).strip("<>")


def _write_callables(named: dict[str, Any], folder: Path) -> str:
    """Pickle the named objects, write the Python file that loads them, and return their digest."""
    with (folder / "callables.pickle").open("wb") as file:
        pickle.dump([str(Path(path).absolute()) for path in sys.path], file)
        pickler = _CallablePickler(file)
        try:
            pickler.dump(named)
            parts = [_hash(list(named.items())), *sorted(map(str, map(source_digest, pickler.files)))]
        except Exception as error:  # whatever an object's `__reduce__` raises
            raise UserError(
                f"Your code ({', '.join(named)}) runs in another process, but cannot be pickled: "
                f"{first_line(error)}. Create any client, lock or connection inside a function or method."
            ) from error
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    (folder / "callables.py").write_text(LOADER.format(digest=digest))
    return digest


def _hash(value: Any) -> str:
    """Hash code as `datasets` does. Unlike a pickle, that stays the same after a notebook restarts."""
    from datasets.fingerprint import Hasher
    from datasets.utils.py_utils import Pickler

    pickler = Pickler(file := io.BytesIO(), recurse=True)
    pickler.reducer_override = _reduce_random_function
    pickler.dump(value)
    return str(Hasher.hash_bytes(file.getvalue()))


def _reduce_random_function(value: Any) -> Any:
    """Pickle a function such as `from random import choice` by its name, and return NotImplemented otherwise.

    It is a method of the global generator. A copy of that would escape the run's seeding, and its state would
    change the hash in every process.
    """
    if inspect.isroutine(value) and hasattr(value, "__self__"):
        name = getattr(value, "__name__", "")
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                return pkgutil.resolve_name, (f"{module}:{name}",)
    return NotImplemented


class _CallablePickler(cloudpickle.Pickler):
    """A pickler that records the source files of the user's modules that the pickled code refers to.

    A pickle holds only those modules' names, so their files are hashed too, to detect an edit.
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
        if (reduced := _reduce_random_function(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            # A tool's schema comes from its type hints. Under `from __future__ import annotations` they are
            # strings, whose names the pickle would not include, so resolve them here.
            _, attributes = reduced[2]
            if any(isinstance(hint, str) for hint in value.__annotations__.values()):
                with suppress(Exception):  # a hint may be any text, and only a tool needs valid ones
                    attributes["__annotations__"] = typing.get_type_hints(value, include_extras=True)
        return reduced
