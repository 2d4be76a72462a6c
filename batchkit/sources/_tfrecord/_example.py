"""A ``tf.train.Example`` or ``SequenceExample`` as a dict, parsed by protobuf."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, require

# TensorFlow's messages, each with its fields' names and types in the order of their numbers. On
# the wire a map is a list of pairs, and an Example is a SequenceExample that has only a context.
_MESSAGES = {
    "Bytes": ["value bytes*"],
    "Floats": ["value float*"],
    "Integers": ["value int64*"],
    "Feature": ["bytes Bytes", "float32 Floats", "int64 Integers"],
    "Steps": ["steps Feature*"],
    "NamedFeature": ["name string", "feature Feature"],
    "NamedSteps": ["name string", "feature Steps"],
    "Context": ["pairs NamedFeature*"],
    "Sequences": ["pairs NamedSteps*"],
    "Example": ["context Context", "sequences Sequences"],
}


@functools.cache
def example_class() -> Any:
    pb2, pools, factory = (
        require(f"google.protobuf.{name}", "TFRecord", SourceError, pip="protobuf")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        made = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(map(str.split, fields), 1):
            label = "LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL"
            kind = kind.rstrip("*")
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            choice = {"oneof_index": 0} if message == "Feature" else {}
            made.field.add(name=name, number=number, label=label, **typed, **choice)
        if message == "Feature":
            made.oneof_decl.add(name="kind")
    (pool := pools.DescriptorPool()).Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(data: bytes) -> dict[str, Any]:
    example = example_class().FromString(data)
    # protobuf passes over the fields of any other message, which would leave an empty row.
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:
        raise ValueError("it has the fields of another message")
    context = {pair.name: _values(pair.feature) for pair in example.context.pairs}
    sequences = {p.name: list(map(_values, p.feature.steps)) for p in example.sequences.pairs}
    if shared := sorted(context.keys() & sequences.keys()):
        raise ValueError(f"{shared[0]!r} names both a feature and a list of features")
    return dict(sorted((context | sequences).items()))  # Writers give a map in any order.


def _values(feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = getattr(feature, kind).value
    return list(values) if kind == "bytes" else np.array(values, kind)
