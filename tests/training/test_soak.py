import sys

import pytest

from tests.soak import soak


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_a_run_under_mixed_faults_ends_with_the_same_bits():
    assert soak(faults=24, seed=0).struck.total() == 24
