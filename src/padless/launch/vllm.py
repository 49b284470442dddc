"""The commands that start vLLM for a recipe: `padless serve` and `padless launch --vllm-gpus N`."""

import argparse
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from padless.config.tree import override_key
from padless.engines.vllm.server_command import (
    ServerCommand,
    UserFlags,
    build_server_command,
    count_servers,
    find_vllm,
)
from padless.errors import UserError
from padless.launch.arguments import PRINT_ONLY_FLAGS
from padless.launch.compose import ComposedJobs, compose_for_vllm
from padless.launch.torchrun import SERVER_OPTIONS, SERVER_URLS, launch
from padless.model.loading import load_config
from padless.parallel.device import visible_gpus
from padless.parallel.loopback import LOOPBACK, is_loopback
from padless.paths import recipe_file
from padless.run.job import max_generation_length
from padless.terminal import printable, warn
from padless.worker.parent_watchdog import build_watchdog_command

Address = tuple[str, int]  # a host and a port

DEFAULT_ADDRESS = (LOOPBACK, 8000)  # the default of engine.url
RESTARTS = 3
POLL_SECONDS = 0.1
LINES_SHOWN = 30  # from the end of the log of a server that failed
SECONDS_TO_EXIT = 15  # between SIGTERM and SIGKILL


class ServerSupervisor:
    """Runs one vLLM server from a background thread, and restarts it up to `RESTARTS` times.

    It calls `stop_run` if the server never becomes healthy, or dies too often.
    """

    def __init__(self, command: ServerCommand, address: Address, log: Path, stop_run: Callable[[], None]):
        self._argv, self._environment = command.args, os.environ | command.env
        self._address, self._log, self._stop_run = address, log, stop_run
        self._was_healthy, self._closing = False, threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self.failure: str | None = None  # the reason, if `stop_run` was called

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop the server, and return once it and its children are gone."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        try:
            for restarts in range(RESTARTS + 1):
                if restarts:
                    warn(
                        f"vLLM has ended. Starting it again, {restarts} of {RESTARTS} times. See {self._log}"
                    )
                self._run_once()
                if self._closing.is_set():
                    return
                if not self._was_healthy:
                    break
            what = f"ended {RESTARTS + 1} times" if self._was_healthy else "did not start"
            with self._log.open(errors="replace") as lines:
                self.failure = f"vLLM {what}. {self._log} ends with:\n{''.join(deque(lines, LINES_SHOWN))}"
        except OSError as error:
            self.failure = f"Cannot run vLLM: {error}"
        self._stop_run()

    def _run_once(self) -> None:
        command = build_watchdog_command(self._argv, lifeline=0, grace=SECONDS_TO_EXIT, is_server=True)
        with self._log.open("ab") as log:
            watchdog = subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the run, which may need the server to finish its step
            )
        with watchdog:  # on exit this closes the watchdog's stdin, which is its lifeline, and waits
            while watchdog.poll() is None and not self._closing.wait(POLL_SECONDS):
                self._was_healthy = self._was_healthy or self._is_healthy()
        if watchdog.returncode < 0:  # the watchdog itself was killed, and has left the server in its session
            for pid in psutil.pids():
                with suppress(ProcessLookupError, PermissionError):
                    if os.getsid(pid) == watchdog.pid:
                        os.kill(pid, signal.SIGKILL)

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(*self._address, timeout=1)  # it ignores proxy variables
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


def serve(arguments: argparse.Namespace, vllm_flags: list[str]) -> None:
    """Run `padless serve`: start a vLLM server for a recipe at each port that engine.url has for this host.

    A single server replaces this process. Several share the GPUs equally, and this process supervises them.
    """
    if asked := PRINT_ONLY_FLAGS & {item.partition("=")[0] for item in arguments.overrides}:
        raise UserError(
            f"{min(asked)} is a recipe's flag, which `padless serve` does not take. See `padless serve "
            "--help`, or pass --print to see the server's command."
        )
    program = (arguments.vllm or "vllm") if arguments.print else find_vllm(arguments.vllm)
    composed = compose_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
    user_flags = UserFlags(vllm_flags)
    addresses, gpus = _serve_addresses(composed, arguments.host, user_flags), visible_gpus()
    commands = _server_commands(composed, program, addresses, gpus, user_flags)
    _suggest_replicas(len(addresses), _count_servers(composed, len(gpus), user_flags))
    if arguments.print:
        print(*commands, sep="\n")
    elif len(commands) > 1:
        _run_supervised(_supervisors(commands, addresses, None), threading.Event().wait)
    else:
        print(commands[0], flush=True)
        try:
            os.execve(program, commands[0].args, os.environ | commands[0].env)
        except OSError as error:
            raise UserError(f"Cannot start {program}: {error.strerror}.") from error


