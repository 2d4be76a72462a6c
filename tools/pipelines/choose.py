"""Drawing a pipeline, mostly one that a loader accepts, and making a pipeline smaller."""

import json

from . import build, samples, sources


def pipeline(draw):
    chosen = {"rows": draw.choice([1, 7, 31, 32, 33, 64, 70, 70, 100, 150])}

    def maybe(chance, name, choices):
        if draw.random() < chance:
            chosen[name] = draw.choice(list(choices))

    groups = [sources.IN_CODE, sources.STREAMS, sources.HELD, ["list"], *[sources.STORED] * 2]
    source = chosen["source"] = draw.choice(list(draw.choice(groups)))
    maybe(0.15, "combined", sources.OF_ANY)
    if source not in sources.STREAMS:
        maybe(0.25, "combined", sources.COMBINED)
    combined = chosen.get("combined", "")
    is_stream = "interleave" in combined or (source in sources.STREAMS and combined != "cached")
    in_code = source in sources.IN_CODE or source in sources.STREAMS

    kinds = samples.TABLE if source in sources.STORED else samples.VALUES
    kinds = samples.JSON if source == "json-lines" else kinds
    kinds = ["int", "float32", "vector", "grid"] if source == "tensor-dataset" else kinds
    chosen["fields"] = [_field(draw, kinds) for _ in range(draw.randint(1, 3))]
    if in_code or source == "list":
        maybe(0.5, "holder", samples.HOLDERS)
    elif source == "json-lines":
        maybe(0.3, "holder", ["reordered", "lacking", "nested", "list", "bare"])
    elif source == "tensor-dataset":
        chosen["fields"] = chosen["fields"][:2]
    if source in sources.STORED:
        maybe(0.6, "layout", sources.LAYOUTS)
    if in_code:
        maybe(0.2, "source_draws", ["own", "globals"])
    if in_code or source == "json-lines":
        maybe(0.2, "bad_rows", [[0], [3, 40], [31, 32], list(range(8, 20))])

    groups = [build.ONE_TO_ONE, build.ONE_TO_MANY]
    if chosen.get("holder", "dict") in ("dict", "reordered", "lacking", "nested", "ordered-dict"):
        groups += [build.OF_FIELDS] * (source != "tensor-dataset")
    steps = [draw.choice(list(draw.choice(groups))) for _ in range(draw.choice([0, 0, 1, 1, 2, 3]))]
    chosen["transforms"] = steps
    maybe(0.15, "collate_fn", build.FUNCTIONS)
    if "collate_fn" not in chosen and source != "tensor-dataset":
        chosen["rules"] = [_rule(draw, field) for field in chosen["fields"]]
    maybe(0.2, "shuffle_window", [2, 7, 45, 1000])
    in_blocks = is_stream or "shuffle_window" in chosen or bool(build.ONE_TO_MANY.keys() & steps)

    if not is_stream:
        maybe(0.5, "order", ["shuffle"])
        maybe(0.2, "order", build.OF_ROWS)
        maybe(0.15 * (not in_blocks), "order", build.OF_BATCHES)
    maybe(0.95, "batch_size", [1, 3, 8, 8, 16, 32, 33, 50, 200])
    if chosen.get("order") not in build.OF_BATCHES:
        maybe(0.3, draw.choice(["pad_last", "drop_last"]), [True])
    maybe(0.2, "batches_per_epoch", [1, 3, 7])
    even = not in_blocks or "batches_per_epoch" in chosen
    maybe(0.3, "shard", [[0, 2, even], [1, 2, even], [2, 3, even], [1, 3, False]])
    maybe(0.8 if "bad_rows" in chosen or "fail" in steps else 0.05, "max_errors", [1, 3, 100, 100])
    maybe(0.7, "seed", [1, 2, 2**40])
    maybe(0.1, "index_field", ["index"])
    maybe(0.15, "backend", ["torch"])
    maybe(0.3, "epoch", [1, 5])
    maybe(0.2, "num_workers", [1, 2, 2])
    if "num_workers" in chosen:
        maybe(0.3, "prefetch_factor", [1, 5])
        # Threads share the global generators, so those draws would differ from run to run.
        maybe(0.5 * ("globals" not in json.dumps(chosen)), "threads", [True])

    maybe(0.8, "resume_after", range(1, 9))
    changes = [{"batch_size": 5}, {"shard": [1, 4, True]}, {"batches_per_epoch": 2}]
    maybe(0.5, "resume_with", changes[: 2 + ("batches_per_epoch" in chosen)])
    return chosen


def _field(draw, kinds):
    related = [kind for kind in draw.choice(samples.RELATED) if kind in kinds]
    if len(related) > 1 and draw.random() < 0.2:
        return "/".join([*draw.sample(related, 2), draw.choice(list(samples.WHEN))])
    return draw.choice(list(kinds))


def _rule(draw, field):
    if "ragged" in field and draw.random() < 0.9:
        return draw.choice(list(build.FOR_RAGGED))
    return draw.choice(list(build.RULES)) if draw.random() < 0.15 else None


def smaller(pipeline):
    """The pipelines that are one step simpler than this one."""
    for name in sorted(pipeline, key=lambda name: name != "num_workers"):  # Workers take longest.
        yield {key: value for key, value in pipeline.items() if key != name}
    fields, rules = pipeline.get("fields", []), pipeline.get("rules", [])
    for at, field in enumerate(fields):
        if len(fields) > 1:
            yield {**pipeline, "fields": _without(fields, at), "rules": _without(rules, at)}
        for kind in field.split("/")[:2] if "/" in field else ():
            yield {**pipeline, "fields": [*fields[:at], kind, *fields[at + 1 :]]}
    for at in range(len(steps := pipeline.get("transforms", []))):
        yield {**pipeline, "transforms": _without(steps, at)}
    for name in ("rows", "batch_size", "resume_after"):
        if pipeline.get(name, 1) > 1:
            yield {**pipeline, name: pipeline[name] // 2}


def _without(items, at):
    return items[:at] + items[at + 1 :]
