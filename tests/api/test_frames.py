"""A DataFrame that Arrow cannot hold."""

import pandas as pd
import pytest

from padless.api.data import data_settings
from padless.errors import UserError


@pytest.mark.parametrize(
    "values", [["seven", 7], [7, "seven"], [[1], "a"], [{"a": 1}, {"a": "b"}], [2**70, 1]]
)
def test_the_column_is_named(values):
    with pytest.raises(UserError, match="The column answer of eval_dataset cannot be stored as one type"):
        data_settings(None, pd.DataFrame({"prompt": ["a", "b"], "answer": values}), set())


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(UserError, match="two columns called prompt"):
        data_settings(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), None, set())