def _serve_addresses(composed: ComposedJobs, host: str | None, user_flags: UserFlags) -> list[Address]:
    """Return the address of each server to start: those that engine.url has for this host, or --port."""
    named = _configured_addresses(composed)
    host = user_flags.get("--host") if "--host" in user_flags else host
    if host is None:
        local = sorted(name for name, _ in named if is_loopback(name))
        host = local[0] if local and local[0] != "localhost" else LOOPBACK
        if not local:
            other = min(name for name, _ in named)
            warn(f"engine.url names {other}, but the server listens on loopback until --host is given.")
    if not host:  # which vLLM takes for every interface
        raise UserError("--host is empty. Give this machine's address.")
    if port := user_flags.number("--port"):
        return [(host, port)]
    names = {host.lower(), "localhost"} if host == LOOPBACK else {host.lower()}
    own = {port for name, port in named if name in names}
    ports = own or {port for _, port in named}
    if None in ports or (len(ports) > 1 and not own):
        raise UserError(
            f"engine.url does not say which port to use on {host}. Choose it with -- --port <port>."
        )
    return [(host, port) for port in sorted(filter(None, ports))]


def launch_with_server(arguments: argparse.Namespace, more_flags: list[str]) -> None:
    """Run `padless launch --vllm-gpus N`: start servers on the last N GPUs, and train on the rest."""
    if PRINT_ONLY_FLAGS & {item.partition("=")[0] for item in arguments.overrides}:
        return launch(arguments)
    if arguments.nnodes != 1:
        raise UserError("--vllm-gpus is for one machine. On several, start each server with `padless serve`.")
    training, serving = split_gpus(visible_gpus(), arguments.vllm_gpus)
    user_flags = UserFlags([*arguments.vllm_flags, *more_flags])
    if taken := [flag for flag in ("--host", "--port", "--uds") if flag in user_flags]:
        raise UserError(f"{taken[0]} cannot be used with --vllm-gpus. Set the port in engine.url instead.")
    program = find_vllm(arguments.vllm)
    composed = compose_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
    arguments.overrides = composed.arguments
    is_dry_run = all(cfg.dry_run for cfg in composed.jobs)
    # Count the servers first, since their GPUs' memory can be read only while those are visible.
    count = 0 if is_dry_run else _count_servers(composed, len(serving), user_flags)
    if training:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(training)
    if is_dry_run:
        return launch(arguments, len(training))

    with ExitStack() as ports:
        addresses = []
        for wanted in _wanted_addresses(composed, count):
            reserved = ports.enter_context(_reserve(*wanted))
            addresses.append(reserved.getsockname()[:2])
            if sys.platform != "linux":  # only there can the server bind a port that is held for it
                reserved.close()
        commands = _server_commands(composed, program, addresses, serving, user_flags)
        _suggest_replicas(len(addresses), count)
        supervisors = _supervisors(commands, addresses, arguments.vllm_log)
        urls = [f"http://{f'[{host}]' if ':' in host else host}:{port}" for host, port in addresses]

        # Pass the URLs in an environment variable. The command line is stored for resuming, and decides the
        # folder of checkpoint.resume=auto, so it must not contain ports that change with each launch.
        os.environ[SERVER_URLS] = " ".join(urls)
        os.environ[SERVER_OPTIONS] = shlex.join(_resume_options(arguments, user_flags))
        _run_supervised(supervisors, partial(launch, arguments, len(training)))


def _server_commands(
    composed: ComposedJobs, program: str, addresses: list[Address], gpus: list[str], user_flags: UserFlags
) -> list[ServerCommand]:
    """Return the command of a server at each address, with an equal share of `gpus`."""
    size, left = divmod(len(gpus), len(addresses))
    if left:
        raise UserError(
            f"engine.url lists {len(addresses)} servers on this machine, which cannot share vLLM's "
            f"{len(gpus)} GPUs equally."
        )
    commands, max_model_len = [], _max_model_len(composed)
    for number, (host, port) in enumerate(addresses):
        command = build_server_command(composed.jobs, max_model_len, program, host, port, size, user_flags)
        own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[number * size :][:size])} if gpus else {}
        commands.append(replace(command, env=own | command.env))
    return commands


def _suggest_replicas(servers: int, replicas: int) -> None:
    if servers < replicas:
        warn(
            f"vLLM's GPUs can hold {replicas} replicas of the model, which need no communication between "
            f"them. To start a server for each, list {replicas} ports in engine.url."
        )


def _count_servers(composed: ComposedJobs, gpus: int, user_flags: UserFlags) -> int:
    return count_servers(composed.jobs, _max_model_len(composed), gpus, user_flags)


def _max_model_len(composed: ComposedJobs) -> int:
    """Return the longest sequence that any of the runs generates, or raise if they generate none."""
    if not composed.generates:
        raise UserError(
            "This recipe generates nothing during training, so there is no vLLM server to start. Run it "
            "without one. To generate from a language model for evaluation only, set eval_only=true."
        )
    model_config = load_config(composed.jobs[0].model)
    return max(max_generation_length(cfg, model_config) for cfg in composed.jobs)


