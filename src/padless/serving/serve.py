"""`padless serve`: this process becomes the server."""

import argparse
import os

from padless.errors import UserError
from padless.launch.reading import ONLY_PRINTING, read_for_vllm
from padless.launch.torchrun import LOOPBACK, is_loopback
from padless.paths import recipe_file
from padless.serving.command import Command, addresses, find_vllm, server_command
from padless.serving.flags import UserFlags
from padless.serving.gpus import visible_gpus
from padless.terminal import warn


def serve(arguments: argparse.Namespace, vllm_flags: list[str]) -> None:
    if asked := ONLY_PRINTING & {each.partition("=")[0] for each in arguments.overrides}:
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


def _command(arguments: argparse.Namespace, program: str, user: UserFlags) -> Command:
    reading = read_for_vllm(recipe_file(arguments.recipe), arguments.overrides)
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
    return server_command(reading, program, host, port, len(visible_gpus()), user)
