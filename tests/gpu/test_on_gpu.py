import warnings

import pytest

from gpu import scenarios

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_scenario(name):
    machine = scenarios.find_gpus()
    if machine is None:
        pytest.skip("torch sees no CUDA device")
    if machine.backend != "nccl":
        warnings.warn("NCCL refused two ranks on one GPU, so this ran over gloo.", stacklevel=1)
    result = scenarios.launch(machine, [name])
    assert result.returncode == 0, result.stderr
