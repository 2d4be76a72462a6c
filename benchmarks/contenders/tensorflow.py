from collections.abc import Generator, Sequence
from typing import Any

from .. import by_hand
from ..race import Contender
from ..workloads import Sample


def load(
    dataset: Sequence[Sample], batch_size: int, source: str, prefetch: int
) -> Generator[Any, None, None]:
    import tensorflow as tf

    batches = by_hand.Batches(dataset, batch_size)
    dtypes = {name: tf.as_dtype(array.dtype) for name, array in batches[0].items()}
    if source == "from_generator":
        stream = tf.data.Dataset.from_generator(
            lambda: (batches[step] for step in range(by_hand.ENDLESS)),
            output_signature={name: tf.TensorSpec(None, dtype) for name, dtype in dtypes.items()},
        )
    elif source == "gather":
        columns = {name: tf.constant(array) for name, array in by_hand.stack(dataset).items()}
        rows, steps = len(dataset), len(dataset) // batch_size
        stream = (
            tf.data.Dataset.range(by_hand.ENDLESS)
            .map(lambda _: tf.reshape(tf.random.shuffle(tf.range(rows)), (steps, batch_size)))
            .unbatch()
            .map(lambda at: {name: tf.gather(column, at) for name, column in columns.items()})
        )
    else:

        def fetch(step: Any) -> dict[str, Any]:
            arrays = tf.numpy_function(
                lambda at: list(batches[at].values()), [step], list(dtypes.values())
            )
            return dict(zip(dtypes, tf.nest.flatten(arrays)))

        calls = {"numpy_function": None, "parallel numpy_function": 2}[source]
        stream = tf.data.Dataset.range(by_hand.ENDLESS).map(fetch, num_parallel_calls=calls)
    # Unlike a tensor's own numpy(), this iterator does not copy.
    yield from (stream.prefetch(prefetch) if prefetch else stream).as_numpy_iterator()


def data(source: str, prefetch: int) -> Contender:
    settings = {"source": source, "prefetch": prefetch}
    return Contender("tf.data", load, settings, ("tensorflow",), prefetch + 2)
