"""An attention whose heads are too wide for PyTorch's flash kernels, as two of our products and a softmax.

A decoder's has one head of 384 or 512. The scores stay in fp32, for a chunk of the queries at a time.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.api.matmul import matmul
from tilewright.autograd import operators
from tilewright.custom.jit import jit
from tilewright.kernels.passes import softmax
from tilewright.problem import VECTOR_BYTES, ceil_div, round_up
from tilewright.runtime import emulation
from tilewright.runtime.engines import engine_for
from tilewright.torch.inductor.user_calls import example
from tilewright.torch.layer import why_not_ours
from tilewright.torch.nodes import hint, same

WIDEST_FLASH_HEAD = 256

# A chunk's scores and shares.
MOST_CHUNK_BYTES = 48 << 20

# Fewer pairs of a query and a key are quicker in PyTorch's one launch.
LEAST_PAIRS = 2048 * 2048

_softmax = jit(softmax.softmax)

operators.library.define("attention(Tensor query, Tensor key, Tensor value, float scale, bool heads_inside) -> Tensor")


def _result(query: Any, key: Any, value: Any, scale: float, heads_inside: bool) -> Any:
    """The operands are (samples, heads, tokens, width). In memory the heads may lie inside the tokens."""
    samples, heads, tokens, _ = query.shape
    if heads_inside:
        return query.new_empty(samples, tokens, heads, value.shape[-1]).transpose(1, 2)
    return query.new_empty(samples, heads, tokens, value.shape[-1])


def _attention(query: Any, key: Any, value: Any, scale: float, heads_inside: bool) -> Any:
    result, (samples, heads, queries, _), keys = (
        _result(query, key, value, scale, heads_inside),
        query.shape,
        key.shape[2],
    )
    pitch = round_up(keys, VECTOR_BYTES // query.itemsize)
    chunks = ceil_div(queries * pitch * (4 + query.itemsize), MOST_CHUNK_BYTES)
    rows = min(round_up(ceil_div(queries, chunks), 128), queries)
    all_scores, all_shares = (
        query.new_empty(rows, pitch, dtype=each)[:, :keys] for each in (torch.float32, query.dtype)
    )
    for head in itertools.product(range(samples), range(heads)):
        key_columns, values = key[head].T, value[head]
        for chunk, out in zip(query[head].split(rows), result[head].split(rows), strict=True):
            scores, shares = (each if len(chunk) == rows else each[: len(chunk)] for each in (all_scores, all_shares))
            matmul(chunk, key_columns, alpha=scale, out=scores)
            _softmax(scores, shares)
            matmul(shares, values, alpha=1 / softmax.SCALE, out=out)
    return result


operators.library.impl("attention", torch.no_grad()(_attention), "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::attention", _result, lib=operators.library)


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[list[Any], Any, bool]:
    return [query, key, value], scale, attn_mask is None and dropout_p == 0 and is_causal is False


def _takes(result: Any, query: Any, key: Any, value: Any) -> bool:
    """Our products only tie with cuBLAS on Hopper, and have no derivative here."""
    operands = query, key, value
    if any(type(each) is not FakeTensor or each.dim() != 4 or each.dtype != result.dtype for each in operands):
        return False
    if result.requires_grad or result.itemsize != 2 or why_not_ours(*operands) or not isinstance(query.shape[3], int):
        return False
    engine = engine_for(result.device.index, emulation.chip)
    is_large = query.shape[3] > WIDEST_FLASH_HEAD and hint(query.shape[2]) * hint(key.shape[2]) >= LEAST_PAIRS
    is_alike = same((*query.shape[:2], *key.shape[:3]), (*key.shape[:2], *value.shape[:3]))
    return bool(is_large and is_alike and engine and engine.chip.target == "sm90")


def replace_attention(graph: Any) -> None:
    for node in [each for each in graph.nodes if each.target is F.scaled_dot_product_attention]:
        operands, scale, is_plain = _arguments(*node.args, **node.kwargs)
        result = example(node)
        if not is_plain or not isinstance(scale, float | None) or not _takes(result, *map(example, operands)):
            continue
        heads_inside = not result.is_contiguous()
        if not heads_inside or result.transpose(1, 2).is_contiguous():
            scale = example(operands[0]).shape[3] ** -0.5 if scale is None else scale
            node.target, node.kwargs = torch.ops.tilewright.attention.default, {}
            node.args = *operands, scale, heads_inside
