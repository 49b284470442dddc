"""A small `verifiers` taskset, for `verifiers_env.py`: write a word backwards."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["ReverseWords"]
WORDS = ["stone", "river", "planet", "garden", "window", "silver", "basket", "candle"]


class WordData(vf.TaskData):
    answer: str


class WordTask(vf.Task[WordData]):
    @vf.reward()
    async def similarity(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()


class ReverseWords(vf.Taskset[WordTask, vf.TasksetConfig]):
    def load(self) -> list[WordTask]:
        rows = [WordData(prompt=f"Write {word} backwards.", answer=word[::-1]) for word in WORDS]
        return [WordTask(row, self.config.task) for row in rows]
