"""Activations: Python functions of one value, traced into a list of steps that kernels and the host path both follow.

The steps bear the names of NumPy's functions, so whatever can be traced also runs on a NumPy array as it is. A
convolution's activation may also take terms for each channel, and sum over the channels, which are then the last axis.
"""

from __future__ import annotations

import math
import numbers
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("bitwise_and", "bitwise_or", "invert")
_EXACT = ("add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum")
_MATHS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "floor", "rint")
REDUCTIONS = ("sum", "mean")
_ALLOWED = "+ - * / **, comparisons, & | ~, abs, and NumPy's " + ", ".join(
    ("where", "clip", "maximum", "minimum", *_MATHS, *REDUCTIONS)
)

# The names of an activation's arrays, which have a value for each channel. Among its parameters, each stands for one.
TERMS = ("term_0", "term_1", "term_2")

# A function's name and the steps that give its arguments, "constant" and a number, or "term" and a name. Step 0 is the
# input. In a derivative, the step "gradient" is that of the activation's result.
Step = tuple[Any, ...]


@dataclass(frozen=True)
class Activation:
    steps: tuple[Step, ...]
    result: int

    def every_step(
        self,
        value: Any,
        function_named: Callable[[str], Callable[..., Any]],
        constant: Any,
        gradient: Any = None,
        terms: Mapping[str, Any] = {},
    ) -> list[Any]:
        values = [value]
        for name, *arguments in self.steps:
            if name == "gradient":
                values.append(gradient)
            elif name == "term":
                values.append(terms[arguments[0]])
            elif name == "constant":
                values.append(constant(*arguments))
            else:
                values.append(function_named(name)(*(values[step] for step in arguments)))
        return values

    def follow(self, *arguments: Any, **keywords: Any) -> Any:
        """The result alone, from the arguments of `every_step`."""
        return self.every_step(*arguments, **keywords)[self.result]

    @cached_property
    def sums_channels(self) -> bool:
        return any(name in REDUCTIONS for name, *_ in self.steps)

    @property
    def term_names(self) -> set[str]:
        return {arguments[0] for name, *arguments in self.steps if name == "term"}

    @property
    def keeps_integers(self) -> bool:
        exact = (*_EXACT, *COMPARISONS, *LOGIC, "where", "term")
        return all(
            first % 1 == 0 and abs(first) < 2**31 if name == "constant" else name in exact
            for name, first, *_ in self.steps
        )


class _Traced(NDArrayOperatorsMixin):
    """Stands for a number, or for a condition, and records what is done with it."""

    def __init__(self, steps: list[Step], step: int, is_condition: bool = False) -> None:
        self.steps, self.step, self.is_condition = steps, step, is_condition

    def _record(self, name: str, *arguments: Any) -> _Traced:
        self.steps.append((name, *arguments))
        return _Traced(self.steps, len(self.steps), name in COMPARISONS or name in LOGIC)

    def number(self, value: Any) -> int:
        """The step that gives this value as a number."""
        if isinstance(value, _Traced) and value.steps is self.steps:
            return self._where(value, 1, 0).step if value.is_condition else value.step
        if not isinstance(value, numbers.Real):
            raise TypeError(f"it can mix its argument only with numbers, not with {type(value).__name__}")
        return self.constant(value).step

    def constant(self, value: Any) -> _Traced:
        return self._record("constant", float(value))

    def _where(self, condition: Any, chosen: Any, other: Any) -> _Traced:
        return self._record("where", _condition(condition), self.number(chosen), self.number(other))

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or keywords.keys() - {"out"}:
            raise TypeError(f"{name} takes only values here")
        if name == "power":
            return _power(*values)
        if name in LOGIC:
            return self._record(name, *map(_condition, values))
        if name not in (*_EXACT, *COMPARISONS, *_MATHS, "divide"):
            raise TypeError(f"kernels have no {name}")
        return self._record(name, *map(self.number, values))

    def __array_function__(self, function: Any, types: Any, values: Any, keywords: Any) -> Any:
        if function is np.where:
            return self._where(*values, **keywords)
        if function is np.clip:
            return _clip(*values, **keywords)
        if function.__name__ in REDUCTIONS:
            return self._reduced(function.__name__, *values, **keywords)
        raise TypeError(f"kernels have no {function.__name__}")

    def _reduced(self, name: str, value: Any, axis: Any = None, *, keepdims: bool = False) -> _Traced:
        if axis != -1 or not keepdims:
            raise TypeError(f"{name} runs over the channels, and so needs axis=-1 and keepdims=True")
        return self._record(name, self.number(value))

    def parameter(self, given: Any) -> Any:
        """A function's argument, from a number or the name of a term."""
        return self._record("term", given) if isinstance(given, str) else given

    def __bool__(self) -> NoReturn:
        raise TypeError("if, and, or, min and max need a value that is not known until the kernel runs")

    def __float__(self) -> NoReturn:
        raise TypeError("float() and the math module need a value that is not known until the kernel runs")


def _condition(value: Any) -> int:
    if not (isinstance(value, _Traced) and value.is_condition):
        raise TypeError("where, &, | and ~ need comparisons of the argument")
    return value.step


