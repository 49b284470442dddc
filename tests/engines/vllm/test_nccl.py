"""`engine.transfer=nccl`: the protocol, over gloo. NCCL itself needs GPUs."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from padless.config import EngineConfig
from padless.engines import background
from padless.engines.vllm import engine, nccl, nccl_version, weight_sync
from padless.engines.vllm.nccl_version import NcclLibrary
from padless.errors import UserError
from tests.engines.vllm.plain_client import PlainClient
from tests.engines.vllm.stand_in.server import StandIn
from tests.engines.vllm.stand_in.transfer import NcclOverGloo, TransferRoutes
from tests.engines.vllm.trainer import EXAMPLES, connected

MIDWAY = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(autouse=True)
def groups(monkeypatch):
    """Run the NCCL protocol over gloo, and yield the trainer's groups in the order of their creation."""
    made = []

    class Recorded(NcclOverGloo):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Recorded, raising=False)
    monkeypatch.setattr(nccl_version, "find_nccl", lambda: None)
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 40_000)
    monkeypatch.setattr(background, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(weight_sync, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(engine, "RETRY_SECONDS", 0.01)
    yield made
    assert not any(group.timed_out for group in made), "a failed request should abort the group"


@pytest.fixture
def start_server(model_folder, groups):
    servers = []

    def start(**options):
        servers.append(StandIn(model_folder, **{"weight_transfer": True} | options).__enter__())
        return servers[-1]

    yield start
    for server in servers:
        server.engine.group = None  # which ends the broadcasts that gloo cannot abort
        server.__exit__()


@pytest.fixture
def run_on(model_folder, tmp_path):
    return lambda *servers, **settings: connected(
        [server.url for server in servers], model_folder, tmp_path, transfer="nccl", **settings
    )


def once(moment, action):
    def hook(now):
        if now == moment and not hook.fired:
            hook.fired = True
            return action

    hook.fired = False
    return hook


def test_weights_are_gathered_once_and_sent_to_both_servers_before_training_continues(
    start_server, run_on, groups, monkeypatch
):
    servers, gathers, stream = (
        [start_server(), start_server(data_parallel_size=2)],
        [],
        nccl.stream_weights,
    )
    monkeypatch.setattr(nccl, "SECONDS_FOR_OTHERS", 60)
    monkeypatch.setattr(nccl, "stream_weights", lambda *args: gathers.append(1) or stream(*args))
    with run_on(*servers) as client:
        assert client.engine.transfer == "weights go over NCCL"
        client.train()
        collect = client.generator.start(EXAMPLES, (0,))
        assert [len(server.sent_to("/finish_weight_update")) for server in servers] == [3, 3]
        client.assert_on_policy(collect())
    assert len(gathers) == 3  # perturbed, as they were, trained
    assert sorted(group.size for group in groups) == [2, 3] and all(group.aborted for group in groups)
    for server in servers:
        assert len(server.sent_to("/update_weights")) > 3 and not server.sent_to("/collective_rpc")
        assert any(body.get("stream") for body in server.sent_to("/v1/completions"))


def test_merged_lora_weights_reach_a_server_left_in_an_unfinished_weight_update(start_server, run_on):
    server = start_server()
    PlainClient(server.url).post("/start_weight_update")
    with run_on(server, rank=4) as client:
        client.train()
        client.assert_on_policy(client.generate())
    assert not server.sent_to("/v1/load_lora_adapter")


def test_time_spent_training_does_not_count_towards_a_restarted_servers_timeout(
    start_server, run_on, groups, monkeypatch
):
    server, monotonic = start_server(), time.monotonic

    def restart_while_training():
        restart = once(True, "restart")
        server.before_completion = lambda body: restart(body.get("stream"))
        collect = client.generator.start(EXAMPLES, (0,))
        while server.engine.awake.is_set():  # until it is paused for the weights
            time.sleep(0.01)
        return collect

    with run_on(server) as client:
        client.assert_on_policy(restart_while_training()())
        collect = restart_while_training()
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
        time.sleep(0.1)  # for all that watch the time to see it
        client.train()
        client.assert_on_policy(collect())
    assert len(groups) == 3


def test_a_transfer_to_a_server_that_dies_is_retried_without_disturbing_the_other_server(
    start_server, run_on, groups
):
    dying, other = start_server(), start_server()
    with run_on(dying, other) as client:
        dying.before_transfer = once(MIDWAY, "restart")
        client.train()
        client.assert_on_policy(client.generate())
        assert len(groups) == 3
        dying.engine.group = None  # as after a restart that no request met
        client.train()
        client.assert_on_policy(client.generate())
    assert len(groups) == 4 and len(other.sent_to("/start_weight_update")) == 4


def test_a_server_that_dies_for_good_stops_the_run(start_server, run_on, monkeypatch):
    server, left, stream = start_server(), [], nccl.stream_weights
    monkeypatch.setattr(nccl, "stream_weights", lambda *args: left.append(stream(*args)) or left[-1])
    with run_on(server) as client:
        client.engine._syncers[0].server.timeout = 0.2
        server.before_transfer = once(MIDWAY, "kill")
        client.train()
        with pytest.raises(UserError, match="has not served this run"):
            client.generate()
    assert not list(left[-1]), "the other ranks would be left in a gather"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"weight_transfer": False}, "not configured.*needs the --weight-transfer-config"),
        (
            {"before_transfer": lambda moment: 500 if moment == MIDWAY else None},
            "asked for this error.*Its log",
        ),
        ({"ignores_reloads": True}, "did not change with"),
    ],
)
def test_a_server_that_fails_a_transfer_is_refused_with_advice_that_fits(
    start_server, run_on, options, reason
):
    with (
        pytest.raises(UserError, match=reason),
        run_on(start_server(**options)),
    ):
        pass


