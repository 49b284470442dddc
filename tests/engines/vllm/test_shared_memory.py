"""Weights go through shared memory where that works, through the disk otherwise, and never stay behind."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from padless.engines.vllm import shared_memory, weight_export, weight_folders
from padless.engines.vllm.client import VllmClient
from padless.engines.vllm.shared_memory import SharedMemoryFolder
from padless.errors import UserError
from padless.parallel.loopback import is_this_machine
from tests.engines.vllm.trainer import connected

GIB = 2**30


def hide_from_server(monkeypatch, shm):
    """Give the server its own, empty shared memory, as another container has."""

    def redirect(load):
        return lambda server, folder: load(server, folder / "absent" if shm in folder.parents else folder)

    for name in ("load_weights", "load_adapter"):
        monkeypatch.setattr(VllmClient, name, redirect(getattr(VllmClient, name)))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_server_that_cannot_see_shared_memory_gets_its_weights_through_the_disk(
    request, served_model, tmp_path, shm, monkeypatch, rank
):
    url = request.getfixturevalue("lora_server_url" if rank else "server_url")
    hide_from_server(monkeypatch, shm)
    with connected(url, served_model, tmp_path, rank) as client:
        client.train()
        client.assert_on_policy(client.generate())
        assert "run's folder, because vLLM cannot read" in client.engine.transfer
        assert client.engine.sends_adapter == bool(rank) and not list(shm.glob("*/*"))


def test_an_engine_folder_of_shared_memory_is_private_and_is_never_exchanged_for_the_disk(
    stand_in, model_folder, shm, monkeypatch
):
    monkeypatch.setattr(shared_memory, "available_memory", lambda: 0)
    with connected(stand_in.url, model_folder, shm, folder=str(shm)):
        assert [folder.stat().st_mode & 0o777 for folder in shm.iterdir()] == [0o700]
    hide_from_server(monkeypatch, shm)
    with (
        pytest.raises(UserError, match="must be able to read"),
        connected(stand_in.url, model_folder, shm, folder=str(shm)),
    ):
        pass


def test_a_server_on_another_machine_is_never_sent_a_path_in_shared_memory(
    stand_in, model_folder, tmp_path, shm, monkeypatch
):
    assert is_this_machine("localhost") and is_this_machine("::1") and not is_this_machine("203.0.113.1")
    monkeypatch.setattr(weight_folders, "is_this_machine", lambda host: False)
    with connected(stand_in.url, model_folder, tmp_path) as client:
        assert client.engine.transfer.endswith("because 127.0.0.1 is another machine")
    assert str(shm) not in str(stand_in.requests)


@pytest.mark.parametrize("cause", ["RAM has 0.00 GiB free", "No space left"])
def test_a_run_survives_the_loss_of_its_folder_and_moves_to_the_disk_when_memory_runs_out(
    stand_in, model_folder, tmp_path, shm, monkeypatch, cause
):
    said, save = [], weight_export.save_safetensors

    def save_unless_shared(tensors, file):
        if shm in file.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, file)

    with connected(stand_in.url, model_folder, tmp_path, said=said.append) as client:
        (first,) = shm.iterdir()
        shutil.rmtree(first)  # as systemd does at a logout
        client.train()
        client.assert_on_policy(client.generate())
        (second,) = shm.iterdir()
        assert second != first and second.stat().st_mode & 0o777 == 0o700 and not said

        if "RAM" in cause:
            monkeypatch.setattr(shared_memory, "available_memory", lambda: 0)
        else:
            monkeypatch.setattr(weight_export, "save_safetensors", save_unless_shared)
        for _ in range(2):
            client.train()
            client.assert_on_policy(client.generate())
        assert not list(shm.rglob("*.safetensors"))
    (message,) = said
    assert "run's folder" in message and cause in message


def test_the_room_that_is_asked_for_is_that_of_all_copies_that_a_run_keeps(
    stand_in, model_folder, tmp_path, shm, monkeypatch
):
    asked = []
    monkeypatch.setattr(shared_memory, "why_no_room", lambda size: asked.append(size) or "")
    with connected(stand_in.url, model_folder, tmp_path, max_staleness=1):
        size = next(shm.rglob("*.safetensors")).stat().st_size
    assert asked == pytest.approx([3 * size, 2 * size], rel=0.05)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", ("job/memory.max", "job/memory.current", "")),
        ("4:memory:/docker/abc", ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_")),
    ],
)
def test_weights_must_fit_both_the_mount_and_half_of_what_the_cgroup_has_left(
    tmp_path, shm, monkeypatch, line, files
):
    limit, usage, prefix = tmp_path / files[0], tmp_path / files[1], files[2]
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    limit.parent.mkdir(exist_ok=True)
    limit.write_text(f"{10 * GIB}\n")
    usage.write_text(f"{9 * GIB}\n")
    limit.with_name("memory.stat").write_text(f"{prefix}active_file {GIB}\n{prefix}inactive_file {2 * GIB}\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(shared_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(shared_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * GIB))
    assert not shared_memory.why_no_room(2 * GIB)
    assert shared_memory.why_no_room(3 * GIB) == "RAM has 4.00 GiB free and would need 6.00"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26))  # Docker's default
    assert "has 0.06 GiB free" in shared_memory.why_no_room(1)


def test_a_killed_runs_folder_is_removed_by_its_helper_or_else_by_the_next_run(shm, tmp_path):
    program = f"""
import pathlib
from padless.engines.vllm import shared_memory
shared_memory.SHARED_MEMORY = pathlib.Path({str(shm)!r})
folder = shared_memory.SharedMemoryFolder()
(folder.path / "weights").touch()
print(folder.path, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as run:
        assert run.stdout.readline() and list(shm.glob("*/weights"))
        os.killpg(run.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(shm.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)

    live, abandoned = SharedMemoryFolder(), shm / f"{shared_memory.PREFIX}old"
    abandoned.mkdir()
    (link := shm / f"{shared_memory.PREFIX}link").symlink_to(tmp_path)
    for folder in (live.path, abandoned, tmp_path):
        (folder / "weights").touch()
    shared_memory.remove_abandoned_folders()
    assert {file.parent for file in shm.glob("*/weights")} == {live.path, link}
    live.close()
    assert list(shm.iterdir()) == [link]
