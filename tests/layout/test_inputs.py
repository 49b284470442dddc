"""Each layout feeds the model the right tokens, and its outputs return to the right columns."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from padless.batch import Batch
from padless.layout.inputs import Layout, restore_rows
from padless.layout.microbatch import LAYOUTS
from tests.building import awkward_batch, sequence
from tests.layout.strategies import batches


@settings(max_examples=200, derandomize=True, deadline=None)
@given(batches(), st.sampled_from(LAYOUTS), st.booleans(), st.data())
def test_building_model_inputs_and_restoring_rows_round_trips_each_response(batch, name, pad_left, data):
    rows = data.draw(st.lists(st.sampled_from(range(len(batch))), min_size=1, unique=True))
    microbatch = batch.select(rows)
    inputs = Layout(name, 0, pad_left)(microbatch)

    def column(per_prediction):
        return restore_rows(per_prediction[inputs.output_index] + 1, batch, rows)[1].tolist()

    targets, positions = column(inputs.targets), column(inputs.position_ids.flatten()[inputs.logit_positions])
    previous = column(inputs.input_ids.flatten()[inputs.logit_positions])
    for row, member in enumerate(microbatch.sequences):
        pads, start = [0] * (batch.width - len(member.response)), member.prompt_length
        assert targets[row] == pads + (member.response + 1).tolist()
        assert previous[row] == pads + (member.tokens[start - 1 : -1] + 1).tolist()
        assert positions[row] == pads + list(range(start, len(member.tokens)))
    if name == "per_microbatch":
        assert inputs.input_ids.shape == (
            len(rows),
            max(len(member.tokens) for member in microbatch.sequences),
        )
    if name == "global":
        assert inputs.input_ids.shape == (len(rows), max(len(member.tokens) for member in batch.sequences))
    for segment, member in zip(inputs.segments or (), microbatch.sequences):
        assert inputs.input_ids[0, segment.positions].tolist() == member.tokens.tolist()


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_eos_token_with_the_pad_tokens_id_is_still_trained_on(name):
    inputs = Layout(name, pad_id=0)(Batch.of([[sequence([9], [5, 6, 0])], [sequence([8] * 6, [7])]]))
    assert inputs.targets[inputs.output_index].tolist() == [5, 6, 0, 7]


def test_a_loss_mask_does_not_change_the_response_lengths():
    masks = ([0, 0, 1], [1, 0, 1], [0, 0, 0])
    batch = Batch.of([[sequence([1], [2, 3, 4], mask) for mask in masks], [sequence([1], [2] * 4)]])
    assert batch.response_lengths.tolist() == [3, 3, 3, 4]
    assert batch.loss_mask.int().tolist() == [*([0, *mask] for mask in masks), [1] * 4]


def test_a_response_tokens_output_comes_from_the_position_before_it():
    batch = Batch.of([[sequence([7, 8, 9], [5, 6])]])
    inputs = Layout("packed")(batch)
    assert restore_rows(inputs.position_ids[0, inputs.logit_positions], batch, [0])[1].tolist() == [[2, 3]]


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_empty_microbatch_raises(name):
    empty = awkward_batch().select([])
    with pytest.raises(ValueError, match="no sequences"):
        Layout(name)(empty)
    with pytest.raises(ValueError, match="is empty"):
        restore_rows(torch.zeros(0), empty, [])


def test_restore_rows_raises_on_outputs_that_are_not_1d():
    with pytest.raises(ValueError, match=r"one output per response token, so shape \(2,\), not \(1, 2\)"):
        restore_rows(torch.zeros(1, 2), Batch.of([[sequence([1], [2, 3])]]), [0])
