"""`maths.py` in a process of its own: math-verify's alarm cannot stop arithmetic in compiled code."""

from pathlib import Path

from padless.rewards.functions import Functions
from padless.worker.client import CallFailed
from padless.worker.protocol import Call

LIMIT_SECONDS = 15  # math-verify allows itself 5 for each of two parses and the comparison


class Grader:
    def __init__(self) -> None:
        self._maths: Functions | None = None

    def match(self, reply: str, answer: str) -> float:
        self._maths = self._maths or Functions(Path(__file__).with_name("maths.py"))
        call = Call({"reply": reply, "answer": answer}, [])
        try:
            return self._maths.call("math_match", [call], LIMIT_SECONDS, lambda: False)[0]["result"]
        except CallFailed:
            return 0.0  # a reply such as 5^{5^{5^{5^5}}} is wrong, and no reason to end the run

    def close(self) -> None:
        if self._maths:
            self._maths.close()


GRADER = Grader()  # it keeps no state, so one serves every job
