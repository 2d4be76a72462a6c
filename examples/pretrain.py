"""Pre-train a tiny GPT on a mix of two corpora, on 2 ranks and then on 3, and trace a loss spike.

One line of the made-up corpora is noise. Pass a tokenizer.json, or GPT-2's is downloaded.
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

LENGTH, ROWS_A_STEP, WEIGHTS = 16, 12, {"stories": 3, "sums": 1}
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


def row_losses(model, batch):
    scores = model(batch["input_ids"]).logits.log_softmax(2)
    return -scores.gather(2, batch["targets"][..., None]).mean((1, 2))


def train(rank, ranks, folder, steps):
    dist.init_process_group("gloo", f"file://{folder}/group-{ranks}", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    # The first rank to get here tokenises. The others, and every later run, open its folders.
    files = [JsonLines(f"{folder}/{name}-*.jsonl.gz") for name in WEIGHTS]
    cached = [Cached(f, tokenise, path=f"{folder}/{name}") for f, name in zip(files, WEIGHTS)]
    tokens = [Tokens(documents, LENGTH, eos=EOS, shift=True) for documents in cached]
    mix = Mix(tokens, WEIGHTS.values())
    size = ROWS_A_STEP // ranks
    loader = bk.Loader(mix, size, shuffle=True, drop_last=True, shard="auto", backend="torch")

    torch.manual_seed(0)
    tiny = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": EOS, "eos_token_id": EOS}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_positions=LENGTH, **tiny))
    optimizer = torch.optim.Adam(model.parameters(), 0.04)
    parts, saved = {"model": model, "optimizer": optimizer, "loader": loader}, f"{folder}/saved.pt"
    for name, state in (torch.load(saved) if os.path.exists(saved) else {}).items():
        parts[name].load_state_dict(state)

    parallel, history = torch.nn.parallel.DistributedDataParallel(model), []
    for batch in itertools.islice(loader, steps):
        loss = row_losses(parallel, batch).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append((loss.item(), batch.epoch, batch.step))
    if rank == 0:
        print(f"{ranks} ranks took steps {history[0][2]} to {batch.step}: loss {loss.item():.2f}")
        torch.save({name: part.state_dict() for name, part in parts.items()}, saved)

    worst = torch.tensor(max(history)[0])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if steps is None and worst == max(history)[0]:
        spike = loader.replay(*max(history)[1:])
        row = spike.indices[row_losses(model.eval(), spike).argmax()]
        (corpus,), rows = mix.locate([row])
        (documents,) = tokens[corpus].locate(rows)
        for path, at in zip(*files[corpus].locate(cached[corpus].locate(documents))):
            print(f"loss {worst:.2f} at step {spike.step}: {os.path.basename(path)}, line {at + 1}")
    del parallel  # torch can deadlock if this is the last to let go of the process group.
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as temporary:
        write_corpora(temporary)
        for count, most_steps in [(2, 25), (3, None)]:
            arguments = count, temporary, most_steps
            torch.multiprocessing.start_processes(train, arguments, count, start_method="fork")
