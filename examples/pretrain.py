"""Pre-train a tiny GPT on a mix of two corpora, change the run, and get past a loss spike.

The run starts on 2 ranks, and goes on from its checkpoint on 3 ranks with other weights. One line
of the made-up corpora is noise, so it then goes back to the checkpoint and skips the steps that
have that line. Pass a tokenizer.json, or GPT-2's is downloaded.
"""

import gzip
import itertools
import json
import os
import random
import sys
import tempfile

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

import batchkit as bk
from batchkit.sources import Cached, JsonLines, Mix, Tokens

LENGTH, ROWS_A_STEP, CHECKPOINT = 16, 12, 25
WEIGHTS, LATER_WEIGHTS = {"stories": 3, "sums": 1}, {"stories": 4, "sums": 1}
GPT2 = "openai-community/gpt2"
tokenizer = Tokenizer.from_file(sys.argv[1]) if sys.argv[1:] else Tokenizer.from_pretrained(GPT2)
VOCABULARY, EOS = tokenizer.get_vocab_size(), tokenizer.token_to_id("<|endoftext|>")


def write_corpora(folder):
    draw = random.Random(0)
    animals = ["cat", "dog", "fox", "owl"]
    for name, part in itertools.product(WEIGHTS, range(2)):
        stories = ["The {} saw the {}.".format(*draw.sample(animals, 2)) for _ in range(500)]
        sums = [f"{n} plus 1 is {n + 1}." for n in draw.choices(range(5), k=160)]
        texts = stories if name == "stories" else sums
        if (name, part) == ("stories", 1):
            texts[344] = tokenizer.decode(draw.sample(range(VOCABULARY), 3 * LENGTH))
        with gzip.open(f"{folder}/{name}-{part}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def tokenise(row):
    return {"input_ids": tokenizer.encode(row["text"]).ids}


def token_losses(model, batch):
    scores = model(batch["input_ids"], position_ids=batch["positions"]).logits.log_softmax(2)
    return -scores.gather(2, batch["targets"][..., None])[..., 0]


def train(rank, ranks, folder, job):
    dist.init_process_group("gloo", f"file://{folder}/group-{job}", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    # The first rank to get here tokenises. The others, and every later job, open its folders.
    files = {name: JsonLines(f"{folder}/{name}-*.jsonl.gz") for name in WEIGHTS}
    cached = {name: Cached(files[name], tokenise, path=f"{folder}/{name}") for name in files}
    options = {"eos": EOS, "shift": True, "positions": "positions"}
    tokens = {name: Tokens(cached[name], LENGTH, **options) for name in files}
    mix = Mix(tokens, WEIGHTS)
    if job != "start":  # The first job did not plan this, and its state still loads.
        mix = mix.then(CHECKPOINT * ROWS_A_STEP, LATER_WEIGHTS)
    loader = bk.Loader(mix, ROWS_A_STEP // ranks, drop_last=True, shard="auto", backend="torch")

    torch.manual_seed(0)
    tiny = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": EOS, "eos_token_id": EOS}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_positions=LENGTH, **tiny))
    optimizer = torch.optim.Adam(model.parameters(), 0.04)
    parts, saved = {"model": model, "optimizer": optimizer, "loader": loader}, f"{folder}/saved.pt"
    for name, state in ({} if job == "start" else torch.load(saved)).items():
        parts[name].load_state_dict(state)
    noisy = []
    if job == "go back":
        noisy, _ = loader.find(mix.find(*torch.load(f"{folder}/noise.pt"), epoch=0), epoch=0)

    steps = range(CHECKPOINT) if job == "start" else range(CHECKPOINT, len(loader))
    parallel, batches, history = torch.nn.parallel.DistributedDataParallel(model), iter(loader), []
    for step in steps:
        if step in noisy:
            loader.skip(1)
            continue
        batch = next(batches)
        loss = token_losses(parallel, batch).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append((loss.item(), batch.epoch, batch.step))
    worst = torch.tensor(max(history)[0])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if rank == 0:
        used = ", ".join(f"{n} {p:.0%}" for n, p in mix.used(steps.stop * ROWS_A_STEP).items())
        print(f"{ranks} ranks took {len(history)} of steps {steps[0]} to {step} ({used} used):")
        print(f"  the last loss is {loss.item():.2f}, and the highest {worst:.2f}", flush=True)
        if job == "start":
            torch.save({name: part.state_dict() for name, part in parts.items()}, saved)
    dist.barrier()

    if job == "go on" and worst == max(history)[0]:
        spike = loader.replay(*max(history)[1:])
        losses = token_losses(model.eval(), spike).detach()
        at = losses.sum(1).argmax()
        (number,), (row,) = mix.locate([spike.indices[at]], spike.epoch)
        name = mix.names[number]
        (documents,) = tokens[name].locate([row])
        owners = (spike["positions"][at] == 0).cumsum(0) - 1  # Each token's document in the row.
        document = documents[owners.bincount(losses[at]).argmax()]
        (path,), (line,) = files[name].locate(cached[name].locate([document]))
        print(f"  the spike at step {spike.step} has {os.path.basename(path)}, line {line + 1}")
        # A long line reaches into the rows around it.
        around = range(max(row - 5, 0), min(row + 6, len(tokens[name])))
        torch.save((name, list(around)), f"{folder}/noise.pt")
    del parallel  # torch can deadlock if this is the last to let go of the process group.
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as temporary:
        write_corpora(temporary)
        for count, name in [(2, "start"), (3, "go on"), (3, "go back")]:
            arguments = count, temporary, name
            torch.multiprocessing.start_processes(train, arguments, count, start_method="fork")
