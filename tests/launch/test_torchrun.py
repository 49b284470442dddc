"""`padless launch` listens only on loopback on one machine, and leaves no files behind."""

import json
import sys

import psutil
import pytest

from padless.launch.torchrun import find_nccl_interface
from tests.recipes.forked import Forked, forked_launch
from tests.recipes.lab import finish, wait_for

# Joins the process group, creates a second one as a run's end does, and waits for the file `go`.
WAITING = """
import json, os, pathlib, sys, time
import torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(backend="gloo")
dist.barrier(group)
here = pathlib.Path(sys.argv[1])
(here / f"rank_{dist.get_rank()}").write_text(json.dumps(os.environ["NCCL_SOCKET_IFNAME"]))
while not (here / "go").exists():
    time.sleep(0.01)
os._exit(7)
"""


def test_launches_share_a_machine_and_listen_on_loopback_only(tmp_path):
    (script := tmp_path / "waiting.py").write_text(WAITING)
    launches = {}
    try:
        for nproc in (2, 1):
            (folder := tmp_path / str(nproc)).mkdir()
            command = ["launch.sh", f"--nproc={nproc}", script, folder]
            launches[nproc] = forked_launch(
                command, folder, fork_ranks=True, GLOO_SOCKET_IFNAME="ib9", NCCL_SOCKET_IFNAME="ib9"
            )
        for nproc, launch in launches.items():
            marks = [tmp_path / f"{nproc}/rank_{rank}" for rank in range(nproc)]
            wait_for(lambda marks=marks: all(mark.exists() and mark.stat().st_size for mark in marks), launch)
            assert {json.loads(mark.read_text()) for mark in marks} == {"=lo"}
            launcher = psutil.Process(launch.pid)
            listening = [
                {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
                for process in (launcher, *launcher.children(recursive=True))
            ]
            assert listening == [{"127.0.0.1"}] * (1 + nproc)
    finally:
        for nproc in launches:
            (tmp_path / f"{nproc}/go").touch()
    for launch in launches.values():
        result = finish(launch, fails=True)
        assert (result.returncode, result.stderr) == (7, "")


def test_a_launch_leaves_nothing_in_the_temporary_folder(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (rank := tmp_path / "rank.py").write_text("print('ran')")
    (script := tmp_path / "launching.py").write_text(
        "import tempfile\nfrom padless.cli import main\ntempfile.tempdir = 'tmp'\nmain()"
    )
    assert finish(Forked([sys.executable, str(script), "launch", "--nproc=2", str(rank)], tmp_path)).stdout
    assert not any(temporary.iterdir())


@pytest.mark.parametrize(
    ("names", "interface"), [("ib9,l", "lo"), ("=lo", "lo"), ("=l", None), ("^docker", None), ("", None)]
)
def test_gloo_follows_the_interface_that_nccl_is_given(names, interface):
    assert find_nccl_interface(names) == interface
