"""The Slurm example, with stand-ins for Slurm's commands and for ours."""

import os
import subprocess

from tests.recipes.lab import ROOT

PROGRAMS = {
    "scontrol": 'echo "$3" | tr , "\\n"',
    # Runs the step's first task, and kills it on SIGTERM.
    "srun": """
while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && nodes=${1#*=}; shift; done
set -m
SLURMD_NODENAME=${nodes%%,*} NODES=$nodes "$@" &
trap 'kill -KILL -- -$!; echo "ended $nodes" >> calls' TERM
wait $!
""",
    "padless": 'echo "$*" >> calls; if [[ -e failed ]]; then touch up; sleep 100; fi; touch failed; exit 1',
    "launch.sh": 'until [[ -e up ]]; do sleep 0.01; done; echo "$NODES $*" >> calls; exit 7',
}


def test_the_slurm_script_runs_vllm_on_separate_nodes_and_stops_it_with_the_run(tmp_path):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "a,b,c"}
    script = ["bash", ROOT / "examples/slurm_vllm.sbatch"]
    # The pipes close only when the servers have gone too.
    result = subprocess.run(script, cwd=tmp_path, env=variables, capture_output=True, timeout=60)
    failed, server, training, end = (tmp_path / "calls").read_text().splitlines()
    run = training.removeprefix("a,b ")
    urls = ",".join(f"http://c:{port}" for port in range(8000, 8008))
    assert run.endswith(f"checkpoint.resume=auto engine.url=[{urls}]")
    assert (failed, server, end, result.returncode) == (*[f"serve --host c {run}"] * 2, "ended c", 7)
