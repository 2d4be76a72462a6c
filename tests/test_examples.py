import re
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
FORECAST = EXAMPLES / "forecast.py"
series_files = runpy.run_path(str(EXAMPLES / "series_files.py"))


def python(*args):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=120
    )


@cache
def forecast(*args):
    result = python(FORECAST, *args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def digest(output):
    return re.search(r"digest of all batches: (\w+)", output)[1]


def losses(output):
    return [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", output)]


def test_forecast_gets_the_same_batches_in_every_backend(backend):
    assert digest(forecast("--backend", backend)) == digest(forecast("--backend", "numpy"))


def test_forecast_loss_falls_alike_in_every_backend(backend):
    first, second, third = found = losses(forecast("--backend", backend))
    assert first > second > third
    assert found == pytest.approx(losses(forecast("--backend", "numpy")), rel=0.02)


def test_forecast_names_the_window_with_the_false_reading(backend):
    output = forecast("--backend", backend)
    name, start = re.search(r"worst: row \d+, series (\w+) from position (\d+)", output).groups()
    assert name == "H7"
    assert int(start) <= 300 < int(start) + 24


def test_forecast_reads_a_file_of_the_same_series_to_the_same_batches(tmp_path):
    rows = [[f"V{column}" for column in range(1, 962)]]
    for name, values in series_files["synthetic_series"]().items():
        rows.append([name, *values.tolist(), *[""] * (960 - len(values))])
    path = tmp_path / "series.csv"
    path.write_text("".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    assert digest(forecast(path)) == digest(forecast("--backend", "numpy"))


def test_forecast_says_what_to_install_for_a_missing_framework():
    without_torch = (
        f"import runpy, sys; sys.modules['torch'] = None; sys.path.insert(0, {str(EXAMPLES)!r}); "
        f"runpy.run_path({str(FORECAST)!r}, run_name='__main__')"
    )
    result = python("-c", without_torch, "--backend", "torch")
    assert result.returncode == 1
    assert "pip install torch" in result.stderr
    assert "Traceback" not in result.stderr


def test_forecast_says_when_all_series_are_too_short(tmp_path):
    path = tmp_path / "short.csv"
    path.write_text("A,5,3,4\n")
    result = python(FORECAST, path)
    assert result.returncode == 1
    assert "120 values" in result.stderr


@pytest.mark.parametrize(
    "data",
    [
        b"A,1.5,,3\nB,4,5,",
        b'"V1","V2","V3","V4"\n"A","1.5","","3"\n"B","4","5",""\n',
        b"id,1,2,3\nA,1.5,NA,3\nB,4,5\n",
        b"\xef\xbb\xbfid,a,b,c\r\n\r\nA, 1.5, , 3\r\n,,,\r\nB, 4, 5\r\n",
    ],
)
def test_series_are_read_however_the_file_was_saved(tmp_path, data):
    path = tmp_path / "series.csv"
    path.write_bytes(data)
    series = series_files["read_series"](path)
    np.testing.assert_equal(series, {"A": np.array([1.5, np.nan, 3]), "B": np.array([4, 5])})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,a,b\n", "no series found"),
        (b"A,5,#DIV/0!\n", "line 1, column 3: cannot read '#DIV/0!'"),
        (b"A,5,6\nB,7,x\n", "line 2, column 3: cannot read 'x'"),
        (b'A,"1,234",6\n', "line 1, column 2: cannot read '1,234'"),
        (b"A;1.234;6\n", "with commas"),
        (b"A,5,6\nA,7,8\n", "line 2: the first cell, 'A', must be an id of its own"),
        (b"A,5,6\nTotal,5,6\n", "line 2: 'Total' is not a series"),
        ("A,5,6\n".encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_bad_series_file_is_refused_with_the_place_and_cause(tmp_path, data, message):
    path = tmp_path / "series.csv"
    path.write_bytes(data)
    with pytest.raises(series_files["SeriesFileError"], match=re.escape(message)):
        series_files["read_series"](path)
