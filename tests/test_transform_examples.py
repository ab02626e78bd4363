import re

from scripts import ROOT, run_script


def test_curve_fit_reproduces_nine_certified_digits_from_both_starts(tmp_path):
    output = run_script(ROOT / "examples" / "curve_fit.py", folder=tmp_path).stdout
    errors = list(map(float, re.findall(r"largest relative error: (\S+)", output)))
    assert len(errors) == 2
    assert max(errors) < 1e-9


def test_pinn_solves_the_heat_equation_and_plots_its_error(tmp_path):
    output = run_script(ROOT / "examples" / "pinn.py", "--steps", "20", folder=tmp_path).stdout
    assert float(re.search(r"largest error: (\S+)", output)[1]) < 1e-3
    assert (tmp_path / "pinn.png").read_bytes().startswith(b"\x89PNG")


def test_hmc_replays_and_finds_the_exact_posterior(tmp_path):
    output = run_script(ROOT / "examples" / "hmc.py", "--draws", "400", folder=tmp_path).stdout
    assert int(re.search(r"(\d+) replays", output)[1]) > 590
    rows = re.findall(r"(\S+) ± (\S+), exactly +(\S+) ± (\S+)", output)
    assert len(rows) == 3
    for mean, spread, true_mean, true_spread in (map(float, row) for row in rows):
        assert abs(mean - true_mean) < 0.1 * true_spread
        assert abs(spread - true_spread) < 0.1 * true_spread
