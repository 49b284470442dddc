"""`maths.py` in a process of its own: math-verify's alarm cannot stop arithmetic in compiled code."""

from pathlib import Path

from padless.rewards.process import CallFailed, Worker

LIMIT_SECONDS = 15  # math-verify allows itself 5 for each of two parses and the comparison


class Grader:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def match(self, reply: str, answer: str) -> float:
        self._worker = self._worker or Worker(Path(__file__).with_name("maths.py"))
        call = {"reply": reply, "answer": answer}
        try:
            return self._worker.call("math_match", [(call, [])], LIMIT_SECONDS, lambda: False)[0]["result"]
        except CallFailed:
            return 0.0  # a reply such as 5^{5^{5^{5^5}}} is wrong, and no reason to end the run

    def close(self) -> None:
        if self._worker:
            self._worker.close()


GRADER = Grader()  # it keeps no state, so one serves every job
