"""`padless launch`: fills in torchrun's flags, and keeps its tracebacks out of a user's error."""

import argparse
import logging
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from padless.errors import UserError
from padless.parallel.loopback import LOOPBACK, loopback_variables
from padless.paths import recipe_file

SECONDS_TO_SAVE = 300  # between a signal and SIGKILL; torchrun's own 30 is short for a large checkpoint
# Variables that tell the ranks of the servers that their launcher started: the URLs, and the options.
SERVER_URLS, SERVER_OPTIONS = "PADLESS_LAUNCHED_URLS", "PADLESS_LAUNCHED_WITH"


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a recipe under torchrun. Under Slurm, the machines come from its environment."
    parser.epilog = "example: ./launch.sh --nproc 2 grpo -m sampler=shuffled,bucketed"
    parser.add_argument("--nproc", type=int, help="processes a machine (default: its GPUs, or 1)")
    parser.add_argument(
        "--nnodes", type=int, default=os.environ.get("SLURM_STEP_NUM_NODES", "1"), help="machines"
    )
    parser.add_argument(
        "--node-rank", type=int, default=os.environ.get("SLURM_NODEID"), help="this one's number"
    )
    parser.add_argument("--master-addr", default=os.environ.get("MASTER_ADDR"), help="machine 0's address")
    parser.add_argument("--master-port", type=int, default=os.environ.get("MASTER_PORT", "29500"))
    server = parser.add_argument_group("generating with vLLM, on this machine")
    server.add_argument("--vllm-gpus", type=int, metavar="N", help="start vLLM on the last N GPUs")
    server.add_argument("--vllm", metavar="PROGRAM", help="default: the vllm on PATH")
    server.add_argument(
        "--vllm-flags", type=shlex.split, action="extend", default=[], help="as --vllm-flags='--a 1 --b'"
    )
    server.add_argument("--vllm-log", type=Path, help="default: a new file in outputs/vllm/")
    parser.add_argument("recipe", help="a recipe's name, such as sft or grpo, or its path")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="whatever the recipe takes, -m included")


def launch(arguments: argparse.Namespace, gpus: int | None = None) -> None:
    """`gpus` is how many the ranks will see, if not as many as this process has seen."""
    script = recipe_file(arguments.recipe)

    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from padless.parallel.device import require_unix, wants_gpu

    require_unix()
    if gpus is None:
        gpus = torch.cuda.device_count() if wants_gpu() else 0
    nproc = max(gpus, 1) if arguments.nproc is None else arguments.nproc
    if 0 < gpus < nproc:
        for_training = " that are left for training" if arguments.vllm_gpus else ""
        raise UserError(f"--nproc {nproc} is more than the {gpus} visible GPUs{for_training}.")
    if min(nproc, arguments.nnodes) < 1:
        raise UserError("--nproc and --nnodes must be at least 1.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    logging.disable(logging.ERROR)  # the rank that failed has said why
    try:
        with _one_machine() if arguments.nnodes == 1 else nullcontext(_several_machines(arguments)) as flags:
            no_logs = f"--log-dir={os.devnull}"  # or torchrun makes a folder in TMPDIR, and leaves it
            run.main([f"--nproc-per-node={nproc}", no_logs, *flags, str(script), *arguments.overrides])
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise UserError(f"A rank was ended by {failure.signal_name()}.") from None
        sys.exit(failure.exitcode)
    except SignalException as error:
        sys.exit(128 + error.sigval)


def find_nccl_interface(nccl_names: str) -> str | None:
    """The first interface with an address that NCCL's list names: by prefixes, or in full after `=`."""
    import psutil

    names = list(filter(None, nccl_names.lstrip("^=").split(",")))
    if not names or nccl_names.startswith("^"):  # which only says where not to go
        return None
    is_exact = nccl_names.startswith("=")
    usable = [
        interface
        for interface, addresses in psutil.net_if_addrs().items()
        if any(address.family == socket.AF_INET for address in addresses)
    ]
    matches = (
        each for name in names for each in usable if (each == name if is_exact else each.startswith(name))
    )
    return next(matches, None)


@contextmanager
def _one_machine() -> Iterator[list[str]]:
    """torchrun's flags for ranks that listen on loopback only. None of their sockets asks who is calling."""
    from torch.distributed import TCPStore

    # Whatever they were: clusters set these for jobs that span machines.
    os.environ.update(loopback_variables())
    # A store listens on every interface, whatever its host, unless it is handed a socket. torchrun's static
    # rendezvous becomes a second tenant of this one, and its ranks become clients.
    listener = socket.create_server((LOOPBACK, 0))  # any free port, so that runs can share a machine
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    yield ["--nnodes=1", "--node-rank=0", "--rdzv-backend=static", f"--rdzv-endpoint={LOOPBACK}:{store.port}"]


def _several_machines(arguments: argparse.Namespace) -> list[str]:
    address = arguments.master_addr or _first_slurm_node()
    if not address or arguments.node_rank not in range(arguments.nnodes):
        raise UserError("Several machines need --master-addr, and a --node-rank from 0 to --nnodes - 1.")
    # Stop signals and rollouts travel over gloo, which has to find the network that NCCL is told of.
    if interface := find_nccl_interface(os.environ.get("NCCL_SOCKET_IFNAME", "")):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return [
        f"--nnodes={arguments.nnodes}",
        f"--node-rank={arguments.node_rank}",
        f"--master-addr={address}",
        f"--master-port={arguments.master_port}",
    ]


def _first_slurm_node() -> str | None:
    if not (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return None
    return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
