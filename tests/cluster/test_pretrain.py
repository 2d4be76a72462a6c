"""examples/pretrain.py, whose ranks form a real process group."""

import subprocess
import sys

import pytest

from tests.support import ROOT, python_env

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


def test_pretraining_goes_on_with_more_ranks_and_finds_the_line_of_noise(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    # GPT-2's own tokenizer is out of reach here, so this trains one of its kind.
    tokenizer = ByteLevelBPETokenizer()
    texts = ["The cat dog fox owl saw the", " 1 2 3 4 5 plus is"]
    tokenizer.train_from_iterator(texts, min_frequency=1, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    command = [sys.executable, ROOT / "examples/pretrain.py", tmp_path / "tokenizer.json"]
    result = subprocess.run(command, env=python_env(), capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    first, second, spike = result.stdout.splitlines()
    assert first.startswith("2 ranks took steps 0 to 24")
    assert second.startswith("3 ranks took steps 25 to")
    assert float(second.rpartition(" ")[2]) < 3
    assert spike.endswith(": stories-1.jsonl.gz, line 345")
