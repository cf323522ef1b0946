"""The formulas of `pairs.py`, rewritten for PyKeOps and differentiated by PyTorch."""

import numpy as np
import torch
from pykeops.torch import LazyTensor


def lazy(x, y):
    return LazyTensor(x[:, None]), LazyTensor(y[None])


def squared_distances(x, y):
    rows, columns = lazy(x, y)
    return rows.sqdist(columns)


def kernel_sum(x, y):
    return torch.sin((-squared_distances(x, y)).exp() @ y / 100).mean()


def chamfer(x, y):
    """KeOps has no derivative for a minimum, so the nearest points are looked up."""
    distances = squared_distances(x.detach(), y.detach())
    to_y, to_x = y[distances.argmin(1)[:, 0]], x[distances.argmin(0)[:, 0]]
    return (x - to_y).square().sum(1).mean() + (y - to_x).square().sum(1).mean()


def gravity(x, y):
    rows, columns = lazy(x, x)
    offsets, masses = columns - rows, LazyTensor(y[None, :, :1].contiguous())
    pull = masses * (offsets.sqnorm2() + 0.1).rsqrt() ** 3
    return ((offsets * pull).sum(1) / len(x)).square().mean()


def sinkhorn(x, y):
    costs, f = squared_distances(x, y), torch.zeros(len(x), 1)
    for _ in range(5):
        g = -(LazyTensor(f[:, None]) - costs).logsumexp(0)
        f = -(LazyTensor(g[None]) - costs).logsumexp(1)
    return f.mean() + g.mean()


def neighbours(x, y):
    nearest = squared_distances(x.detach(), y.detach()).argKmin(8, 1)
    return (x[:, None] - y[nearest]).square().sum(-1).mean()


def clip(x, y):
    rows, columns = lazy(x, y)
    scores = (rows | columns) / 4
    return scores.logsumexp(0).mean() + scores.logsumexp(1).mean() - (x * y).sum(1).mean() / 2


clip_by_labels = clip


def calls(name, x, y, *, expected):
    """Functions for the value and for the gradient. Each is run once, which compiles it."""
    fn = globals()[name]
    args = [torch.tensor(np.asarray(points), requires_grad=True) for points in (x, y)]
    value = torch.no_grad()(lambda: fn(*args).item())
    gradient = lambda: [grad.numpy() for grad in torch.autograd.grad(fn(*args), args)]
    np.testing.assert_allclose(value(), expected, rtol=1e-3, atol=1e-6)
    gradient()
    return [value, gradient]
