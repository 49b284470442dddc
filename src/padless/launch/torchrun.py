"""`padless launch`: runs a recipe under torchrun, with its flags filled in and its tracebacks hidden."""

import argparse
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch
from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from padless.errors import UserError
from padless.parallel.device import require_unix, visible_gpus
from padless.parallel.loopback import LOOPBACK, loopback_variables
from padless.paths import recipe_file

SECONDS_TO_SAVE = 300  # between a signal and SIGKILL; torchrun's own 30 is short for a large checkpoint
# Environment variables that give the ranks the URLs and the options of the launcher's vLLM servers.
SERVER_URLS, SERVER_OPTIONS = "PADLESS_LAUNCHED_URLS", "PADLESS_LAUNCHED_WITH"


def launch(arguments: argparse.Namespace, gpus: int | None = None) -> None:
    """Run a recipe under torchrun and wait for it. `gpus` is how many GPUs vLLM has left for training."""
    script = recipe_file(arguments.recipe)
    require_unix()
    if gpus is None:
        gpus = len(visible_gpus())
    nproc = max(gpus, 1) if arguments.nproc is None else arguments.nproc
    if 0 < gpus < nproc:
        for_training = " that are left for training" if arguments.vllm_gpus else ""
        raise UserError(f"--nproc {nproc} is more than the {gpus} visible GPUs{for_training}.")
    if min(nproc, arguments.nnodes) < 1:
        raise UserError("--nproc and --nnodes must be at least 1.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    logging.disable(logging.ERROR)  # the rank that failed has printed its error
    try:
        with ExitStack() as stack:
            flags = (
                stack.enter_context(_single_node_flags())
                if arguments.nnodes == 1
                else _multi_node_flags(arguments)
            )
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
    """Return the first network interface that matches `NCCL_SOCKET_IFNAME` and has an IPv4 address.

    As in NCCL, the value lists prefixes, or exact names after `=`, or interfaces to avoid after `^`.
    """
    names = list(filter(None, nccl_names.lstrip("^=").split(",")))
    if not names or nccl_names.startswith("^"):
        return None
    is_exact = nccl_names.startswith("=")
    usable = [
        interface
        for interface, addresses in psutil.net_if_addrs().items()
        if any(address.family == socket.AF_INET for address in addresses)
    ]
    for name in names:
        for interface in usable:
            if interface == name or (not is_exact and interface.startswith(name)):
                return interface
    return None


@contextmanager
def _single_node_flags() -> Iterator[list[str]]:
    """Yield torchrun's flags for one machine. Its sockets have no authentication, so they use loopback."""
    # Force NCCL and gloo onto loopback, even if the cluster's environment names another network interface.
    os.environ.update(loopback_variables())
    # A TCPStore listens on every interface, whatever its host, unless it is given a socket. torchrun's
    # static rendezvous then shares this store, and the ranks connect to it.
    listener = socket.create_server((LOOPBACK, 0))  # any free port, so that runs can share a machine
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    yield ["--nnodes=1", "--node-rank=0", "--rdzv-backend=static", f"--rdzv-endpoint={LOOPBACK}:{store.port}"]


def _multi_node_flags(arguments: argparse.Namespace) -> list[str]:
    """Return torchrun's flags for a run on several machines."""
    address = arguments.master_addr or _first_slurm_node()
    if not address or arguments.node_rank not in range(arguments.nnodes):
        raise UserError(
            "A run on several machines needs --master-addr, and a --node-rank from 0 to --nnodes - 1."
        )
    # padless also communicates over gloo, which must use the network interface that NCCL was given.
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
