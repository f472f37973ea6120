import pytest
import torch

from tests.cuda.device import ON_DEVICE, SIZE


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Past its limit of recompilations, torch would run a later test's Flex or block uncompiled."""
    torch.compiler.reset()


@pytest.fixture
def small(tiny):
    """Overrides for a short fp32 run on the device, which later overrides may change."""
    return [*tiny, *SIZE, *ON_DEVICE, "sample.every=0"]
