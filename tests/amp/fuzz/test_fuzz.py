import pytest

from tests.amp.fuzz.programs import generate, source
from tests.amp.fuzz.run import check


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    verdict, text, _ = check(case := generate(seed))
    assert verdict == "ok", f"{text}\n{source(case)}"
