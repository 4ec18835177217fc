"""Bad input raises before any launch, naming the argument. What is not built yet says so."""

import numpy as np
import pytest
import torch

import tilewright as tw


def ones(*shape, dtype=np.float16):
    return np.ones((shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)


X, W, Y = ones(1, 8, 6, 6), ones(16, 8, 3, 3), ones(1, 16, 4, 4)
INT8 = {"input": X.astype(np.int8), "weight": W.astype(np.int8)}
A, B = np.ones((4, 8), np.float16), np.ones((8, 16), np.float16)


def refused(function, arguments, error, message):
    with tw.emulate("sm90") as run, pytest.raises(error, match=message):
        function(**arguments)
    assert not run.launches


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [[1.0]]}, TypeError, "input must be .* not list"),
        ({"weight": None}, TypeError, "weight must be .* not NoneType"),
        ({"weight": torch.from_numpy(W)}, TypeError, "weight is a PyTorch array, but input is a NumPy"),
        ({"input": X.astype(np.float64)}, TypeError, "input must be .* not float64"),
        ({"input": X.astype(">f2")}, TypeError, "input must .* byte order"),
        ({"weight": W.astype("bfloat16")}, TypeError, "weight is bfloat16, but input is float16"),
        ({"input": X[0, 0]}, ValueError, r"input must have shape .* not \(6, 6\)"),
        ({"weight": W[0]}, ValueError, r"weight must have shape .* not \(8, 3, 3\)"),
        ({"weight": W[:, :, :0]}, ValueError, "at least one tap"),
        ({"weight": W[:, :4]}, ValueError, "needs 4 channels, but input .* has 8"),
        ({"bias": np.ones(8, np.float16)}, ValueError, r"bias must have shape \(16,\), not \(8,\)"),
        ({"bias": np.ones(16, np.int32)}, TypeError, "bias must be .* not int32"),
        ({"stride": 0}, ValueError, "stride must be at least 1 .* not 0"),
        ({"stride": 1.0}, TypeError, "stride takes integers, not 1.0"),
        ({"stride": {}}, TypeError, "stride takes integers, not {}"),
        ({"stride": (1, 2, 3)}, ValueError, r"stride must be .* not \(1, 2, 3\)"),
        ({"stride": 2**31}, ValueError, "stride must be .* below 2\\^31"),
        ({"padding": [1, -1]}, ValueError, r"padding must be at least 0 .* not \(1, -1\)"),
        ({"padding": 2**30}, ValueError, "every extent of the output"),
        ({"padding": "full"}, ValueError, "padding must be one of .* not 'full'"),
        ({"dilation": 3}, ValueError, r"dilation=3 spans \(7, 7\), which is larger"),
        ({"padding": ((1, 2, 3), 0)}, ValueError, r"must be \(before, after\) pairs, not \(\(1, 2, 3\), 0\)"),
        ({"padding": 6, "padding_mode": "reflect"}, ValueError, "padding=6 is too wide for padding_mode='reflect'"),
        ({"padding": 7, "padding_mode": "circular"}, ValueError, "padding=7 is too wide"),
        ({"input": X[:, :, :0], "padding": 2, "padding_mode": "replicate"}, ValueError, "too wide"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"groups": 3}, ValueError, "groups=3 does not divide"),
        ({"padding_mode": "mirror"}, ValueError, "padding_mode must be one of .* not 'mirror'"),
        ({"precision": "high"}, ValueError, "precision must be one of .* not 'high'"),
        ({"accumulate": "fp64"}, ValueError, "accumulate must be one of .* not 'fp64'"),
        ({"alpha": "2"}, TypeError, "alpha must be .* not str"),
        ({"alpha": np.ones(8, np.float32)}, ValueError, r"alpha must be a number, or have shape \(16,\) .* not \(8,\)"),
        ({"alpha": np.ones(16)}, TypeError, "alpha must be float32 or float16, not float64"),
        ({"beta": None}, TypeError, "beta must be a number, not None"),
        ({"residual": X}, ValueError, r"residual of shape \(1, 8, 6, 6\) does not broadcast to .* \(1, 16, 4, 4\)"),
        ({"residual": Y[None]}, ValueError, "does not broadcast"),
        ({"residual": Y.astype(np.int8)}, TypeError, "residual must be float32 or float16, not int8"),
        ({"residual": Y, "out_layout": "NC4HW4"}, ValueError, "residual must be in out_layout NC4HW4"),
        ({"activation": "elu"}, ValueError, "activation must be a function or one of relu, .* not 'elu'"),
        ({"activation": 3}, TypeError, "activation must be a name, .* not 3"),
        ({"activation": ("relu", 0.1)}, ValueError, "'relu' takes up to 0 numbers"),
        ({"activation": ("leaky_relu", "steep")}, ValueError, "'leaky_relu' takes up to 1 numbers"),
        ({"out": X}, ValueError, r"out must have shape \(1, 16, 4, 4\), not \(1, 8, 6, 6\)"),
        ({"out": Y.astype(np.float64)}, TypeError, "out must be .* not float64"),
        ({"out": Y, "out_dtype": "float32"}, TypeError, "out is float16, but out_dtype is float32"),
        ({"out": np.broadcast_to(Y, Y.shape)}, ValueError, "out is read-only"),
        ({"out": np.broadcast_to(Y[:, :1], Y.shape)}, ValueError, "out has elements that share memory"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be .* not int32"),
        ({"out_dtype": "half-ish"}, TypeError, "out_dtype must be a PyTorch or NumPy type, .* not 'half-ish'"),
        ({"in_layout": "COL32"}, ValueError, "in_layout must be one of .* not 'COL32'"),
        ({"in_layout": "NC4HW4"}, ValueError, "input in layout NC4HW4 must have 5 dimensions, the last of size 4"),
        ({"input": tw.to_layout(X[:, :4], "NC4HW4"), "in_layout": "NC4HW4"}, ValueError, "needs 8 channels, .* has 4"),
        (INT8 | {"alpha": 2.0}, TypeError, "int32 output stays in integers, so alpha must be an int"),
        (INT8 | {"alpha": np.ones(16, np.float32)}, TypeError, "alpha for an int32 output must be int32, not float32"),
        (INT8 | {"bias": np.ones(16, np.float32)}, TypeError, "bias for an int32 output must be int32"),
        (INT8 | {"residual": Y.astype(np.int32), "beta": 0.5}, TypeError, "beta must be an int"),
        (INT8 | {"activation": "leaky_relu"}, TypeError, "int32 output stays in integers, so activation"),
        (INT8 | {"weight": W.astype("float8_e5m2")}, TypeError, "weight is float8_e5m2, but input is int8"),
    ],
)
def test_bad_convolutions(changes, error, message):
    tw.conv2d(X, W)
    refused(tw.conv2d, {"input": X, "weight": W} | changes, error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B[:5]}, ValueError, r"a of shape \(4, 8\) .* b of shape \(5, 16\)"),
        ({"a": np.ones((), np.float16)}, ValueError, "at least one dimension"),
        ({"a": np.broadcast_to(A[:1], (2**31, 8))}, ValueError, "every extent of a"),
        ({"b": B.astype(np.float32)}, TypeError, "b is float32, but a is float16"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "do not broadcast"),
        ({"bias": A[0]}, ValueError, r"bias must have shape \(16,\)"),
    ],
)
def test_bad_products(changes, error, message):
    refused(tw.matmul, {"a": A, "b": B} | changes, error, message)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [(("sm91",), ValueError, "'sm91'"), (("sm90", 0), ValueError, "sms .* not 0"), (("sm90", 1.5), TypeError, "1.5")],
)
def test_bad_emulations(arguments, error, message):
    with pytest.raises(error, match=message), tw.emulate(*arguments):
        pass