def _clip(value: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        value = value if bound is None else limit(value, bound)
    return value


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, _Traced) or exponent % 1:
        return np.exp2(exponent * np.log2(base))
    if exponent < 0:
        return 1 / _power(base, -exponent)
    if exponent < 2:
        return base if exponent else 1
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _culprit(function: Callable[..., Any], error: Exception) -> str:
    """The last line of the function's own file that ran."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    if own:
        return f'{own[-1].filename}, line {own[-1].lineno}, in "{own[-1].line}"'
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(function)


def traced(function: Callable[..., Any], *parameters: float | str) -> Activation:
    value = _Traced([], 0)
    try:
        result = value.number(function(value, *map(value.parameter, parameters)))
    except Exception as error:
        where = _culprit(function, error)
        raise TypeError(f"activation cannot be traced at {where}: {error}. It may use {_ALLOWED}") from error
    return Activation(tuple(value.steps), result)


def traced_derivative(function: Callable[[Any, Any], Any]) -> Activation:
    """From a function of an activation's argument and of its result's gradient, which gives the argument's gradient."""
    return traced(lambda x: function(x, x._record("gradient")))


def from_steps(steps: tuple[Step, ...], result: int) -> Activation:
    """From a file. Its steps become code, so each must be one that tracing could have made."""
    functions = *_EXACT, *COMPARISONS, *LOGIC, *_MATHS, *REDUCTIONS, "divide", "where", "gradient"
    for count, (name, *arguments) in enumerate(steps, 1):
        if name == "constant":
            is_valid = [*map(type, arguments)] in ([float], [int])
        elif name == "term":
            is_valid = len(arguments) == 1 and arguments[0] in TERMS
        else:
            is_valid = name in functions and all(type(each) is int and 0 <= each < count for each in arguments)
        if not is_valid:
            raise ValueError(f"an activation cannot have the step {(name, *arguments)!r}")
    return Activation(steps, result)


def _leaky_relu(x: Any, slope: float = 0.01) -> Any:
    return np.where(x > 0, x, slope * x)


def _snake(x: Any, frequency: Any = 1.0) -> Any:
    return x + np.sin(frequency * x) ** 2 / (frequency + 1e-9)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


# A minimax fit to log2 of the normal distribution's tail beyond |x|, the highest power first. It is within 1e-6 of the
# tail everywhere, for one exponential where erf would take a division too.
_LOG_TAIL = (-0.00049878621, 0.0072738698, -0.052329375, -0.45941642, -1.1510593, -1.0)


def normal_tail(x: Any) -> Any:
    """The normal distribution's weight beyond |x|."""
    size, (log_tail, *rest) = abs(x), _LOG_TAIL
    for coefficient in rest:
        log_tail = log_tail * size + coefficient
    return np.exp2(log_tail)


def _gelu(x: Any) -> Any:
    tail = normal_tail(x)
    return x * np.where(x < 0, tail, 1 - tail)


_GELU_SLOPE = math.sqrt(8 / math.pi)

# A function's arguments after the first are its parameters, and need defaults.
NAMED: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid(x * (_GELU_SLOPE + 0.044715 * _GELU_SLOPE * (x * x))),
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    "sigmoid": _sigmoid,
    "tanh": lambda x: np.tanh(x),
    "snake": _snake,
}

channel_mean = partial(np.mean, axis=-1, keepdims=True)


def _rms_norm(x: Any, weight: Any = 1.0, eps: Any = 1e-5) -> Any:
    return x / np.sqrt(channel_mean(x * x) + eps) * weight


def _layer_norm(x: Any, weight: Any = 1.0, bias: Any = 0.0, eps: Any = 1e-5) -> Any:
    return _rms_norm(x - channel_mean(x), weight, eps) + bias


CHANNEL_NORMS: dict[str, Callable[..., Any]] = {"rms_norm": _rms_norm, "layer_norm": _layer_norm}


def _apply(value: Any, function: Callable[[Any], Any]) -> Any:
    return function(value)


def _with_parameters(function: Callable[..., Any], parameters: list[Any], x: Any) -> Any:
    return function(x, *(x.parameter(each) for each in parameters))


def _function_for(given: Any) -> Callable[[Any], Any]:
    first, *rest = given if isinstance(given, tuple | list) and given else (given,)
    if isinstance(first, tuple | list):
        return partial(reduce, _apply, [*map(_function_for, given)])
    if not (isinstance(first, str) or callable(first)):
        raise TypeError(f"activation must be a name, a (name, parameter) pair or a function, not {given!r}")
    if (function := first if callable(first) else (known := NAMED | CHANNEL_NORMS).get(first)) is None:
        raise ValueError(f"activation must be a function or one of {', '.join(known)}, not {first!r}")
    most = len(rest) if callable(first) else len(function.__defaults__ or ())
    if len(rest) > most or not all(
        isinstance(each, numbers.Real) or (isinstance(each, str) and each in TERMS) for each in rest
    ):
        raise ValueError(f"activation {first!r} takes up to {most} numbers or arrays as parameters, but got {given!r}")
    return partial(_with_parameters, function, rest)


def named(given: Any) -> Activation:
    """From a name or a function, alone or with its parameters, or from several of those in turn."""
    return traced(_function_for(given))


def resolved(given: Any) -> Activation | None:
    """From what a call has: nothing, a function that has been traced, or what `named` takes."""
    return given if given is None or isinstance(given, Activation) else named(given)


def of_one_value(name: str, given: Any) -> Activation | None:
    """The same, for an argument that can have neither terms nor sums."""
    if (found := resolved(given)) and (found.term_names or found.sums_channels):
        raise ValueError(f"{name} must be a function of one value, with no arrays and no sum over the channels")
    return found
