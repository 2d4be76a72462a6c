import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support import ROOT, python_env


def example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *map(str, args)]
    env = python_env(OMP_NUM_THREADS="1")
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)


def counts():
    """Ten weeks of hours with a daily cycle. The last day but two is a holiday."""
    times = pd.date_range("2031-01-06", periods=70 * 24, freq="h")
    values = 10_000 + 5000 * np.sin(np.arange(len(times)) * np.pi / 12)
    values += np.random.default_rng(0).normal(0, 100, len(times))
    values[-3 * 24 : -2 * 24] = 50
    return pd.DataFrame({"timestamp": times, "value": values.astype(int)})


def test_taxi_names_the_odd_day_however_the_file_was_saved(tmp_path):
    counts().to_csv(tmp_path / "plain.csv", index=False)
    other = counts()[["value", "timestamp"]][::-1].to_csv(index=False, lineterminator="\r\n")
    (tmp_path / "other.csv").write_bytes(f"{other}\r\n".title().encode("utf-8-sig"))
    plain, other = (example("taxi.py", tmp_path / name) for name in ("plain.csv", "other.csv"))
    assert re.search(r"worst: the day from (\S+)", plain.stdout)[1] == "2031-03-14"
    assert "forecast 35 days" in plain.stdout
    assert other.stdout == plain.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"timestamp,value\n\n2031-01-06,{cell}\n", f"line 3: '{cell}' is not a count")
            for cell in ("10.844", "#DIV/0!", "#N/A")
        ),
        ("timestamp;value\n2031-01-06;1\n", "with commas"),
        ("timestamp,value\n2031-01-06,10,844\n", "2 fields in line 2, saw 3"),
        ("value,timestamp\n10,844,2031-01-06\n", "2 fields in line 2, saw 3"),
        ("timestamp,value,value\n2031-01-06,1,2\n", "does not name the columns"),
    ],
)
def test_taxi_refuses_what_it_could_misread(tmp_path, text, message):
    (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        runpy.run_path(ROOT / "examples/taxi.py")["read_counts"](tmp_path / "counts.csv")


@pytest.mark.parametrize("header", ["", "series_id,2001,2002,2003\n", ",0,1,2\n", "0,1,2,3\n"])
def test_a_header_of_numbers_is_told_from_a_first_series(tmp_path, header):
    (tmp_path / "series.csv").write_text(f"{header}grid,5,2,3\n")
    series = runpy.run_path(ROOT / "examples/series_files.py")["read_series"](
        tmp_path / "series.csv"
    )
    assert {name: values.tolist() for name, values in series.items()} == {"grid": [5, 2, 3]}


def rising_days(folder):
    """Each day is 1 higher than the one before, so repeating the last has a MASE of exactly 1."""
    hours = np.arange(30 * 24 + 6)
    day = np.round(100 + 50 * np.sin(hours * np.pi / 12))
    table = pd.DataFrame({f"H{n}": n * day + hours // 24 for n in range(1, 9)}).T
    table.iloc[:, :-6].to_csv(folder / "train.csv", header=False)
    table.iloc[:, -6:].to_csv(folder / "test.csv", header=False)
    return folder / "train.csv", folder / "test.csv"


@pytest.mark.main_env
def test_long_frame_beats_the_last_day_and_draws_its_forecasts(tmp_path):
    plot = tmp_path / "plot.png"
    result = example("long_frame.py", *rising_days(tmp_path), "--steps", 40, "--plot", plot)
    assert result.returncode == 0, result.stderr
    naive, model = map(float, re.findall(r"MASE (\S+)", result.stdout))
    assert naive == 1 > 2 * model
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.main_env
def test_mixed_frequencies_learns_the_season_of_each_dataset():
    result = example("mixed_frequencies.py", "--steps", 60)
    assert result.returncode == 0, result.stderr
    scores = re.findall(r"freq='(\w+)'.* error (\S+), of the past's mean (\S+)", result.stdout)
    assert [freq for freq, ours, flat in scores if 2 * float(ours) < float(flat)] == ["h", "D", "M"]


@pytest.mark.main_env
@pytest.mark.gluonts
def test_deepar_learns_from_both_loaders_and_draws_a_forecast(tmp_path):
    files, plot = rising_days(tmp_path), tmp_path / "plot.png"
    result = example("deepar.py", *files, "--steps", 80, "--plot", plot)
    assert result.returncode == 0, result.stderr
    assert re.search(r"the last day again +MASE +1.000", result.stdout)
    errors = re.findall(r"DeepAR.* sMAPE +(\S+) +trained in", result.stdout)
    assert [float(error) < 10 for error in errors] == [True, True]
    assert plot.read_bytes().startswith(b"\x89PNG")
