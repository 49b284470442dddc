"""How a job was started, and the commands that carry on from it."""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    recipe: str
    overrides: list[str]
    folder: Path
    sweep: Path | None

    def resume_command(self, ranks: int) -> str:
        script = sys.argv[0]
        start = ["python", script] if script.endswith(".py") else script.split()
        if "LOCAL_RANK" in os.environ:
            nproc = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            # Each machine adds its own --node-rank, unless Slurm supplies it.
            machines = [f"--nnodes={ranks // nproc}", f"--master-addr={os.environ.get('MASTER_ADDR')}"]
            start = ["padless", "launch", f"--nproc={nproc}", *(machines if ranks > nproc else []), script]
        flags, arguments = [], sys.argv[1:]
        for place, argument in enumerate(arguments):
            if argument.startswith(("--config-", "-cd", "-cn", "-cp")):
                flags += arguments[place : place + (1 if "=" in argument else 2)]
        overrides = [override for override in self.overrides if not override.startswith("checkpoint.resume=")]
        folder = str(self.folder)
        quoted = (
            folder
            if shlex.quote(folder) == folder and not {",", "="} & set(folder)
            else json.dumps(folder, ensure_ascii=False)
        )
        return shlex.join([*start, *flags, *overrides, f"checkpoint.resume={quoted}"])
