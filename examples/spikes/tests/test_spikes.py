import pytest

from glaunch.testing import RecipeConformance, make_profile

pytest_plugins = ["glaunch.testing"]


class TestConformance(RecipeConformance):
    name = "spikes"


@pytest.mark.parametrize("backend", ["nccl", "hccl"])
def test_a_rank_that_is_late_once_is_named(sandbox, backend):
    profile = make_profile(steps=9, backend=backend, late_us={2: 200_000}, late_steps=(4,))
    [finding] = sandbox.analyze(profile, "spikes").findings
    assert finding.message == "step 4 took 300 ms, not the usual 100 ms: rank 2 held it up"


def test_a_rank_that_is_always_late_makes_no_spike(sandbox):
    assert not sandbox.analyze(make_profile(late_us={2: 200_000}), "spikes").findings
