"""A recipe in a process of its own, forked from a server that has imported the libraries already.

Importing them takes several times as long as a tiny run. `preload.py` is what the server does.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from torch.distributed import TCPStore

# torchrun's flags, as variables. Ranks that are forked too skip Python's own start and exit.
FORK_RANKS = {"PET_RUN_PATH": "1", "PET_START_METHOD": "fork"}
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.recipes.preload", __name__])


def main(arguments, cwd, environment, outputs):
    assert "tests.recipes.preload" in sys.modules, "the server hides an ImportError: import it by hand to see"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as from a terminal, even if the tests run under nohup
    if environment.get("PET_START_METHOD") == "fork":
        # A forked rank would inherit torchrun's handler, which raises. A real rank starts with none.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))  # as `python <script>` does
        runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """The part of `subprocess.Popen` that the tests use, for `python <script>` or `python -m <module>`."""

    def __init__(self, command, cwd, **variables):
        self.args, self.folder = command, tempfile.TemporaryDirectory()
        self.outputs = [Path(self.folder.name, name) for name in ("stdout", "stderr")]
        for path in self.outputs:
            path.touch()
        self.process = context.Process(
            target=main, args=(command[1:], cwd, os.environ | variables, self.outputs)
        )
        with chdir(Path(__file__).parents[2]):  # the first starts the server, which imports from there
            self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def communicate(self, timeout=None):
        self.process.join(timeout)
        assert self.returncode is not None, "the run did not end"
        with self.folder:
            return [path.read_text() for path in self.outputs]


def forked_launch(command, cwd, fork_ranks=False, **variables):
    """Run a `launch.sh` command as a forked `padless launch`. With `fork_ranks`, torchrun forks too."""
    if fork_ranks:
        variables |= FORK_RANKS
    return Forked([sys.executable, "-m", "padless", "launch", *map(str, command[1:])], cwd, **variables)


class ForkedRanks:
    """Ranks with the environment that torchrun gives them, for tests that are not about the launcher."""

    def __init__(self, command, cwd, count, machines=1):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self.store = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        common = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        common |= {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count // machines),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        self.args = command
        self.ranks = [
            Forked(command, cwd, RANK=str(n), LOCAL_RANK=str(n % (count // machines)), **common)
            for n in range(count)
        ]

    @property
    def returncode(self):
        return max((rank.returncode for rank in self.ranks), key=abs)

    def poll(self):
        return None if any(rank.poll() is None for rank in self.ranks) else self.returncode

    def kill(self):
        for rank in self.ranks:
            rank.kill()

    def communicate(self, timeout=None):
        return ["".join(texts) for texts in zip(*(rank.communicate(timeout) for rank in self.ranks))]
