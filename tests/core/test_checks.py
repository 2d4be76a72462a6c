"""The checks that the arguments of many classes share."""

import numpy as np
import pytest

import batchkit as bk


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("shuffle", lambda flag: bk.ByLength([1], batch_size=1, shuffle=flag)),
        ("shuffle", lambda flag: bk.sources.Mix([[1]], [1], shuffle=flag)),
        ("shuffle", lambda flag: bk.sources.Streams([[1]], shuffle=flag)),
        ("shift", lambda flag: bk.sources.Tokens([[1, 2, 3]], 2, shift=flag)),
        pytest.param(
            "channels_first",
            lambda flag: bk.images.Decode("image", channels_first=flag),
            marks=pytest.mark.main_env,
        ),
    ],
)
def test_text_is_not_taken_for_true(name, make):
    make(np.True_)
    with pytest.raises(TypeError, match=f"{name} must be True or False, not 'no'"):
        make("no")
