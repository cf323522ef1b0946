import h100
import roofline

# XLA's defaults, which the other tests turn off.
OPTIONS = {"xla_allow_excess_precision": True, "xla_backend_optimization_level": 3}


def compiled(fn, *args):
    return h100.compiled(fn, *args, **OPTIONS).as_text()


def kernels(fn, *args):
    return roofline.kernels(compiled(fn, *args))


def attention_calls(text):
    """The instructions that call cuDNN's attention."""
    each = (op for body in roofline.parse(text).values() for op in body)
    return [op for op in each if "fmha" in op.attribute(r'custom_call_target="(.*?)"')]
