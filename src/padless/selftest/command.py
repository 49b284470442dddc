"""Runs the checks, prints them, and writes the report."""

import json
import platform
import re
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from padless.errors import UserError, first_line
from padless.kernels.attention import Unsupported
from padless.launch.process import prepare_process
from padless.model.loading import PRECISIONS, compute_dtype
from padless.model.memory_estimate import GIB
from padless.parallel.ranks import Ranks
from padless.paths import write_atomically
from padless.run.memory import reset_memory
from padless.selftest.checks import CheckFailed, CheckSkipped, Measurements
from padless.selftest.exactness import compiled, kernels, layouts
from padless.selftest.recipes import recipes, sharding
from padless.selftest.speed import speed
from padless.terminal import printable

FORMAT = 1
SECTIONS = {section.__name__: section for section in (kernels, layouts, compiled, recipes, speed, sharding)}
PACKAGES = ("padless", "torch", "transformers", "accelerate", "peft")


def selftest(only: list[str] | None, precision: str, out: Path) -> bool:
    """Whether every check passed. The report is written after each, so that a crash loses none before it."""
    if unknown := set(only or ()) - set(SECTIONS):
        raise UserError(f"--only takes {', '.join(SECTIONS)}, not {min(unknown)!r}.")
    prepare_process()
    ranks, started = Ranks(), time.monotonic()
    if ranks.size > 1:
        raise UserError("Run padless selftest without a launcher. It starts its own ranks.")
    try:
        out.touch(exist_ok=False)
    except OSError as error:
        raise UserError(
            f"Cannot write the report to {out}: {error.strerror}. Name another with --out."
        ) from error
    dtype, results = compute_dtype(precision, ranks.device), list[Measurements]()
    machine = _machine(ranks.device) | {"precision": PRECISIONS[dtype]}
    print(f"{machine['device']}, {machine['precision']}, torch {torch.__version__}", flush=True)

    def write(passed: bool | None) -> None:
        report = {"format": FORMAT, "passed": passed, "seconds": time.monotonic() - started}
        write_atomically(out, json.dumps(report | {"machine": machine, "checks": results}, indent=1) + "\n")

    write(None)
    for section in (name for name in SECTIONS if not only or name in only):
        reset_memory(ranks.device)
        for name, check in SECTIONS[section](ranks, dtype):
            results.append({"section": section, "name": name} | _result(check))
            print(_line(results[-1]), flush=True)
            write(None)
        del check  # which holds the section's models
    counts = {
        status: sum(each["status"] == status for each in results)
        for status in ("passed", "failed", "skipped")
    }
    write(not counts["failed"])
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"\n{totals} in {time.monotonic() - started:.0f} s. The report is {out}")
    return not counts["failed"]


def _result(check: Callable[[], Measurements]) -> Measurements:
    started = time.monotonic()
    try:
        result = {"status": "passed", "figures": check()}
    except CheckSkipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except (CheckFailed, Unsupported) as reason:
        result = {"status": "failed", "reason": _without_folders(str(reason))}
    except Exception as error:
        trace = _without_folders("".join(traceback.format_exception(error)))
        result = {"status": "failed", "reason": _without_folders(first_line(error)), "traceback": trace}
    return result | {"seconds": time.monotonic() - started}


def _without_folders(text: str) -> str:
    """The report is for sending, and a path can name its owner."""
    return re.sub(r"(?<![\w.])/(?:[^/\n\"']+/)+", ".../", text.strip())


def _line(result: Measurements) -> str:
    numbers = {name: x for name, x in result.get("figures", {}).items() if isinstance(x, int | float)}
    shown = "  ".join(f"{name} {x:,.0f}" if x >= 100 else f"{name} {x:.3g}" for name, x in numbers.items())
    detail = result.get("reason", shown).rpartition("\n")[2]
    return printable(f"{result['status']:<8}{result['section']:<9}{result['name']:<33}{detail}")


def _machine(device: torch.device) -> Measurements:
    installed = {package.name: package.version for package in metadata.distributions()}
    facts: Measurements = {
        "device": f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in PACKAGES},
    }
    if device.type == "cuda":
        facts |= {
            "device": torch.cuda.get_device_name(device),
            "gpus": torch.cuda.device_count(),
            "capability": torch.cuda.get_device_capability(device),
            "memory_gib": torch.cuda.get_device_properties(device).total_memory / GIB,
            "cuda": torch.version.cuda,
        }
    return facts
