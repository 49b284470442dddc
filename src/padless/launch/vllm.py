"""`padless serve`: this process becomes the server."""

import argparse
import os
import shlex
import signal
import socket
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from padless.config.typed import override_key
from padless.engines.vllm.server_command import (
    ServerCommand,
    UserFlags,
    build_server_command,
    find_vllm,
    split_among_servers,
    visible_gpus,
)
from padless.engines.vllm.supervisor import ServerSupervisor
from padless.errors import UserError
from padless.launch.arguments import PRINT_ONLY_FLAGS
from padless.launch.compose import ComposedJobs, compose_for_vllm
from padless.launch.torchrun import SERVER_OPTIONS, SERVER_URLS, launch
from padless.model.loading import load_config
from padless.parallel.loopback import LOOPBACK, is_loopback
from padless.paths import recipe_file
from padless.terminal import printable, warn


def serve(arguments: argparse.Namespace, vllm_flags: list[str]) -> None:
    if asked := PRINT_ONLY_FLAGS & {each.partition("=")[0] for each in arguments.overrides}:
        raise UserError(
            f"{min(asked)} is for the recipe itself. See `padless serve --help`, and its --print."
        )
    program = (arguments.vllm or "vllm") if arguments.print else find_vllm(arguments.vllm)
    command = _command(arguments, program, UserFlags(vllm_flags))
    print(command, flush=True)
    if not arguments.print:
        try:
            os.execve(program, command.words, os.environ | command.variables)
        except OSError as error:
            raise UserError(f"Cannot start {program}: {error.strerror}.") from error


def _command(arguments: argparse.Namespace, program: str, user: UserFlags) -> ServerCommand:
    reading = compose_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
    hosts, ports = map(set, zip(*addresses(reading)))
    if not (port := user.number("--port") or (len(ports) == 1 and ports.pop())):
        raise UserError("engine.url does not give this server one port. Add -- --port <port>.")
    host = user.get("--host") if "--host" in user else arguments.host
    if host is None:
        local = sorted(filter(is_loopback, hosts))
        host = local[0] if local and local[0] != "localhost" else LOOPBACK
        if not local:
            warn(f"engine.url names {min(hosts)}, but the server listens on loopback until --host is given.")
    if not host:  # which vLLM takes for every interface
        raise UserError("--host is empty. Give this machine's address.")
    return build_server_command(reading, program, host, port, len(visible_gpus()), user)


# MERGED: `padless launch --vllm-gpus N`: a run, and servers beside it on some of the machine's GPUs.

DEFAULT_ADDRESS = (LOOPBACK, 8000)  # of engine=vllm


def launch_with_server(arguments: argparse.Namespace, more_flags: list[str]) -> None:
    if PRINT_ONLY_FLAGS & {each.partition("=")[0] for each in arguments.overrides}:
        return launch(arguments)
    if arguments.nnodes != 1:
        raise UserError("--vllm-gpus is for one machine. On several, start each server with `padless serve`.")
    training, serving = split_gpus(visible_gpus(), arguments.vllm_gpus)
    user = UserFlags([*arguments.vllm_flags, *more_flags])
    if taken := [flag for flag in ("--host", "--port", "--uds") if flag in user]:
        raise UserError(f"With --vllm-gpus the server takes no {taken[0]}. engine.url chooses its port.")
    program = find_vllm(arguments.vllm)
    reading = compose_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
    arguments.overrides = reading.arguments
    if training:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(training)
    if all(cfg.dry_run for cfg in reading.jobs):
        return launch(arguments, len(training))

    shares = split_among_servers(serving, load_config(reading.jobs[0].model), user)
    with ExitStack() as ports:
        supervisors, urls = [], []
        for number, (gpus, address) in enumerate(zip(shares, _wanted_addresses(reading, len(shares)))):
            reserved = ports.enter_context(_reserve(*address))
            host, port = reserved.getsockname()[:2]
            if sys.platform != "linux":  # only there can the server bind a port that is held for it
                reserved.close()
            command = build_server_command(reading, program, host, port, len(gpus), user)
            if gpus:
                command = replace(
                    command, variables={"CUDA_VISIBLE_DEVICES": ",".join(gpus)} | command.variables
                )
            log = _new_log(arguments.vllm_log, number, command)
            print(f"{command}\nvLLM's log is {printable(str(log))}", flush=True)
            supervisors.append(
                ServerSupervisor(command, (host, port), log, lambda: os.kill(os.getpid(), signal.SIGTERM))
            )
            urls.append(f"http://{f'[{host}]' if ':' in host else host}:{port}")

        # Not on the command line, which names the folder of checkpoint.resume=auto and is stored.
        os.environ[SERVER_URLS] = " ".join(urls)
        os.environ[SERVER_OPTIONS] = shlex.join(_options(arguments, user))
        _supervised(supervisors, arguments, len(training))


