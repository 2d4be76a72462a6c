import re
import runpy
import tarfile

import numpy as np
import pytest

from tests.images.pictures import photo
from tests.support import ROOT

pytestmark = pytest.mark.main_env

PHOTOGRAPHS = {"cat": "chelsea.png", "coffee": "coffee.png", "rocket $1_$": "rocket.jpg"}
MISFILED = {(0, 5): 2, (2, 11): 1}  # A class and a number, and the photograph that it is cut from.


def write_pictures(folder):
    """Parts of a photograph for each class, as files in `files` and as shards in `shards`."""
    rng = np.random.default_rng(0)
    (folder / "shards").mkdir()
    for label, name in enumerate(PHOTOGRAPHS):
        (folder / "files" / name).mkdir(parents=True)
        (folder / "label").write_text(str(label))
        with tarfile.open(folder / "shards" / f"{label}.tar", "w") as shard:
            for number in range(32):
                whole = photo(
                    [*PHOTOGRAPHS.values()][MISFILED.get((label, number), label)], (240, 180)
                )
                left, top = rng.integers(60, size=2).tolist()
                path = folder / "files" / name / f"{number}.jpg"
                whole.crop((left, top, left + 180, top + 120)).save(path)
                shard.add(path, f"{name}/{number}.jpg")
                shard.add(folder / "label", f"{name}/{number}.cls")


@pytest.mark.parametrize(
    ("framework", "path"),
    [("torch", "files"), pytest.param("jax", "shards/*.tar", marks=pytest.mark.backend("jax"))],
)
def test_the_classifier_learns_and_draws_the_misfiled_pictures_first(
    framework, path, tmp_path, capsys, monkeypatch, one_torch_thread
):
    from PIL import Image

    write_pictures(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    main = runpy.run_path(str(ROOT / "examples" / "classify_images.py"))["main"]
    drawing = tmp_path / "worst.png"
    main([str(tmp_path / path), "--backend", framework, "--workers=0", f"--output={drawing}"])
    output = capsys.readouterr().out
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9
    worst = re.findall(r"^(.*/\d+)\S*: loss", output, re.MULTILINE)
    assert len(worst) == 8 and set(worst[:2]) == {"cat/5", "rocket $1_$/11"}
    assert np.asarray(Image.open(drawing).convert("L")).mean() < 200
