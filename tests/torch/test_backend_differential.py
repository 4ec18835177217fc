"""Drawn graphs around convolutions and products, through the backend and in eager PyTorch.

Values, Infs, NaNs, types and strides must agree, in results and in gradients. The operands are small integers, which
every type multiplies exactly, so that comparisons and roundings have one right answer. A new rewrite adds its steps to
`STEPS`, and `--draws 10` takes ten times as many graphs.
"""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from nonfinite import assert_same_values, plant
from operators import in_memory_order
from support import TOLERANCES, Place, ieee_convolutions

import tilewright as tw
from tilewright.ops.execute import call, norm_call
from tilewright.torch.inductor import transposes

CHANNELS = 8

# How many graphs are compiled as one, for inference and for training. Much of a compilation's time is fixed.
GRAPHS = {False: 8, True: 2}


class Draw(random.Random):
    """Each step is drawn as a function of the value so far and of the graph's `inputs`, to which it may add."""

    def __init__(self, seed, place, training):
        super().__init__(seed)
        self.place, self.training, self.inputs = place, training, []
        self.dtype = self.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        # PyTorch's own kernels differ on what padding makes of a gradient that is not finite.
        self.special = not training and self.random() < 0.5

    def input(self, *shape, dtype=None, special=False, most=2):
        tensor = torch.randint(-most, most + 1, shape, device=self.place.device).to(dtype or self.dtype)
        if len(shape) == 4 and self.random() < 0.3:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        if special and self.special and tensor.is_floating_point():
            plant(tensor, self, count=2)
        self.inputs.append(tensor.requires_grad_(self.training and tensor.is_floating_point()))
        return len(self.inputs) - 1

    def convolution(self):
        taps, groups = self.choice([1, 3]), self.choice([1, 1, CHANNELS])
        w, b = self.input(CHANNELS, CHANNELS // groups, taps, taps, most=1), self.choice([None, self.input(CHANNELS)])
        mode = self.choice([None, None, "constant", "reflect", "replicate", "circular"])
        sides = self.choice([(1, 1, 1, 1), (2, 0, 0, 2)]) if taps == 3 else (0, 0)

        def step(y, inputs):
            bias = None if b is None else inputs[b]
            if mode and taps == 3:
                return F.conv2d(F.pad(y, sides, mode), inputs[w], bias, groups=groups)
            return F.conv2d(y, inputs[w], bias, padding=taps // 2, groups=groups)

        return step

    def linear(self):
        w, b = self.input(CHANNELS, CHANNELS, most=1), self.input(CHANNELS)
        return lambda y, inputs: F.linear(y.permute(0, 2, 3, 1), inputs[w], inputs[b]).permute(0, 3, 1, 2)

    def broadcast(self):
        """Divisors are 0, 1, 2 and their opposites, so quotients are exact too."""
        shape = self.choice([(CHANNELS, 1, 1)] * 4 + [(), (2, CHANNELS, 1, 1), (2, CHANNELS, 4, 6), (6,)])
        operation = self.choice([torch.add, torch.add, torch.sub, torch.mul, *[torch.div] * self.special])
        dtype = self.choice([None] * 4 + [torch.int32, torch.bool]) if operation is not torch.sub else None
        other = self.input(*shape, dtype=dtype, special=len(shape) > 0)
        return lambda y, inputs: operation(y, inputs[other])

    def number(self):
        operation, number = self.choice([torch.add, torch.sub, torch.mul, torch.div]), self.choice([1, 2, -0.5])
        # Inductor itself drops a product with 0.
        number = self.choice([number, math.inf if operation is torch.mul else 0]) if self.special else number
        return lambda y, inputs: operation(y, number)

    def rounding(self):
        """To whole numbers, by a constant too large for fractions. Inductor itself does not round 16-bit values so."""
        large = 1.5 * 2**23 if self.dtype == torch.float32 else 2
        return lambda y, inputs: (y * 0.25 + large) - large

    def converted_residual(self):
        other, dtype = self.input(2, CHANNELS, 4, 6), self.choice([torch.int32, torch.bool])
        return lambda y, inputs: y + (inputs[other] * 0.75).to(dtype)

    def masks(self):
        return self.choice(
            [
                lambda y, inputs: y * ((y > 0) + (y > 1)),
                lambda y, inputs: y * ((y > 0) * (y < 3)) + (y <= -1),
                lambda y, inputs: torch.where(torch.maximum(y > 1, y < -1), y, -y),
                lambda y, inputs: (y > 0).to(y.dtype) + (y >= 2).to(y.dtype) + y,
                lambda y, inputs: y + (y * 0.75).to(torch.int32).clamp(-4, 4) if not self.special else y,
            ]
        )

    def activation(self):
        function = self.choice([F.relu, F.relu6, torch.abs, lambda y: F.leaky_relu(y, 0.5), lambda y: y.clamp(-3, 5)])
        return lambda y, inputs: function(y)

    def view(self):
        return self.choice(
            [
                lambda y, inputs: y.contiguous().view(2, -1).flip(1).view(y.shape),
                lambda y, inputs: y.transpose(2, 3).reshape(y.shape),
                lambda y, inputs: y.contiguous(memory_format=torch.channels_last),
                lambda y, inputs: torch.cat(y.chunk(2, 1)[::-1], 1),
                lambda y, inputs: (y + 1).as_strided(y.shape, (1, 2, 16, 64)) * 1,
            ]
        )

    def custom_operator(self):
        return lambda y, inputs: in_memory_order(y.contiguous())

    def concatenation(self):
        """Pieces from layers, from the input and from Inductor, some of them twice, along any axis but the first."""
        axis, layers = self.choice([1, 1, 2, 3]), [self.convolution(), self.activation()]
        # The first two differ, since PyTorch's tracing loses the layout of a tensor that is only joined to itself.
        chosen = self.sample(range(3), 2) + self.choices(range(3), k=self.randint(0, 1))
        is_dense_block = self.random() < 0.5
        w = self.input(CHANNELS, CHANNELS * len(chosen) if axis == 1 else CHANNELS, 1, 1, most=1)

        def step(y, inputs):
            given = [y, *(layer(y.clamp(-1, 1), inputs) for layer in layers)]
            pieces = [given[each] for each in chosen]
            inner = torch.cat(pieces[:2], axis)
            whole = torch.cat([inner, *pieces[2:]] if is_dense_block else pieces, axis)
            return F.conv2d(whole, inputs[w])[:, :, -4:, -6:] + inner[:, -CHANNELS:, :4, :6]

        return step

    def resampling(self):
        """Summed taps may give an Inf where the two products of an infinite input would have given a NaN."""
        w, wide = self.input(CHANNELS, CHANNELS, 3, 3, most=1), self.input(4 * CHANNELS, CHANNELS, 1, 1, most=1)
        narrow = self.input(CHANNELS, 4 * CHANNELS, 1, 1, most=1)

        def enlarged(y, inputs):
            return F.conv2d(F.interpolate(y.clamp(-1, 1), scale_factor=2), inputs[w], padding=1)[..., 1:5, ::2]

        def shuffled(y, inputs):
            large = F.pixel_shuffle(F.conv2d(y.clamp(-1, 1), inputs[wide]), 2).clamp(-2, 2)
            return F.conv2d(F.pixel_unshuffle(large, 2), inputs[narrow])

        return shuffled if self.special else self.choice([enlarged, shuffled])

    def over_channels(self):
        slopes = self.input(CHANNELS)
        return self.choice(
            [
                lambda y, inputs: F.prelu(y, inputs[slopes]),
                lambda y, inputs: y.clamp(-3, 3) ** 2 * inputs[slopes][:, None, None],
                lambda y, inputs: y - y.clamp(-2, 2).sum(1, keepdim=True),
                lambda y, inputs: y - y.clamp(-2, 2).sum(3, keepdim=True),
            ]
        )

    def residual_block(self):
        steps = [self.choice([self.activation, self.over_channels])(), lambda y, _: y.clamp(-2, 2), self.convolution()]
        return lambda y, inputs: y + functools.reduce(lambda each, step: step(each, inputs), steps, y)

    def graph(self, kinds):
        """Two layers, each with a few steps after it. Between them values are clamped, which keeps the sums exact."""
        x, steps = self.input(2, CHANNELS, 4, 6, special=True), []
        for _ in range(2):
            steps.append(self.linear() if self.random() < 0.2 else self.convolution())
            steps += [step(self) for step in self.choices(kinds, k=self.randint(1, 3))]
            steps.append(lambda y, inputs: y.clamp(-2, 2))
        ending = self.choice([lambda y: [y], lambda y: [y], lambda y: [y[:, :3], y[:, 3:].transpose(1, 2)]])

        def graph(inputs):
            y = inputs[x]
            for step in steps[:-1]:
                y = step(y, inputs)
            return ending(y)

        return graph, self.inputs

    def norm(self):
        weight, bias = (self.choice([None, self.input(CHANNELS)]) for _ in range(2))
        running = [self.input(CHANNELS, most=0) for _ in range(2)]
        for index in running:
            self.inputs[index].requires_grad_(False)
        function = self.choice(
            [
                lambda y, terms, _: F.group_norm(y, 2, *terms),
                lambda y, terms, _: torch.group_norm(y.flatten(2), 4, *terms).view(y.shape),
                lambda y, terms, _: F.instance_norm(y, None, None, *terms),
                lambda y, terms, running: F.instance_norm(y, *running, *terms),
                lambda y, terms, _: F.batch_norm(y, None, None, *terms, training=True),
                lambda y, terms, running: F.batch_norm(y, *running, *terms, training=True),
            ]
        )

        def step(y, inputs):
            terms = [None if each is None else inputs[each] + 0.3 for each in (weight, bias)]
            return function(y, terms, [inputs[each] for each in running])

        return step

    def graph_with_a_norm(self):
        """Its values are not exact after the norm, so only smooth steps follow that."""
        x, gain = self.input(2, CHANNELS, 4, 6, special=True), self.input(2, CHANNELS, 4, 6)
        residual, activation = self.choice([None, x, gain]), self.choice([F.silu, F.gelu, torch.tanh, torch.clone])
        steps = [self.convolution(), *self.choice([[], [self.broadcast()], [self.view()]]), self.norm()]
        last = self.choice([self.convolution(), lambda y, inputs: y])

        def graph(inputs):
            y = functools.reduce(lambda y, step: step(y, inputs), steps, inputs[x])
            return [last(activation(y if residual is None else y + inputs[residual]), inputs) * inputs[gain]]

        return graph, self.inputs


STEPS = [Draw.broadcast] * 5 + [Draw.number, Draw.activation] * 2
STEPS += [Draw.rounding, Draw.converted_residual, Draw.masks, Draw.view, Draw.custom_operator]
DECODER_STEPS = [Draw.concatenation, Draw.resampling, Draw.over_channels, Draw.residual_block] * 2 + [Draw.view]


def visible_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def outcome(function, inputs, training):
    """Each graph's results, and then its gradients."""
    results = function(inputs)
    if not training:
        return results
    flat = [each for own in results for each in own]
    leaves = [each for own in inputs for each in own if each.requires_grad]
    found = dict(
        zip(leaves, torch.autograd.grad(flat, leaves, [*map(torch.ones_like, flat)], allow_unused=True), strict=True)
    )
    return [
        [*own, *(found[each] for each in given if found.get(each) is not None)]
        for own, given in zip(results, inputs, strict=True)
    ]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("number", range(metafunc.config.getoption("draws")))


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kinds", [STEPS, DECODER_STEPS], ids=["epilogues", "decoders"])
def test_drawn_graphs(where, training, kinds, number, monkeypatch):
    monkeypatch.setattr(transposes, "LEAST_BYTES", 0)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if where == "emulator":
        # The rewrites are what is tested, so their calls may take the host path, which is far quicker.
        monkeypatch.setattr(call, "engine_for", lambda *_: None)
    torch.compiler.reset()
    with Place(where) as place:
        count = GRAPHS[training] // (1 if kinds is STEPS else 2)
        draws = [Draw(f"{training} {number} {index}", place, training) for index in range(count)]
        graphs, inputs = zip(*(draw.graph(kinds) for draw in draws), strict=True)

        def function(inputs):
            return [graph(own) for graph, own in zip(graphs, inputs, strict=True)]

        try:
            compiled = outcome(torch.compile(function, backend="tilewright", fullgraph=True), inputs, training)
        except AssertionError as error:
            if "replication_pad2d_backward" not in str(error):
                raise
            with pytest.raises(AssertionError, match="replication_pad2d_backward"):
                outcome(torch.compile(function), inputs, training)
            pytest.skip("plain torch.compile fails too: PyTorch misstates the strides of a replication's gradient")
        assert call._prepare.cache_info().currsize
    eager = outcome(function, inputs, training)
    plain = functools.cache(lambda: outcome(torch.compile(function), inputs, training))
    for index, (ours, theirs) in enumerate(zip(compiled, eager, strict=True)):
        for position, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
            note, strides = f"graph {index}, tensor {position}", visible_strides(actual)
            assert actual.dtype == expected.dtype, note
            assert_same_values(actual.detach(), expected.detach().double(), 4 * TOLERANCES[actual.dtype], note)
            # PyTorch's tracing itself mistakes a few strides, such as those of a reflection's gradient.
            assert strides == visible_strides(expected) or strides == visible_strides(plain()[index][position]), note


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_drawn_norms(where, training, number, monkeypatch):
    """The error against float64 is at most twice eager PyTorch's, in results, gradients and running statistics."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for module in (call, norm_call) if where == "emulator" else ():
        monkeypatch.setattr(module, "engine_for", lambda *_: None)
    torch.compiler.reset()
    with Place(where) as place, ieee_convolutions():
        draws = [
            Draw(f"norms {training} {number} {index}", place, training) for index in range(GRAPHS[training] // 4 + 1)
        ]
        graphs, inputs = zip(*(draw.graph_with_a_norm() for draw in draws), strict=True)

        def function(inputs):
            return [graph(own) for graph, own in zip(graphs, inputs, strict=True)]

        def on_copies(function, dtype=None):
            def copy(each):
                return (
                    each.detach()
                    .to(dtype if each.is_floating_point() else None, copy=True)
                    .requires_grad_(each.requires_grad)
                )

            copies = [[*map(copy, own)] for own in inputs]
            return [each.detach() for own in (*outcome(function, copies, training), *copies) for each in own]

        compiled = on_copies(torch.compile(function, backend="tilewright", fullgraph=True))
        assert norm_call.prepared_norm.cache_info().currsize
        plain = functools.cache(lambda: on_copies(torch.compile(function)))
        for index, (ours, eager, exact) in enumerate(
            zip(compiled, on_copies(function), on_copies(function, torch.float64), strict=True)
        ):
            assert ours.dtype == eager.dtype, index
            finite = exact.isfinite()
            assert torch.equal(ours.isfinite(), finite), index
            own, theirs = (
                (each.double() - exact.double())[finite].nan_to_num(0, 0, 0).norm() for each in (ours, eager)
            )
            # A norm's own gradients may cancel to nothing.
            floor = TOLERANCES.get(ours.dtype, 0) * (exact[finite].double().norm() + 20)
            assert own <= 2 * theirs + floor, index
            assert visible_strides(ours) == visible_strides(eager) or ours.stride() == plain()[index].stride(), index


class Drawn(torch.nn.Module):
    """A graph whose first tensor is its input. The others are buffers, so that `freeze` can fold them."""

    def __init__(self, graph, others):
        super().__init__()
        self.graph = graph
        for index, each in enumerate(others):
            self.register_buffer(f"operand_{index}", each.clone())

    def forward(self, x):
        return self.graph([x, *self.buffers()])


@pytest.mark.parametrize("device", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kinds", [STEPS, DECODER_STEPS], ids=["epilogues", "decoders"])
def test_drawn_exported_programs(device, kinds, number, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for index in range(2):
        graph, (x, *others) = Draw(f"exported {number} {index}", Place(device), training=False).graph(kinds)
        program = torch.export.export(Drawn(graph, others), (x,))
        traced, frozen = program.graph.output_node().args[0], tw.freeze(tw.rewrite(program))
        assert "tilewright.conv" in str(frozen.graph) or "conv" not in str(program.graph)
        for actual, expected, node in zip(frozen.module()(x), graph([x, *others]), traced, strict=True):
            assert actual.dtype == expected.dtype
            assert_same_values(actual, expected.double(), 4 * TOLERANCES[actual.dtype], f"graph {index}")
            assert visible_strides(actual) in map(visible_strides, (expected, node.meta["val"]))
