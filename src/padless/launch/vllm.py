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
    find_vllm,
    split_among_servers,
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

DEFAULT_ADDRESS = (LOOPBACK, 8000)  # the default of engine.url
RESTARTS = 3
POLL_SECONDS = 0.1
LINES_SHOWN = 30  # from the end of the log of a server that failed
SECONDS_TO_EXIT = 15  # between SIGTERM and SIGKILL


class ServerSupervisor:
    """Runs one vLLM server from a background thread, and restarts it up to `RESTARTS` times.

    It calls `stop_run` if the server never becomes healthy, or dies too often.
    """

    def __init__(
        self, command: ServerCommand, address: tuple[str, int], log: Path, stop_run: Callable[[], None]
    ):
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
    """Run `padless serve`: print the `vllm serve` command for a recipe, and replace this process with it."""
    if asked := PRINT_ONLY_FLAGS & {item.partition("=")[0] for item in arguments.overrides}:
        raise UserError(
            f"{min(asked)} is a recipe's flag, which `padless serve` does not take. See `padless serve "
            "--help`, or pass --print to see the server's command."
        )
    program = (arguments.vllm or "vllm") if arguments.print else find_vllm(arguments.vllm)
    command = _serve_command(arguments, program, UserFlags(vllm_flags))
    print(command, flush=True)
    if not arguments.print:
        try:
            os.execve(program, command.args, os.environ | command.env)
        except OSError as error:
            raise UserError(f"Cannot start {program}: {error.strerror}.") from error


def _serve_command(arguments: argparse.Namespace, program: str, user_flags: UserFlags) -> ServerCommand:
    """Return the command for a server at the address in engine.url, or at --host and --port."""
    composed = compose_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
    hosts, ports = map(set, zip(*_configured_addresses(composed)))
    port = user_flags.number("--port")
    if not port and len(ports) == 1:
        port = ports.pop()
    if not port:
        raise UserError(
            "engine.url must name exactly one port. Or choose the server's with -- --port <port>."
        )
    host = user_flags.get("--host") if "--host" in user_flags else arguments.host
    if host is None:
        local = sorted(filter(is_loopback, hosts))
        host = local[0] if local and local[0] != "localhost" else LOOPBACK
        if not local:
            warn(f"engine.url names {min(hosts)}, but the server listens on loopback until --host is given.")
    if not host:  # which vLLM takes for every interface
        raise UserError("--host is empty. Give this machine's address.")
    return _server_command(composed, program, host, port, len(visible_gpus()), user_flags)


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
    if training:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(training)
    if all(cfg.dry_run for cfg in composed.jobs):
        return launch(arguments, len(training))

    gpus_by_server = split_among_servers(serving, load_config(composed.jobs[0].model), user_flags)
    addresses = _wanted_addresses(composed, len(gpus_by_server))
    with ExitStack() as ports:
        supervisors, urls = [], []
        for number, (gpus, address) in enumerate(zip(gpus_by_server, addresses)):
            reserved = ports.enter_context(_reserve(*address))
            host, port = reserved.getsockname()[:2]
            if sys.platform != "linux":  # only there can the server bind a port that is held for it
                reserved.close()
            command = _server_command(composed, program, host, port, len(gpus), user_flags)
            if gpus:
                command = replace(command, env={"CUDA_VISIBLE_DEVICES": ",".join(gpus)} | command.env)
            log = _new_log(arguments.vllm_log, number, command)
            print(f"{command}\nvLLM's log is {printable(str(log))}", flush=True)
            stop_run = partial(os.kill, os.getpid(), signal.SIGTERM)
            supervisors.append(ServerSupervisor(command, (host, port), log, stop_run))
            urls.append(f"http://{f'[{host}]' if ':' in host else host}:{port}")

        # Pass the URLs in an environment variable. The command line is stored for resuming, and decides the
        # folder of checkpoint.resume=auto, so it must not contain ports that change with each launch.
        os.environ[SERVER_URLS] = " ".join(urls)
        os.environ[SERVER_OPTIONS] = shlex.join(_resume_options(arguments, user_flags))
        _launch_supervised(supervisors, arguments, len(training))


def _server_command(
    composed: ComposedJobs, program: str, host: str, port: int, gpus: int, user_flags: UserFlags
) -> ServerCommand:
    if not composed.generates:
        raise UserError(
            "This recipe generates nothing during training, so there is no vLLM server to start. Run it "
            "without one. To generate from a language model for evaluation only, set eval_only=true."
        )
    model_config = load_config(composed.jobs[0].model)
    max_model_len = max(max_generation_length(cfg, model_config) for cfg in composed.jobs)
    return build_server_command(composed.jobs, max_model_len, program, host, port, gpus, user_flags)


def split_gpus(visible: list[str], count: int) -> tuple[list[str], list[str]]:
    """Return the GPUs for training, and the last `count` GPUs for the servers."""
    if count < 1:
        raise UserError("--vllm-gpus must be at least 1.")
    if not visible and count > 1:
        raise UserError("No GPU is visible. Pass --vllm-gpus 1 to start one server on the CPU.")
    if 0 < len(visible) <= count:
        raise UserError(f"--vllm-gpus {count} leaves none of the {len(visible)} visible GPUs for training.")
    return visible[:-count], visible[-count:]


def _launch_supervised(supervisors: list[ServerSupervisor], arguments: argparse.Namespace, gpus: int) -> None:
    """Start the servers, launch the run, and stop the servers however the run ends."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # until torchrun sets its own
    try:
        for supervisor in supervisors:
            supervisor.start()
        launch(arguments, gpus)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the wait below is bounded
            signal.signal(number, lambda *_: None)
        for supervisor in supervisors:
            supervisor.close()
        if (failures := [item.failure for item in supervisors if item.failure]) and sys.exception():
            raise UserError(failures[0].rstrip()) from None


def _wanted_addresses(composed: ComposedJobs, count: int) -> list[tuple[str, int]]:
    """Return a host and port for each of `count` vLLM servers: those in engine.url, or else free ones.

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
    if not len(named) == len(local) == count:
        servers = f"{count} servers" if count > 1 else "one server"
        raise UserError(
            f"--vllm-gpus starts {servers} on this machine, so engine.url must name exactly that many local "
            f"addresses, like http://{LOOPBACK}:8001. Or leave engine.url out."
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
