"""The README's chart: batchkit's speed on each job, as a ratio to a peer."""

from collections.abc import Mapping

# Jobs without a title are not drawn, since their sides do not have the same data or workers.
TITLES = {
    "tensors": "Small torch tensors",
    "crop-and-flip": "Pad, crop and flip in Python",
    "crop-view": "Crop and flip in Python",
    "filter": "A filtered list",
    "iterable-floats": "A stream of small rows",
    "iterable-images": "A stream of ready images",
    "streams-floats": "A stream of small rows, on workers",
    "jpeg-500x375": "Small JPEG files",
    "jpeg-1600x1200": "Large JPEG files",
    "masks-and-boxes": "Masks and boxes",
    "views": "Ten views of a picture",
    "sound-wav": "Segments of WAV files",
    "sound-flac": "Segments of FLAC files",
    "sound-mp3": "Segments of MP3 files",
    "video-clips": "Video clips",
    "video-frames": "Video frames by time",
    "criteo": "A click table",
    "chat-turns": "Chat turns in JSON Lines",
    "tfrecord-small": "Small TFRecord rows",
    "zarr": "A zarr array",
    "tokens": "A token file",
    "padded-datasets": "Padding a Hugging Face dataset",
    "padded-json-lines": "Padding JSON Lines",
    "padded-parquet": "Padding Parquet",
    "parquet-columns": "39 Parquet columns",
    "parquet-remote": "Remote Parquet",
    "tar-local": "Tar shards",
    "tar-remote": "Remote tar shards",
}


def draw(ratios: Mapping[tuple[str, str], float], path: str) -> None:
    from matplotlib.figure import Figure

    ranked = sorted((item for item in ratios.items() if item[0][0] in TITLES), key=lambda x: x[1])
    figure = Figure(figsize=(8, 0.8 + 0.27 * len(ranked)), layout="constrained")
    figure.suptitle("batchkit's speed as a ratio to each peer's, on a log scale", size=11)
    axes = figure.subplots()
    bars = axes.barh(
        [f"{TITLES[job]}, against {peer}" for (job, peer), _ in ranked],
        [ratio - 1 for _, ratio in ranked],
        left=1,
        color=["#1f6feb" if ratio >= 1 else "#9aa4ae" for _, ratio in ranked],
    )
    labels = [f"{r:.{(r < 1) + (r < 10)}f}\N{MULTIPLICATION SIGN}" for _, r in ranked]
    axes.bar_label(bars, labels, padding=3, size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ranked[0][1], 1) / 2, ranked[-1][1] * 1.5))
    axes.margins(y=0.02)
    axes.tick_params(left=False, labelsize=9)
    axes.xaxis.set_visible(False)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
