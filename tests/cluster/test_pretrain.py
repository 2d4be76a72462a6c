"""examples/pretrain.py, whose ranks form a real process group."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, python_env

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


def test_pretraining_goes_on_with_more_ranks_and_finds_and_skips_the_line_of_noise(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    # GPT-2's own tokenizer is out of reach here, so this trains one of its kind.
    tokenizer = ByteLevelBPETokenizer()
    texts = ["The cat dog fox owl saw the", " 1 2 3 4 5 plus is"]
    tokenizer.train_from_iterator(texts, min_frequency=1, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    command = [sys.executable, ROOT / "examples/pretrain.py", tmp_path / "tokenizer.json"]
    result = subprocess.run(command, env=python_env(), capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    jobs = re.findall(r"(\d) ranks took (\d+) of steps (\d+) to (\d+)", result.stdout)
    first, second, third = ([*map(int, job)] for job in jobs)
    assert first == [2, 25, 0, 24]
    assert second[:3] == [3, second[3] - 24, 25]
    assert third[2:] == second[2:] and 0 < second[1] - third[1] <= 11
    losses = re.findall(r"last loss is (\S+), and the highest (\S+)", result.stdout)
    _, (last, spike), (last_again, highest) = ([*map(float, pair)] for pair in losses)
    assert max(last, last_again) < 3 and highest < spike - 0.5
    assert re.findall("the spike at .* has (.*)", result.stdout) == ["stories-1.jsonl.gz, line 345"]
