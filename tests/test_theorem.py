"""The mean squared error of many solved cases is the Bayes risk, and at a fixed truth bias² + variance."""

import numpy as np

import matfree as mf
from drivers import theorem


def test_both_means_match_the_theory_and_tell_it_from_its_parts():
    rng = np.random.default_rng(0)
    mass, noise = (np.eye(size) + 0.4 * (np.eye(size, k=1) + np.eye(size, k=-1)) for size in (30, 40))
    prior = mf.GaussianPrior(std=np.geomspace(0.3, 2, 30), mean=1)
    problem = mf.InverseProblem(rng.standard_normal((40, 30)) / 4, prior, noise_covariance=noise, mass=mass)
    for result in theorem.experiments(mf.Case(problem, truth=np.cos(np.arange(30))), 4000, rtol=1e-6, seed=1):
        assert abs(result.errors.mean() - result.theory.value) < 1.5 * result.half_width < 0.03 * result.theory.value
        assert min(result.theory.bias.value, result.theory.variance.value) > 10 * result.half_width


def test_the_driver_reports_and_draws(tmp_path, capsys):
    path = tmp_path / "theorem.png"
    words = ["--model", "heat", "--size", "8", "--set", "sensors=4", "--trials", "20", "--plot", str(path)]
    assert theorem.main(words) == 0
    assert "20 trials" in capsys.readouterr().out
    assert path.read_bytes().startswith(b"\x89PNG")
    assert theorem.main(words) == 2  # the plot exists
