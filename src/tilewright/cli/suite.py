"""The benchmark suite: layers of real models, in families."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from tilewright.problem import Ints


@dataclass(frozen=True)
class Layer:
    """For `matmul` and `linear`, `n`, `k` and `c` are M, N and K. In `linear`, B is a transposed view."""

    family: str
    name: str
    op: str
    n: int
    c: int
    k: int
    size: Ints
    taps: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int

    @property
    def is_transposed(self) -> bool:
        return "transpose" in self.op


def _layer(row: dict[str, str]) -> Layer:
    stride, padding, dilation = (tuple(map(int, row[key].split("x"))) for key in ("stride", "pad", "dilation"))
    size, taps = (tuple(int(row[key]) for key in keys[-len(stride) :]) for keys in ("dhw", "trs"))
    n, c, k, groups = (int(row[key]) for key in ("n", "c", "k", "groups"))
    return Layer(row["family"], row["name"], row["op"], n, c, k, size, taps, stride, padding, dilation, groups)


def layers(names: Sequence[str] = ()) -> list[Layer]:
    """The layers with these names or in these families; with no name, all."""
    suite = [_layer(row) for row in csv.DictReader((files(__package__) / "suite.csv").read_text().splitlines())]
    families = dict.fromkeys(layer.family for layer in suite)
    for name in names:
        if name not in families and all(layer.name != name for layer in suite):
            raise ValueError(f"the suite has no family or layer {name!r}: its families are {', '.join(families)}")
    return [layer for layer in suite if not names or layer.family in names or layer.name in names]