@pytest.mark.parametrize("call", ["eager_connect_single_device", "allreduce", "broadcast"])
def test_an_nccl_call_that_never_returns_ends_the_run_even_if_abort_hangs_too(
    start_server, run_on, monkeypatch, call
):
    """The server answers every request, so only the trainer's own time limit ends the wait."""
    server, over = start_server(), threading.Event()

    def hang(group, *_):
        group.store.set("0", group.unique_id)
        over.wait()

    async def succeed(*_):
        return {}

    with run_on(server) as client:
        (connection,) = client.engine._broadcaster._connections.values()
        if call != "broadcast":
            connection.close()
            monkeypatch.setattr(
                NcclOverGloo, "eager_connect_single_device", lambda group, _: group.store.set("0", "")
            )
        connection._seconds = client.engine._syncers[0].server.timeout = 0.3
        for name in (call, "abort"):
            monkeypatch.setattr(NcclOverGloo, name, hang)
        for name in ("init", "update"):
            monkeypatch.setattr(TransferRoutes, name, succeed)
        client.train()
        with pytest.raises(UserError, match="has not served this run"):
            client.generate()
    over.set()


def test_a_server_with_another_nccl_version_is_refused_before_a_group_is_opened(
    start_server, run_on, groups, monkeypatch
):
    monkeypatch.setattr(nccl_version, "find_nccl", lambda: NcclLibrary("/lib/libnccl.so.2", (2, 29, 7)))
    server = start_server(pip_packages="numpy==2.3.5\nnvidia-nccl-cu13==2.30.7\ntorch==2.14.0")
    advice = r"has NCCL 2\.30\.7 and this run has 2\.29\.7.*VLLM_NCCL_SO_PATH=/lib/libnccl\.so\.2"
    with pytest.raises(UserError, match=advice), run_on(server):
        pass
    assert not groups
    info = {"vllm_env": {"VLLM_NCCL_SO_PATH": "/lib/libnccl.so.2"}}
    nccl_version.require_same_nccl("", info | {"system_env": {"pip_packages": server.pip_packages}})
    server.pip_packages = "nvidia-nccl-cu13==2.29.7"
    with run_on(server):
        assert groups


def test_the_version_is_that_of_the_loaded_library_and_must_be_one_that_vllm_loads(tmp_path, monkeypatch):
    library, source = tmp_path / "libnccl.so.2", b"int ncclGetVersion(int *code) { *code = 22809; return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, check=True)
    program = f"import ctypes, {nccl_version.__name__} as m; ctypes.CDLL('{library}'); print(*m.find_nccl())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{library} (2, 28, 9)\n"
    monkeypatch.setattr(nccl_version, "find_nccl", lambda: NcclLibrary(str(library), (2, 28, 9)))
    with pytest.raises(UserError, match=r"needs NCCL 2\.29\.7 or later.*loaded 2\.28\.9"):
        nccl.prepare_nccl(torch.device("cuda"), ["http://localhost:8000"])


def test_nccl_transfer_is_refused_on_a_cpu_and_together_with_engine_folder(lab, stand_in, tmp_path):
    settings = "engine=vllm", f"engine.url={stand_in.url}", "engine.transfer=nccl"
    assert "needs GPUs" in lab.run("grpo", tmp_path / "run", *settings, fails=True).stderr
    with pytest.raises(UserError, match=r"takes no engine\.folder"):
        EngineConfig("vllm", stand_in.url, transfer="nccl", folder="weights").check()


def test_nccl_uses_loopback_only_if_all_servers_are_local(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setenv(nccl.INTERFACE, "eth0")
    nccl.prepare_nccl(torch.device("cuda"), ["http://node1:8000"])
    assert os.environ[nccl.INTERFACE] == "eth0"
    nccl.prepare_nccl(torch.device("cuda"), ["http://localhost:8000"])
    assert os.environ[nccl.INTERFACE].startswith("=lo")
    with pytest.raises(UserError, match="cannot join"):
        nccl.prepare_nccl(torch.device("cuda"), ["http://node1:8000"])
