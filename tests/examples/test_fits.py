import pytest

from tests.support import run_python

pytestmark = pytest.mark.own_process


def lines_of(example):
    code = f"import runpy; runpy.run_path('examples/{example}.py', run_name='__main__')"
    return [line.split() for line in run_python(code).splitlines()]


def test_the_weather_model_beats_the_mean_with_its_gaps_left_in():
    *_, mean, model = lines_of("weather")
    assert float(model[-1]) < 0.6 * float(mean[-1])


def test_the_ratings_are_factorised_as_pytorch_does_it():
    *_, ours, theirs = lines_of("ratings")
    assert float(ours[1]) <= 1.21
    assert float(ours[1]) == pytest.approx(float(theirs[1]), abs=0.002)


def test_a_users_own_kernel_finds_the_best_rate():
    theory, fitted = lines_of("custom_kernel")
    assert float(fitted[-1]) == pytest.approx(float(theory[-1]), abs=0.005)


def test_the_gaussian_process_is_fitted_and_forecasts():
    *_, likelihood, naive, process = lines_of("gaussian_process")
    assert float(likelihood[-1]) < float(likelihood[-2]) - 10
    assert float(process[-1]) < 0.5 * float(naive[-1])


def test_the_kalman_filter_fills_lost_days_better_than_either_baseline():
    *_, interpolated, neighbours, filtered = lines_of("state_space")
    assert float(filtered[-1]) < 0.5 * float(interpolated[-1])
    assert float(filtered[-1]) < 0.95 * float(neighbours[-1])


def test_the_censored_regression_has_the_standard_errors_of_finite_differences():
    counts, _, *table, estimates, by_hessian, by_sandwich = lines_of("censored_regression")
    assert counts[2] != "0"  # It has gaps.
    assert all(float(row[-1]) > float(row[-2]) > 0 for row in table)
    assert all(float(line[-1]) < 1e-4 for line in (estimates, by_hessian, by_sandwich))
