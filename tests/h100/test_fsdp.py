import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import fsdp
import h100
import roofline
from tests.h100 import compiling


def test_weights_cross_in_half_and_no_more_than_by_hand():
    mesh, params = Mesh(h100.devices(8), ("data",)), fsdp.parameters(2)
    batch = dict.fromkeys(("tokens", "labels"), jax.ShapeDtypeStruct((8, 256), jnp.int32))
    theirs, ours = (
        build(mesh, params, batch).compile(compiling.OPTIONS).as_text()
        for build in (fsdp.by_hand, fsdp.by_train_step)
    )
    sent = roofline.sent(ours, 8)
    assert len(compiling.attention_calls(ours)) == 3
    assert sent["all-gather", "bf16"] + sent["reduce-scatter", "bf16"] > 0.99 * sent.total()
    assert sent.total() <= roofline.sent(theirs, 8).total()
