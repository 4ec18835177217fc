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
from tilewright.ops.execute import call, saved_calls
from tilewright.problem import VECTOR_BYTES, ceil_div, round_up
from tilewright.runtime import emulation
from tilewright.runtime.engines import engine_for
from tilewright.torch.layer import why_not_ours
from tilewright.torch.nodes import hint, same

WIDEST_FLASH_HEAD = 256

# A chunk's scores and shares take so much, unless that leaves so few queries that reading the keys would set the pace.
CHUNK_BYTES, LEAST_CHUNK_QUERIES = 48 << 20, 512

# Fewer pairs of a query and a key are quicker in PyTorch's one launch.
LEAST_PAIRS = 2048 * 2048

_softmax_kernel = jit(softmax.softmax)

operators.library.define("attention(Tensor query, Tensor key, Tensor value, float? scale, bool heads_inside) -> Tensor")
ATTENTION = torch.ops.tilewright.attention.default


def _result(query: Any, key: Any, value: Any, scale: float | None, heads_inside: bool) -> Any:
    """The operands are (samples, heads, tokens, width). In memory the heads may lie inside the tokens."""
    samples, heads, tokens, _ = query.shape
    if heads_inside:
        return query.new_empty(samples, tokens, heads, value.shape[-1]).transpose(1, 2)
    return query.new_empty(samples, heads, tokens, value.shape[-1])


def _softmax(scores: Any, shares: Any) -> None:
    """An exported program may also run on the host."""
    if scores.is_cuda or emulation.chip:
        _softmax_kernel(scores, shares)
    else:
        shares.copy_(torch._safe_softmax(scores, -1) * softmax.SCALE)


def _attention(query: Any, key: Any, value: Any, scale: float | None, heads_inside: bool) -> Any:
    result, (samples, heads, queries, _), keys = (
        _result(query, key, value, scale, heads_inside),
        query.shape,
        key.shape[2],
    )
    pitch = round_up(keys, VECTOR_BYTES // query.itemsize)
    chunks = ceil_div(queries * pitch * (4 + query.itemsize), CHUNK_BYTES)
    rows = min(max(round_up(ceil_div(queries, chunks), 128), LEAST_CHUNK_QUERIES), queries)
    all_scores, all_shares = (
        query.new_empty(rows, pitch, dtype=each)[:, :keys] for each in (torch.float32, query.dtype)
    )
    arrays = call.described_arrays(names := ("scores", "shares"), call.plain_arrays(names, [all_scores, all_shares])[1])
    saved_calls.enter(saved_calls.SavedCall("softmax", tuple(arrays.values())))
    for head in itertools.product(range(samples), range(heads)):
        key_columns, values = key[head].T, value[head]
        for chunk, out in zip(query[head].split(rows), result[head].split(rows), strict=True):
            scores, shares = (each if len(chunk) == rows else each[: len(chunk)] for each in (all_scores, all_shares))
            matmul(chunk, key_columns, alpha=query.shape[3] ** -0.5 if scale is None else scale, out=scores)
            _softmax(scores, shares)
            matmul(shares, values, alpha=1 / softmax.SCALE, out=out)
    return result


operators.library.impl("attention", torch.no_grad()(_attention), "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::attention", _result, lib=operators.library)


def read_arguments(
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


def is_quicker(query: Any, key: Any, value: Any) -> bool:
    """Our products only tie with cuBLAS on Hopper, and have no derivative here. The tensors need no memory."""
    operands = query, key, value
    if any(
        each.dim() != 4 or each.dtype != query.dtype or (each.requires_grad and torch.is_grad_enabled())
        for each in operands
    ):
        return False
    if query.itemsize != 2 or why_not_ours(*operands) or hint(query.shape[3]) <= WIDEST_FLASH_HEAD:
        return False
    engine = engine_for(query.device.index, emulation.chip)
    is_alike = same((*query.shape[:2], *key.shape[:3]), (*key.shape[:2], *value.shape[:3]))
    is_large = hint(query.shape[2]) * hint(key.shape[2]) >= LEAST_PAIRS
    return bool(is_large and is_alike and engine and engine.chip.target == "sm90")


def quickest(query: Any, key: Any, value: Any, scale: float | None) -> Any:
    if is_quicker(query, key, value):
        return ATTENTION(query, key, value, scale, False)
    return F.scaled_dot_product_attention(query, key, value, scale=scale)


def replace_attention(graph: Any) -> None:
    """In Dynamo's graph. The result keeps PyTorch's layout."""
    for node in [each for each in graph.nodes if each.target is F.scaled_dot_product_attention]:
        operands, scale, is_plain = read_arguments(*node.args, **node.kwargs)
        result, *examples = (each.meta["example_value"] for each in (node, *operands))
        is_plain &= isinstance(scale, float | None) and all(type(each) is FakeTensor for each in examples)
        if is_plain and not result.requires_grad and result.dtype == examples[0].dtype:
            heads_inside = not result.is_contiguous()
            if is_quicker(*(each.detach() for each in examples)) and (
                not heads_inside or result.transpose(1, 2).is_contiguous()
            ):
                node.target, node.args, node.kwargs = ATTENTION, (*operands, scale, heads_inside), {}
