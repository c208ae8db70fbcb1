"""The public functions are entered natively, and still pass for Python's own."""

import copy
import inspect
import pickle
import pydoc
import weakref

import numpy as np
import pytest

import poolkit as pk


def test_they_pickle_copy_and_describe_themselves_as_functions_do():
    for _ in range(2):
        assert pickle.loads(pickle.dumps(pk.gather)) is copy.deepcopy(pk.gather) is weakref.ref(pk.gather)()
        assert list(inspect.signature(pk.gather).parameters)[:3] == ["table", "ids", "axis"]
        assert inspect.getfullargspec(pk.gather).args[:2] == ["table", "ids"]
        assert "The rows `table[ids]`." in pydoc.render_doc(pk.gather)
        assert repr(pk.gather).startswith("<function gather at")
        pk.gather(np.ones(2), np.arange(2))


def test_one_becomes_a_method_of_a_class_that_holds_it():
    class Series(list):
        peaks = pk.max_pool

    assert Series([1, 3, 2, 0]).peaks(2).tolist() == Series.peaks([1, 3, 2, 0], 2).tolist() == [3, 2]


def test_keywords_keep_their_meaning_in_any_form():
    x, stride = np.arange(6.0), "".join(["str", "ide"])  # a name that is not interned
    for _ in range(3):
        assert pk.max_pool(x, 2, stride=3).tolist() == pk.max_pool(x, 2, **{stride: 3}).tolist() == [1, 4]
        assert pk.max_pool(x, 2, dilation=3, stride=2).tolist() == [3, 5]
        assert pk.max_pool(x, 2, stride=3, dilation=2).tolist() == [2, 5]
        with pytest.raises(ValueError, match="window"):
            pk.max_pool(x)
        with pytest.raises(TypeError, match="self"):
            pk.max_pool(x, 2, self=1)


def test_a_call_too_long_for_a_key_still_runs():
    x, post = np.float32([1, 2]), [pk.post.linear(1, 0.5)] * 32
    assert [pk.max_pool(x, 2, post=post).item() for _ in range(3)] == [18] * 3
