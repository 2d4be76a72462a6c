"""TRL's trainers on a loader."""

import pytest

import batchkit as bk
from batchkit.integrations.transformers import use_loader
from batchkit.text import Packed
from tests.integrations.transformers_tiny import trl_trainer, weights

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]


@pytest.mark.parametrize(
    ("kind", "options"), [("SFT", {}), ("SFT", {"packing": True, "max_length": 8}), ("DPO", {})]
)
def test_the_weights_equal_those_from_trls_own_loader(kind, options, tmp_path):
    plain, fed = (
        trl_trainer(kind, tmp_path, 7, train_sampling_strategy="sequential", **options)
        for _ in range(2)
    )
    before = weights(fed)
    plain.train()
    use_loader(fed, bk.Loader(fed.train_dataset, 3, collate_fn=fed.data_collator))
    fed.train()
    assert weights(fed) == weights(plain) != before


def test_sft_trains_on_batchkits_padding_and_packing_as_on_its_own(tmp_path):
    def first_loss(make=None):
        trainer = trl_trainer("SFT", tmp_path, 3, max_steps=1, bf16=False)
        if make is not None:
            use_loader(trainer, make(trainer.train_dataset))
        return trainer.train().training_loss

    fields = {"input_ids": bk.Pad(mask="attention_mask"), "labels": bk.Pad(-100)}
    wanted = pytest.approx(first_loss(), rel=1e-4)
    assert first_loss(lambda rows: bk.Loader(rows, 3, fields=fields)) == wanted
    assert first_loss(lambda rows: bk.Loader(Packed(rows, 12, field=list(fields)), 3)) == wanted
