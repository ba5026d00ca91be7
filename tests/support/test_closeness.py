"""The measure by which most tests judge a result must itself be able to fail."""

import numpy as np
import pytest

from support.closeness import assert_all_close

X = np.float32([1e-6, 1, 2, 3, 4])


def judge(function, change, x=X):
    def on_cpu(x):
        return [function(x)]

    assert_all_close([(function(x) + change).astype(x.dtype)], on_cpu(x), on_cpu=on_cpu, arguments=[x])


@pytest.mark.parametrize("change", [[1e-6, 0, 0, 0, 0], [0, 0, 0, 0, 2e-3], [0, np.nan, 0, 0, 0], [0, np.inf, 0, 0, 0]])
def test_one_wrong_element_fails_however_small_it_is(change):
    judge(np.sin, 0)
    with pytest.raises(AssertionError, match="1 of 5 differ"):
        judge(lambda x: 2 * x, change)


def test_only_the_element_that_cancels_gets_room():
    def differences(x):
        return np.float32([x[1] + x[2] - x[3], x[0], *x[1:]])

    judge(differences, [1e-6, 0, 0, 0, 0, 0])
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        judge(differences, [0, 1e-6, 0, 0, 0, 0])


def test_many_zeros_get_no_room_and_take_none_from_the_element_that_cancels():
    def mostly_zeros(x):
        return np.float32([x[1] + x[2] - x[3], *x[1:], *[0] * 9])

    judge(mostly_zeros, 1e-6 * np.eye(14)[0])
    with pytest.raises(AssertionError, match=r"at \(13,\)"):
        judge(mostly_zeros, 1e-20 * np.eye(14)[13])


def test_a_jump_is_not_rounding():
    with pytest.raises(AssertionError):
        judge(np.floor, [0, 0, -1, 0, 0])


def test_an_infinity_gives_no_room():
    with pytest.raises(AssertionError):
        assert_all_close([np.float32([1, 1])], [np.float32([1, np.inf])])
