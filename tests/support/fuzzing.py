"""Hypothesis, seeded, and values for any of the model's types."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from msgspec import inspect

AWKWARD = ["", " ", "\0", "../..", "/", "n0", "1", "%s{}", "'; --", "\x1b[2J", "é" * 300, "10.0.0.1", "::1"]


def seeded(examples):
    """FUZZ=20 tries twenty times as many, drawn afresh."""
    factor = int(os.environ.get("FUZZ", "0"))
    return settings(
        max_examples=examples * max(1, factor),
        derandomize=not factor,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def wire_values(kind):
    """What MessagePack could carry for that type. Small numbers come often, since they name real ranks."""
    return _values(inspect.type_info(kind))


def _values(kind):
    match kind:
        case inspect.StructType(array_like=True):
            return st.tuples(*(_values(field.type) for field in kind.fields))
        case inspect.StructType():
            required = {field.name: _values(field.type) for field in kind.fields if field.required}
            optional = {field.name: _values(field.type) for field in kind.fields if not field.required}
            tag = {kind.tag_field: st.just(kind.tag)} if kind.tag else {}
            return st.fixed_dictionaries(required | tag, optional=optional)
        case inspect.UnionType():
            return st.one_of(*map(_values, kind.types))
        case inspect.ListType() | inspect.VarTupleType():
            return st.lists(_values(kind.item_type), max_size=2)
        case inspect.TupleType():
            return st.tuples(*map(_values, kind.item_types))
        case inspect.DictType():
            return st.dictionaries(_values(kind.key_type), _values(kind.value_type), max_size=2)
        case inspect.EnumType():
            return st.sampled_from([member.value for member in kind.cls])
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.StrType(pattern=None):
            return st.sampled_from(AWKWARD) | st.text(max_size=8)
        case inspect.StrType():
            return st.sampled_from(["0" * 64, "a" * 64])  # a name, and a digest
        case inspect.IntType():
            return st.integers(0, 3) | st.sampled_from([-1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)])
        case inspect.FloatType():
            return st.floats(0, 10) | st.floats()
        case inspect.BytesType():
            return st.binary(max_size=80)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
    raise NotImplementedError(kind)
