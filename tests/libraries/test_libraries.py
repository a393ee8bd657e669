"""Real training code of other projects. `make libraries` installs them; else these are skipped."""

from pathlib import Path

import pytest

from tests.hosts.support import reported

HERE = Path(__file__).with_name("programs")


@pytest.mark.parametrize(
    "library, program",
    [
        ("stable_baselines3", "sb3_loop.py sac"),
        ("stable_baselines3", "sb3_loop.py ppo"),
        ("trl", "trl_loop.py sft"),
        ("trl", "trl_loop.py dpo"),
        ("diffusers", "diffusers_loop.py"),
        ("torchvision", "torchvision_loop.py"),
    ],
)
def test_healthy_training_gets_no_warning(library, program, tmp_path):
    pytest.importorskip(library)
    name, *arguments = program.split()
    result, report = reported(tmp_path, "--steps", "all", HERE / name, *arguments)
    assert result.returncode == 0 and report.ok and not report.warnings, result.stderr


def test_sac_with_sample_has_an_idle_term(tmp_path):
    pytest.importorskip("stable_baselines3")
    result, report = reported(tmp_path, HERE / "sb3_loop.py", "sac-sample")
    [warning] = report.warnings
    assert report.ok and warning.cause == "non-differentiable", result.stderr
    assert "rsample()" in warning.fix and "# <- cause" in warning.message
    assert "min_qf_pi" in warning.places["added"].source