def split_gpus(visible: list[str], count: int) -> tuple[list[str], list[str]]:
    """Return the GPUs for training, and the last `count` GPUs for the servers."""
    if count < 1:
        raise UserError("--vllm-gpus must be at least 1.")
    if not visible and count > 1:
        raise UserError("No GPU is visible. Pass --vllm-gpus 1 to start one server on the CPU.")
    if 0 < len(visible) <= count:
        raise UserError(f"--vllm-gpus {count} leaves none of the {len(visible)} visible GPUs for training.")
    return visible[:-count], visible[-count:]


def _supervisors(
    commands: list[ServerCommand], addresses: list[Address], log_file: Path | None
) -> list[ServerSupervisor]:
    """Print each server's command and log file, and return its supervisor, which stops this process."""
    supervisors, stop_run = [], partial(os.kill, os.getpid(), signal.SIGTERM)
    for number, (command, address) in enumerate(zip(commands, addresses)):
        log = _new_log(log_file, number, command)
        print(f"{command}\nvLLM's log is {printable(str(log))}", flush=True)
        supervisors.append(ServerSupervisor(command, address, log, stop_run))
    return supervisors


def _run_supervised(supervisors: list[ServerSupervisor], run: Callable[[], object]) -> None:
    """Start the servers, call `run`, and stop the servers however it ends."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # until torchrun sets its own
    try:
        for supervisor in supervisors:
            supervisor.start()
        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the wait below is bounded
            signal.signal(number, lambda *_: None)
        with ThreadPoolExecutor(len(supervisors)) as pool:  # together, as each may take seconds
            list(pool.map(ServerSupervisor.close, supervisors))
        if (failures := [item.failure for item in supervisors if item.failure]) and sys.exception():
            raise UserError(failures[0].rstrip()) from None


def _wanted_addresses(composed: ComposedJobs, count: int) -> list[Address]:
    """Return a host and port for each vLLM server: those in engine.url, or else `count` free ones.

    Port 0 stands for any free port.
    """
    named = _configured_addresses(composed)
    if named == {DEFAULT_ADDRESS} and "engine.url" not in map(override_key, composed.arguments):
        return [(LOOPBACK, 0)] * count
    local = [
        (LOOPBACK if host == "localhost" else host, port)
        for host, port in named
        if port and is_loopback(host)
    ]
    if len(local) < len(named):
        raise UserError(
            "--vllm-gpus starts servers on this machine, so engine.url must name only local addresses, like "
            f"http://{LOOPBACK}:8001. Or leave engine.url out."
        )
    return sorted(local)


def _reserve(host: str, port: int) -> socket.socket:
    """Bind a port without listening, so that the system gives it to no one else while vLLM starts."""
    reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))  # an earlier run's may linger
    try:
        reserved.bind((host, port))
    except OSError as error:
        reserved.close()
        raise UserError(
            f"engine.url: cannot start a server at {host}:{port}: {error.strerror}. Leave engine.url out to "
            "get a free port, or leave --vllm-gpus out to use a server that already runs there."
        ) from error
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reserved


def _new_log(given: Path | None, number: int, command: ServerCommand) -> Path:
    """Start the log file of server `number` with its command, and return the file's path."""
    log = given or Path("outputs", "vllm", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}.log")
    log = log.with_stem(f"{log.stem}_{number}") if number else log
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            print(command, file=file)
    except OSError as error:
        raise UserError(
            f"Cannot write vLLM's log {log}: {error.strerror}. Choose another path with --vllm-log."
        ) from error
    return log


def _resume_options(arguments: argparse.Namespace, user_flags: UserFlags) -> list[str]:
    """Return the launcher's vLLM options for the command that resumes this run.

    vLLM's flags go in --vllm-flags and not after `--`, so that overrides can be appended to that command.
    """
    options = {
        "--vllm-gpus": arguments.vllm_gpus,
        "--vllm": arguments.vllm,
        "--vllm-log": arguments.vllm_log,
        "--vllm-flags": shlex.join(user_flags.args),
    }
    return [f"{name}={value}" for name, value in options.items() if value]


def _configured_addresses(composed: ComposedJobs) -> set[tuple[str, int | None]]:
    """Return each host and port in engine.url. An https URL points at a proxy, so its port is None."""
    if not all(cfg.engine.name == "vllm" for cfg in composed.jobs):
        raise UserError("Only engine=vllm uses a server. Set engine=vllm, or remove the engine= override.")
    urls = (urlsplit(url) for cfg in composed.jobs for url in cfg.engine.urls)
    return {(str(url.hostname), url.port if url.scheme == "http" else None) for url in urls}
