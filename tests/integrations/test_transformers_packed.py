import warnings

import numpy as np
import pytest

import batchkit as bk
from batchkit.text import Packed
from tests.integrations.transformers_tiny import causal_model, make_trainer

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]

DOCUMENTS = [
    {"input_ids": ids, "labels": [-100, *ids[1:]]}
    for ids in ([3, 4, 5, 6, 7], [8, 9, 10], [11, 12], [13, 14, 15, 16, 17, 18], [19, 20, 21, 22])
]


def add_labels(row):
    return {**row, "labels": np.where(row["position_ids"] == 0, -100, row["input_ids"])}


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_a_packed_documents_logits_and_loss_are_its_own_alone(kind):
    import torch

    model = causal_model(kind).eval()
    packed = Packed(DOCUMENTS, 12, field="input_ids", positions="position_ids", segment_ids=None)
    (batch,) = bk.Loader(packed, 2, transform=add_labels, backend="torch")
    output = model(**batch, use_cache=False)
    mixed = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=True)
    total = predicted = 0
    for row, numbers in enumerate(packed.locate(batch.indices)):
        start = 0
        for number in numbers:
            ids = torch.tensor([DOCUMENTS[number]["input_ids"]])
            alone, place = model(ids, labels=ids), slice(start, start + ids.shape[1])
            assert torch.allclose(output.logits[row, place], alone.logits[0], atol=1e-5)
            # With the cache on, only a row's first document is right.
            assert torch.allclose(mixed.logits[row, place], alone.logits[0], atol=1e-5) != (
                start > 0
            )
            total += alone.loss.item() * (ids.shape[1] - 1)
            predicted += ids.shape[1] - 1
            start = place.stop
    assert predicted == 15
    assert output.loss.item() == pytest.approx(total / predicted, rel=1e-5)


@pytest.mark.parametrize(("name", "count"), [("positions", 1), ("position_ids", 0), (None, 0)])
def test_rows_that_lose_their_positions_under_a_trainer_get_a_warning(name, count, tmp_path):
    fields = ["input_ids", "labels"]
    packed = Packed(DOCUMENTS, 12, field=fields, pad={"labels": -100}, positions=name)
    trainer = make_trainer(tmp_path, packed, model=causal_model(), collator=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(bk.Loader(packed, 2))
        assert not caught
        trainer.train()
    assert sum("positions='position_ids'" in str(one.message) for one in caught) == count
