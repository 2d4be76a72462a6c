"""Where a library's private name has moved, batchkit raises and does not go on without it."""

import importlib
import sys

import pytest

import batchkit as bk


@pytest.mark.backend("torch")
@pytest.mark.parametrize("moved", ["module", "name"])
def test_a_dataset_that_splits_itself_is_refused_if_torch_cannot_be_told_the_worker(
    monkeypatch, moved
):
    from torch.utils.data import IterableDataset, get_worker_info

    class Splitting(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return iter(range(info.id, 8, info.num_workers) if info else range(8))

    def rows():
        streams = bk.sources.Streams(Splitting(), lanes=2)
        return sorted(row for batch in bk.Loader(streams, 2) for row in batch.tolist())

    assert rows() == list(range(8))
    if moved == "module":
        monkeypatch.delitem(sys.modules, "torch.utils.data._utils.worker")
    else:
        monkeypatch.delattr("torch.utils.data._utils.worker.WorkerInfo")
    with pytest.raises(bk.BatchkitError, match="which worker is asking"):
        rows()


@pytest.mark.backend("torch")
def test_ranks_do_not_go_unchecked_if_torch_moves_its_store(monkeypatch):
    import torch.distributed as dist

    def rows():
        loader = bk.Loader(range(8), 2, shard="auto", sampler=range(8))
        return [batch.tolist() for batch in loader]

    # torch's own group that opens no socket.
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    try:
        assert len(rows()) == 2
        monkeypatch.delattr(dist.distributed_c10d, "_get_default_store")
        with pytest.raises(bk.BackendError, match="store cannot be reached"):
            rows()
    finally:
        monkeypatch.undo()
        dist.destroy_process_group()


@pytest.mark.main_env
@pytest.mark.parametrize("change", ["bypassed", "renumbered"])
def test_filler_is_never_taken_for_real_if_the_rebalancing_sampler_changes(change):
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    from batchkit.integrations._transformers._filler import Filler, MarkedSampler

    class Changed(BatchRebalanceSampler):
        def __iter__(self):
            if change == "bypassed":
                return BatchRebalanceSampler._yield_global_batch(self, [0, 0])
            return (list(map(int, rows)) for rows in super().__iter__())

    def batches(kind):
        return list(MarkedSampler(kind([5], 2, dp_size=1, grad_accum=2, drop_last=False)))

    assert sorted(isinstance(row, Filler) for (row,) in batches(BatchRebalanceSampler)) == [0, 1]
    with pytest.raises(bk.BackendError, match="BatchRebalanceSampler has changed"):
        batches(Changed)
