"""`LossTerm`, a loss function with the rows that it applies to. An update minimises a sum of these."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import UserError
from padless.layout.inputs import check_column
from padless.losses.reduction import Loss


class LossTerm:
    """One more loss for `Learner.update` to add, over its own batch. Its arguments are those of `update`."""

    def __init__(
        self,
        batch: Batch,
        loss: Callable[..., Loss],
        skip: Tensor | None = None,
        *,
        with_entropy: bool = False,
        **columns: Tensor | None,
    ) -> None:
        check_rows(batch, skip)
        self.batch, self.loss, self.with_entropy, self.columns = batch, loss, with_entropy, columns
        self.skip = torch.zeros(len(batch), dtype=torch.bool) if skip is None else skip
        self.tensors = {name: column for name, column in columns.items() if column is not None}
        for name, column in self.tensors.items():
            check_column(name, column, batch)
        if with_entropy and "entropy" in columns:
            raise ValueError(
                "with_entropy=True passes `entropy` to the loss, so rename the tensor `entropy`."
            )

    def compute(self, rows: list[int], outputs: Tensor, entropy: Tensor | None = None) -> Loss:
        """Call the loss on these n rows of the batch, given the model's `[n, R]` outputs for them."""
        index, device = torch.tensor(rows, dtype=torch.long), outputs.device
        if (is_skipped := self.skip[index]).any():  # such rows run only for the sake of a router loss
            index, kept = index[~is_skipped], ~is_skipped.to(device)
            outputs, entropy = outputs[kept], None if entropy is None else entropy[kept]
        selected = {
            name: column[index].to(device, non_blocking=True) for name, column in self.tensors.items()
        }
        if entropy is not None:
            selected["entropy"] = entropy
        return _validate_loss(self.loss(outputs, **self.columns | selected))


def join_terms(terms: Sequence[LossTerm]) -> tuple[Batch, Tensor]:
    """Return one batch with the sequences of all terms, in order, and its `skip`, to plan them together.

    A preference pair becomes one row, which keeps it together. Examples with the same prompt become one
    group, which keeps them on one rank where the balance allows it.
    """
    if len(terms) == 1:
        return terms[0].batch, terms[0].skip
    sizes, groups, skips = [], [], []
    group_by_prompt: dict[bytes, int] = {}
    for term in terms:
        batch, step = term.batch, 2 if term.batch.paired else 1
        ends = list(accumulate(batch.sizes, initial=0))[::step]
        for start, stop in pairwise(ends):
            prompts = (seq.tokens[: seq.prompt_length].tobytes() for seq in batch.sequences[start:stop])
            groups.append(group_by_prompt.setdefault(next(prompts, b""), len(group_by_prompt)))
            sizes.append(stop - start)
        skips.append(term.skip[::step])
    sequences = tuple(sequence for term in terms for sequence in term.batch.sequences)
    width = max(term.batch.width * (1 + term.batch.paired) for term in terms)
    longest = max(term.batch.longest for term in terms)
    return Batch(sequences, tuple(sizes), tuple(groups), width, longest), torch.cat(skips)


def check_rows(batch: Batch, skip: Tensor | None) -> None:
    """Raise unless the batch has response tokens, and `skip` fits it."""
    if batch.sequences and not any(seq.replies or seq.response_length for seq in batch.sequences):
        raise UserError(
            "This batch holds only prompts, so it has no token to score or to train on. Under "
            'reads="prompts", examples carry no reply. Use the batch of `run.rollout(step)`, or '
            "`run.reply_batch(examples)` for the replies in the data."
        )
    if skip is not None and (
        skip.shape != (len(batch),) or (batch.paired and (skip[0::2] != skip[1::2]).any())
    ):
        raise ValueError(
            f"`skip` must have shape [{len(batch)}], and be equal for both rows of each preference pair."
        )


def _validate_loss(result: object) -> Loss:
    """Return what a loss function returned, or raise unless that is a `Loss` with a scalar tensor."""
    if isinstance(result, Loss) and isinstance(result.total, Tensor) and result.total.numel() == 1:
        return result
    total = result.total if isinstance(result, Loss) else result
    found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
    found = f"Loss({found})" if isinstance(result, Loss) else found
    raise UserError(
        f"A loss must return Loss(a scalar tensor), such as Loss((weights * x).sum()), not {found}."
    )
