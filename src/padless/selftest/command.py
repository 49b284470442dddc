"""The `padless selftest` command: runs the checks, prints their results, and writes a JSON report."""

import json
import platform
import re
import time
import traceback
from collections import Counter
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
from padless.selftest.exactness import compiled_checks, kernel_checks, layout_checks
from padless.selftest.images import image_checks
from padless.selftest.recipes import recipe_checks, sharding_checks
from padless.selftest.speed import speed_checks
from padless.terminal import printable

FORMAT = 1  # of the JSON report
SECTIONS = {
    "kernels": kernel_checks,
    "layouts": layout_checks,
    "compiled": compiled_checks,
    "images": image_checks,
    "recipes": recipe_checks,
    "speed": speed_checks,
    "sharding": sharding_checks,
}
PACKAGES = ("padless", "torch", "transformers", "accelerate", "peft")


def selftest(only: list[str] | None, precision: str, out: Path) -> bool:
    """Run the groups of checks named in `only`, or all of them, and return whether no check failed.

    The report is written to `out` after each check, so that a crash loses no earlier result.
    """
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
    dtype = compute_dtype(precision, ranks.device)
    results: list[Measurements] = []
    machine = _describe_machine(ranks.device) | {"precision": PRECISIONS[dtype]}
    print(f"{machine['device']}, {machine['precision']}, torch {torch.__version__}", flush=True)

    def write_report(passed: bool | None) -> None:
        report = {"format": FORMAT, "passed": passed, "seconds": time.monotonic() - started}
        write_atomically(out, json.dumps(report | {"machine": machine, "checks": results}, indent=1) + "\n")

    write_report(None)
    for section in SECTIONS:
        if only and section not in only:
            continue
        reset_memory(ranks.device)
        for name, check in SECTIONS[section](ranks, dtype):
            results.append({"section": section, "name": name} | _run_check(check))
            print(_format_result(results[-1]), flush=True)
            write_report(None)
        del check  # the last check holds the section's models, which must be freed
    counts = Counter(result["status"] for result in results)
    write_report(not counts["failed"])
    totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(f"\n{totals} in {time.monotonic() - started:.0f} s. The report is in {out}")
    return not counts["failed"]


def _run_check(check: Callable[[], Measurements]) -> Measurements:
    """Run one check, and return its entry for the report. An exception counts as a failure."""
    started = time.monotonic()
    try:
        result = {"status": "passed", "figures": check()}
    except CheckSkipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except (CheckFailed, Unsupported) as reason:
        result = {"status": "failed", "reason": _redact_folders(str(reason))}
    except Exception as error:
        trace = _redact_folders("".join(traceback.format_exception(error)))
        result = {"status": "failed", "reason": _redact_folders(first_line(error)), "traceback": trace}
    return result | {"seconds": time.monotonic() - started}


def _redact_folders(text: str) -> str:
    """Replace the folders in absolute paths with `...`.

    The report is meant to be shared, and a path can contain a user's name.
    """
    return re.sub(r"(?<![\w.])/(?:[^/\n\"']+/)+", ".../", text.strip())


def _format_result(result: Measurements) -> str:
    numbers = {name: x for name, x in result.get("figures", {}).items() if isinstance(x, int | float)}
    shown = "  ".join(f"{name} {x:,.0f}" if x >= 100 else f"{name} {x:.3g}" for name, x in numbers.items())
    detail = result.get("reason", shown).rpartition("\n")[2]
    return printable(f"{result['status']:<8}{result['section']:<9}{result['name']:<37}{detail}")


def _describe_machine(device: torch.device) -> Measurements:
    installed = {package.name: package.version for package in metadata.distributions()}
    machine: Measurements = {
        "device": f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in PACKAGES},
    }
    if device.type == "cuda":
        machine |= {
            "device": torch.cuda.get_device_name(device),
            "gpus": torch.cuda.device_count(),
            "capability": torch.cuda.get_device_capability(device),
            "memory_gib": torch.cuda.get_device_properties(device).total_memory / GIB,
            "cuda": torch.version.cuda,
        }
    return machine
