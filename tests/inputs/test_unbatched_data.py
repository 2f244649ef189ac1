"""A dataset whose items are single values has no rows to deal."""

import numpy as np
import pytest
from tools import mirrored


@pytest.mark.parametrize(
    ("item", "error"),
    [(1, ValueError), (1.5, ValueError), (np.float32(1), ValueError), ("text", TypeError)],
)
def test_a_number_has_the_wrong_shape_and_a_string_the_wrong_type(item, error):
    with pytest.raises(error, match="is a scalar"):
        list(mirrored(2).distribute_dataset([item]))
