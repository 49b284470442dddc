"""A server that the launcher starts lasts as long as the run."""

import json
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from padless.engines.vllm.server_command import ServerCommand
from padless.launch import vllm
from padless.launch.vllm import _reserve
from tests.recipes.forked import forked_launch
from tests.recipes.lab import finish, wait_for

FAKE = Path(__file__).with_name("fake_vllm.py")
# A recipe with the real settings and commands, that waits in place of training.
RECIPE = """
import json, os, pathlib, signal, sys, time
import padless.launch.compose
from padless.run import recipe
from padless.config import GRPOLossConfig, RunConfig
from dataclasses import dataclass, field

@dataclass
class Config(RunConfig):
    loss: GRPOLossConfig = field(default_factory=GRPOLossConfig)

def save(*_):
    time.sleep(0.2)
    pathlib.Path("saved").touch()
    os._exit(1)

def wait(cfg, kind, launch, *_):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, save)
    told = {"url": cfg.engine.url, "folder": launch.folder.name, "resume": launch.resume_command()}
    pathlib.Path("told").write_text(json.dumps(told | {"pid": os.getpid()}))
    while not pathlib.Path("go").exists():
        time.sleep(0.01)

padless.launch.compose.run_recipe = wait
main = recipe(Config, config="grpo", reads="prompts")(lambda cfg, run: None)
if __name__ == "__main__":
    main()
"""


def events(folder, kind=""):
    file = folder / "events"
    return [line for line in file.read_text().splitlines() if line.startswith(kind)] if file.exists() else []


def server_pids(folder):
    return [int(pid) for line in events(folder, "started") for pid in line.split()[1:]]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_all_gone(folder):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert server_pids(folder)
    until(lambda: all(map(is_gone, server_pids(folder))))


@pytest.fixture
def start(tmp_path, model_folder):
    (tmp_path / "waiting.py").write_text(RECIPE)
    (vllm := tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} -IS {FAKE} "$@"\n')
    vllm.chmod(0o755)
    launches = []

    def start(*flags, wait=True):
        for name in ("events", "told", "saved"):
            (tmp_path / name).unlink(missing_ok=True)
        words = ["launch.sh", "--vllm-gpus=1", "waiting.py", f"model.name_or_path={model_folder}"]
        words += ["checkpoint.resume=auto", "--", *flags]
        path = f"{tmp_path}:{os.environ['PATH']}"
        launches.append(launch := forked_launch(words, tmp_path, fork_ranks=True, PATH=path))
        if not wait:
            return launch, None
        told = tmp_path / "told"
        wait_for(lambda: events(tmp_path, "healthy") and told.exists() and told.stat().st_size, launch)
        return launch, json.loads(told.read_text())

    yield start
    (tmp_path / "go").touch()
    for launch in launches:
        launch.kill()


def test_on_ctrl_c_vllm_stops_after_the_checkpoint_and_a_rerun_resumes(start, tmp_path):
    launch, first = start("--seed", "3")
    assert os.getsid(server_pids(tmp_path)[0]) != os.getsid(launch.pid)  # out of the terminal's reach
    launch.send_signal(signal.SIGINT)
    result = finish(launch, fails=True)
    assert (result.returncode, events(tmp_path, "SIG")) == (130, ["SIGTERM after the save"])
    assert_all_gone(tmp_path)
    log = tmp_path / re.search("log is (.*)", result.stdout)[1]
    assert f"--port {first['url'].rpartition(':')[2]} " in log.read_text()
    resume = shlex.split(first["resume"])
    assert resume[2:7] == ["--nproc=1", "--vllm-gpus=1", "--vllm-flags=--seed 3", "waiting.py", "engine=vllm"]
    assert "engine.url" not in first["resume"]

    launch, second = start()
    (tmp_path / "go").touch()
    finish(launch)
    assert first["folder"] == second["folder"]
    assert_all_gone(tmp_path)


def test_a_killed_launcher_takes_the_server_with_it(start, tmp_path):
    launch, told = start()
    launch.kill()
    os.kill(told["pid"], signal.SIGKILL)  # a forked rank has the launcher's pipes, as no real one does
    assert_all_gone(tmp_path)


def test_a_server_that_cannot_start_stops_the_run(start, tmp_path):
    result = finish(start("--broken", wait=False)[0], fails=True)
    assert re.search("Error: vLLM did not start.*no room for the cache.*status 1", result.stderr, re.DOTALL)
    assert len(events(tmp_path, "started")) == 1
    assert_all_gone(tmp_path)


def test_a_server_that_dies_is_started_again_a_few_times(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vllm, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(vllm, "RESTARTS", 1)
    with _reserve("127.0.0.1", 0) as reserved:
        host, port = reserved.getsockname()
    command = ServerCommand([sys.executable, "-IS", str(FAKE), "--host", host, "--port", str(port)], {})
    stops = []
    server = vllm.ServerSupervisor(command, (host, port), tmp_path / "log", lambda: stops.append(True))
    server.start()
    try:
        for starts in (1, 2):
            until(lambda n=starts: events(tmp_path, "healthy") and len(events(tmp_path, "started")) == n)
            assert not stops
            os.kill(server_pids(tmp_path)[-2], signal.SIGKILL)
        until(lambda: stops)
    finally:
        server.close()
    assert server.failure.startswith("vLLM ended 2 times")
    assert_all_gone(tmp_path)


def test_the_server_is_stopped_even_if_its_watchdog_process_is_killed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vllm, "RESTARTS", 0)
    with _reserve("127.0.0.1", 0) as reserved:
        host, port = reserved.getsockname()
    command = ServerCommand([sys.executable, "-IS", str(FAKE), "--host", host, "--port", str(port)], {})
    server = vllm.ServerSupervisor(command, (host, port), tmp_path / "log", lambda: None)
    server.start()
    try:
        until(lambda: events(tmp_path, "healthy"))
        psutil.Process(server_pids(tmp_path)[0]).parent().kill()
        assert_all_gone(tmp_path)
    finally:
        server.close()