def split_gpus(visible: list[str], count: int) -> tuple[list[str], list[str]]:
    """For training, and for the server."""
    if count < 1:
        raise UserError("--vllm-gpus must be at least 1.")
    if not visible and count > 1:
        raise UserError("No GPU is visible. --vllm-gpus 1 starts a server on the CPU.")
    if 0 < len(visible) <= count:
        raise UserError(f"--vllm-gpus {count} leaves none of the {len(visible)} visible GPUs for training.")
    return visible[:-count], visible[-count:]


def _supervised(supervisors: list[ServerSupervisor], arguments: argparse.Namespace, gpus: int) -> None:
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
        if (failures := [each.failure for each in supervisors if each.failure]) and sys.exception():
            raise UserError(failures[0].rstrip()) from None


def _wanted_addresses(reading: ComposedJobs, count: int) -> list[tuple[str, int]]:
    """Port 0 is any free one."""
    named = addresses(reading)
    if named == {DEFAULT_ADDRESS} and "engine.url" not in map(override_key, reading.arguments):
        return [(LOOPBACK, 0)] * count
    local = [
        (LOOPBACK if host == "localhost" else host, port)
        for host, port in named
        if port and is_loopback(host)
    ]
    if not len(named) == len(local) == count:
        servers = f"{count} servers" if count > 1 else "one server"
        raise UserError(
            f"--vllm-gpus starts {servers} on this machine, which is not what engine.url names. "
            f"Leave engine.url out, or give each one like http://{LOOPBACK}:8001."
        )
    return sorted(local)


def _reserve(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that the system gives the port to no one else while vLLM starts."""
    reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))  # an earlier run's may linger
    try:
        reserved.bind((host, port))
    except OSError as error:
        reserved.close()
        raise UserError(
            f"engine.url: cannot start a server at {host}:{port}: {error.strerror}. "
            "Leave engine.url out for a free port, or --vllm-gpus to use a server that runs there."
        ) from error
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reserved


def _new_log(given: Path | None, number: int, command: ServerCommand) -> Path:
    log = given or Path("outputs", "vllm", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}.log")
    log = log.with_stem(f"{log.stem}_{number}") if number else log
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            print(command, file=file)
    except OSError as error:
        raise UserError(f"Cannot write vLLM's log {log}: {error.strerror}. Pass --vllm-log.") from error
    return log


def _options(arguments: argparse.Namespace, user: UserFlags) -> list[str]:
    """For a command that carries on from this run. Nothing comes last in it, so overrides can be added."""
    options = {"-gpus": arguments.vllm_gpus, "": arguments.vllm, "-log": arguments.vllm_log}
    options["-flags"] = shlex.join(user.words)
    return [f"--vllm{name}={value}" for name, value in options.items() if value]


def addresses(reading: ComposedJobs) -> set[tuple[str, int | None]]:
    """Each host and port in engine.url. An https one has a proxy before the server, whose port it hides."""
    if not all(cfg.engine.name == "vllm" for cfg in reading.jobs):
        raise UserError("A server is of use to engine=vllm only. Leave engine= out, or set that.")
    urls = (urlsplit(url) for cfg in reading.jobs for url in cfg.engine.urls)
    return {(str(url.hostname), url.port if url.scheme == "http" else None) for url in urls}
