import jax
import numpy as np
import onnx
import onnxruntime

from jaxform._common.trees import partition


def run(model, *args):
    """The outputs of a model, or of the file at a path, in ONNX Runtime."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 2
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    feed = zip(session.get_inputs(), partition(args)[0], strict=True)
    return session.run(None, {i.name: np.asarray(x) for i, x in feed})


def assert_same(actual, expected, rtol=2e-5, atol=2e-6):
    for got, want in zip(actual, jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol, atol)
        else:
            np.testing.assert_array_equal(got, want)
