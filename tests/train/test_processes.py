import contextlib
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import optax

from tests.helpers import assert_close
from tests.train import language
from tests.train.problem import reference


def test_two_processes_train_as_one_and_skip_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment.update(XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
    command = [sys.executable, "-m", "tests.train.worker", address]
    outputs = [tmp_path / f"{rank}.txt" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, path in enumerate(outputs):
            output = stack.enter_context(path.open("w"))
            worker = subprocess.Popen([*command, str(rank)], env=environment, stdout=output)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    first, second = (path.read_text().splitlines()[-1] for path in outputs)
    assert first == second
    skipped, verdict, found = json.loads(first)
    assert verdict in ("0", "1")
    assert skipped == [False, True, False]
    copied, *split, by_time = ({k: np.float32(w) for k, w in params.items()} for params in found)
    assert_close(copied, reference(optax.sgd(0.1, 0.9), 2))
    assert_close(split, [language.reference(optax.sgd(0.1, 0.9), 2)] * 2)
    gradient = jax.grad(language.attending)(language.PARAMS, language.LONG)
    assert_close(10 * (language.PARAMS["table"] - by_time["table"]), gradient["table"], 0.02)
