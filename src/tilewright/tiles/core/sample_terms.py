"""Small arrays of (samples or 1, columns), such as a prologue's scale or a norm's mean, as a kernel reads them."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.lang import Type, Value, element_type, i64, load, parameter, pointer, u32x4, unpack
from tilewright.problem import Problem, Tensor

# Each array's name and type.
TermTypes = tuple[tuple[str, Type], ...]


def term_types(terms: Iterable[Tensor]) -> TermTypes:
    return tuple((each.name, element_type(each.dtype)) for each in terms)


class SampleTerms:
    """The operand of this name. An axis of size 1 serves any index."""

    def __init__(self, name: str, type: Type) -> None:
        def stride_bytes(problem: Problem, axis: int) -> int:
            size, stride = next(each for each in problem.operands if each.name == name).axes[axis]
            return stride * type.bytes if size > 1 else 0

        self._type, self._start = type, pointer(name)
        self._sample_bytes = parameter(f"{name}_sample_bytes", lambda problem: stride_bytes(problem, 0), i64)
        self._column_bytes = parameter(f"{name}_column_bytes", lambda problem: stride_bytes(problem, 1), i64)

    def _address(self, sample: Value, column: Value) -> Value:
        return self._start + sample.to(i64) * self._sample_bytes + column.to(i64) * self._column_bytes

    def load(self, sample: Value, column: Value, exists: Value) -> Value:
        """In its own type, so that nothing waits for the load yet."""
        return load(self._type, self._address(sample, column), exists)

    def load_run(self, sample: Value, column: Value, exists: Value, count: int) -> list[Value]:
        """So many terms, which must be adjacent and fill aligned vectors."""
        start, offsets = self._address(sample, column), range(0, count * self._type.bytes, u32x4.bytes)
        return [term for offset in offsets for term in unpack(load(u32x4, start + offset, exists), self._type)]
