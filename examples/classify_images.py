"""Train an image classifier in torch or JAX, and draw the pictures with the worst loss.

    python examples/classify_images.py photos/ --backend jax    # a subfolder for each class
    python examples/classify_images.py "shards/*.tar"           # members end in .jpg and .cls

Needs the extra `images` and matplotlib. Misfiled pictures tend to be among those that it draws.
"""

import argparse
import importlib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import batchkit as bk

SIDE = 48
LEVELS = {"mean": 0.5, "std": 0.25, "channels_first": True}


def open_pictures(path):
    """The source, its classes, and a transform that gives its fields the same names."""
    if Path(path).is_dir() and not any(Path(path).glob("*.tar")):
        folder = bk.sources.Folder(path)
        return folder, folder.classes, bk.transforms.Select("data", "label", "path")
    shards = bk.sources.Tar(path)
    count = 1 + max(sample["cls"] for sample in shards)
    rename = bk.transforms.Rename(jpg="data", cls="label", __key__="path")
    return shards, list(range(count)), bk.transforms.Select("jpg", "cls", "__key__") + rename


def mixup(batch, classes):
    """Blend each picture, and its label, with another of the batch."""
    images, targets = batch["data"], np.eye(classes, dtype=np.float32)[batch["label"]]
    share, other = np.float32(bk.rng().beta(0.2, 0.2)), bk.rng().permutation(len(images))
    return tuple(share * each + (1 - share) * each[other] for each in (images, targets))


def draw(batch, worst, classes, output):
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle("The pictures with the worst loss")
    for at, (loss, _, label, guess) in enumerate(worst):
        name, verdict = batch["path"][at], f"labelled {classes[label]}, predicted {classes[guess]}"
        print(f"{name}: loss {loss:.2f}, {verdict}")
        axes = figure.add_subplot(2, 4, at + 1, xticks=[], yticks=[])
        axes.imshow(batch["data"][at])
        axes.set_title(f"{name[-30:]}\n{verdict}\nloss {loss:.2f}", fontsize=8, parse_math=False)
    figure.savefig(output)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a folder with a subfolder for each class, or tar shards")
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", default="worst.png")
    options = parser.parse_args(argv)

    source, classes, named = open_pictures(options.path)
    if not classes:
        parser.error(f"{options.path} has no subfolders to name the classes")
    model = importlib.import_module(f"classifiers.{options.backend}").Classifier(len(classes))
    shared = {"batch_size": 32, "backend": options.backend, "num_workers": options.workers}

    crop = bk.images.Decode("data", SIDE, crop="random", scale=(0.3, 1), flip=True, **LEVELS)
    with bk.Loader(
        source,
        shuffle=True,
        seed=0,
        transform=named + crop,
        batch_transform=lambda batch: mixup(batch, len(classes)),
        **shared,
    ) as training:
        for epoch in range(options.epochs):
            losses = [model.step(images, targets) for images, targets in training]
            print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    centre = bk.images.Decode("data", SIDE, crop=0.875, **LEVELS)
    results = []
    with bk.Loader(source, transform=named + centre, **shared) as scoring:
        for batch in scoring:
            scores, labels = model.log_probabilities(batch["data"]), np.asarray(batch["label"])
            losses = -scores[np.arange(batch.size), labels]
            results += zip(losses, batch.indices, labels, scores.argmax(axis=1))
    print(f"accuracy {np.mean([label == guess for *_, label, guess in results]):.3f}")

    worst = sorted(results, reverse=True)[:8]
    rows = bk.sources.Subset(source, [row for _, row, *_ in worst])
    large = named + bk.images.Decode("data", 224, crop="center")
    draw(
        bk.Loader(rows, 8, transform=large, backend="numpy").peek(), worst, classes, options.output
    )


if __name__ == "__main__":
    main()
