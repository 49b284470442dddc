"""Trains on a `verifiers` environment. It needs `pip install verifiers uv`.

    padless grpo env=agent env.path=examples/verifiers_env.py env.concurrency=16

To use another environment, install it and change CONFIG, which is what `vf-eval` takes under `--env`.
"""

import os
from uuid import uuid4

import verifiers.v1 as vf

CONFIG = {
    "taskset": {"id": "reverse_words"},
    # Without a runtime, verifiers would run the agent in Prime Intellect's cloud.
    "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}},
}
ENV = vf.load_environment(vf.resolve_env_config(CONFIG))
TASKS = list(ENV.taskset.take(10_000))


async def run(base_url, api_key, model, seed):
    variable = f"API_KEY_{uuid4().hex}"  # verifiers reads keys from the environment, which episodes share
    os.environ[variable] = api_key
    try:
        client = vf.EvalClientConfig(base_url=base_url, api_key_var=variable)
        episode = await ENV.run_episode(TASKS[seed % len(TASKS)], vf.ModelContext(model, client))
    finally:
        del os.environ[variable]
    if not episode.ok:
        errors = episode.errors + [error for trace in episode.traces for error in trace.errors]
        raise RuntimeError(errors[-1].message)
    return episode.traces[0].reward
