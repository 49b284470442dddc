"""Drives an engine as episodes do."""

from collections import deque

import numpy as np

from padless.engines.interface import Request, Workload, derive_seed

SYSTEM = list(range(40, 51))


def play(engine, episodes=6, turns=3):
    """Run episodes whose requests differ in limit and temperature, and arrive while others are running.

    Every third episode has the end of its history rewritten. Returns the requests, by episode and turn.
    """
    requests, arriving = {}, deque()

    def ask(episode, turn, prompt):
        limit, temperature = 4 + 3 * ((episode + turn) % 4), (1.0, 0.7, 0.0)[turn % 3]
        request = Request(np.array(prompt, dtype=np.int32), derive_seed(episode, turn), limit, temperature)
        requests[request] = episode, turn
        arriving.append(request)

    for episode in range(episodes):
        ask(episode, 0, [*SYSTEM, *[60 + episode % 2] * 6])
    with engine.session(Workload(episodes, len(SYSTEM) + 6 + turns * 18)):
        while arriving or engine.has_unfinished_requests:
            for _ in range(min(2, len(arriving))):
                engine.add_request(arriving.popleft())
            for request in engine.step():
                episode, turn = requests[request]
                history = [*request.prompt, *request.ids]
                if turn + 1 < turns:
                    ask(
                        episode,
                        turn + 1,
                        [*history[: None if episode % 3 else -5], *range(70, 71 + episode % 5)],
                    )
    return sorted(requests, key=requests.get)
