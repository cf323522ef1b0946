import pytest

from tests.amp.fuse import spellings
from tests.amp.fuse.checks import assert_like_float32, fusions


@pytest.mark.parametrize("name", spellings.ATTENTIONS)
def test_attention_is_fused_and_right(name):
    build, detail = spellings.ATTENTIONS[name]
    fn, args = build()
    assert [f[2:5] for f in fusions(fn, args)] == [("attention", True, detail)]
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LOSSES)
def test_a_loss_is_fused_and_right(name):
    fn, args = spellings.LOSSES[name]()
    assert [f[2:4] for f in fusions(fn, args)] == [("cross-entropy", True)]
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LOOKALIKES)
def test_a_lookalike_is_left_alone_with_a_reason(name):
    build, reason = spellings.LOOKALIKES[name]
    fn, args = build()
    found = fusions(fn, args)
    assert [f.fused for f in found] == ([] if reason is None else [False])
    assert all(reason in f.detail and f.source.file == spellings.__file__ for f in found), found
    assert_like_float32(fn, args)
