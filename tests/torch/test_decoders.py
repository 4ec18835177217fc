"""What the backend leaves between a decoder's convolutions: for each pattern, and for libraries' models built small."""

import copy
import re

import torch
import torch.nn.functional as F
from nonfinite import assert_same_values
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.cli.bench import networks
from tilewright.cli.bench.architectures import UNet3d, esrgan
from tilewright.torch import attention
from tilewright.torch.inductor import transposes


class Layers(nn.Module):
    """A function of some modules and the input."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.each = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.each, *inputs)


@torch.no_grad()
def check(place, model, *inputs, call=lambda model, *inputs: model(*inputs), part=None, **options):
    """Gives the operators for which Inductor wrote kernels. In fp16, the error is at most twice eager PyTorch's."""
    model, inputs = model.to(place.device).eval().half(), [place.randn(*shape) for shape in inputs]
    exact, eager = call(copy.deepcopy(model).float(), *(each.float() for each in inputs)), call(model, *inputs)
    if part:
        setattr(model, part, torch.compile(getattr(model, part), backend="tilewright", **options))
    ours, codes = run_and_get_code(
        call, model if part else torch.compile(model, backend="tilewright", **options), *inputs
    )
    for actual, theirs, wide in zip(*map(tree_leaves, (ours, eager, exact)), strict=True):
        assert (actual.dtype, actual.squeeze().stride()) == (theirs.dtype, theirs.squeeze().stride())
        assert (actual - wide).norm() <= 2 * (theirs - wide).norm()
    names = re.findall(r"^ +\w+_fused_(\w+?)_?\d*(?:\.run)?\(", "".join(codes), re.MULTILINE)
    return " ".join(names)


def fused():
    return [" ".join([each.operation, *each.fused]) for each in tw.report() for _ in range(each.count)]


def conv(channels, filters, taps=3, rank=2, **options):
    return getattr(nn, f"Conv{rank}d")(channels, filters, taps, **{"padding": taps // 2} | options)


def test_dense_blocks_and_upsampling(rewritten):
    left = check(rewritten, esrgan(blocks=2, width=16, growth=8), (2, 3, 5, 7))
    assert all("flip" in each for each in left.split() if "cat" in each)
    assert "index" not in left
    assert fused().count("conv_transpose2d bias activation") == 2


@torch.no_grad()
def test_a_new_size_needs_no_new_graph(rewritten):
    model = esrgan(blocks=1, width=8, growth=8).to(rewritten.device).half()
    compiled = torch.compile(model, backend="tilewright", dynamic=True)
    compiled(rewritten.randn(2, 3, 5, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x := rewritten.randn(3, 3, 6, 4)), model(x), atol=1e-3, rtol=1e-2)
    assert "conv_transpose2d" in {each.operation for each in tw.report()}, tw.report()


def test_a_u_nets_norms_write_into_its_skips(rewritten):
    assert "cat" not in check(rewritten, UNet3d((8, 16)), (2, 1, 4, 4, 6))


def split_block(first, middle, last, x):
    parts = [*F.silu(first(x)).chunk(2, 1)]
    parts.append(parts[-1] + F.silu(middle(parts[-1])))
    return last(torch.cat([*parts, F.max_pool2d(parts[-1], 3, 1, 1)], 1))


def test_a_split_is_a_view(rewritten):
    left = check(rewritten, Layers(split_block, conv(8, 16, 1), conv(8, 8), conv(32, 8, 1)), (2, 8, 5, 6))
    assert fused() == ["conv2d bias activation", "conv2d bias activation", "conv2d bias"]
    assert "clone" not in left.replace("clone_convolution", "")


def seen_pieces(first, second, last, x):
    a, b = first(x), second(x)
    return last(torch.cat([a, b, a], 3)), a, torch.cat([b, x], 1), b.as_strided((4,), (3,)) + 1


def test_pieces_that_the_program_sees_stay_tensors_of_their_own(rewritten):
    check(rewritten, Layers(seen_pieces, conv(8, 8), conv(8, 8), conv(8, 8)), (2, 8, 3, 4))


def causal(first, second, x, cache):
    x = first(x).relu()
    return second(torch.cat([cache, x], 2)), x[:, :, -2:].clone()


def test_a_causal_cache_is_transposed_by_our_kernel(rewritten, monkeypatch):
    monkeypatch.setattr(transposes, "LEAST_BYTES", 0)
    model = Layers(causal, conv(40, 40, 1, rank=3), conv(40, 8, 3, rank=3, padding=(0, 1, 1)))
    assert not check(rewritten, model, (2, 40, 3, 6, 12), (2, 40, 2, 6, 12))


def test_shuffles(rewritten):
    layers = (
        nn.PixelUnshuffle(2),
        conv(12, 32),
        nn.PixelShuffle(2),
        nn.PReLU(),
        conv(8, 27),
        nn.Tanh(),
        nn.PixelShuffle(3),
        conv(3, 3),
    )
    check(rewritten, nn.Sequential(*layers), (2, 3, 4, 6))
    assert [each.weight for each in tw.report()] == [(32, 3, 6, 6), (27, 8, 3, 3), (3, 3, 3, 3)]
    assert fused()[:2] == ["conv2d shuffle bias activation"] * 2


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, channels, 1) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x) ** 2


def codec(first, snake, second, prelu, third, x):
    x = first(x)
    return x + third(F.pad(prelu(second(snake(x))), (2, 0), "reflect"))


def test_terms_for_each_channel_and_a_pad_before_a_weight_norm(rewritten):
    layers = (
        conv(8, 16, rank=1),
        Snake(16),
        conv(16, 8, rank=1),
        nn.PReLU(8),
        weight_norm(conv(8, 16, rank=1, padding=0)),
    )
    check(rewritten, Layers(codec, *layers), (2, 8, 11))
    assert fused() == [
        "conv1d bias preactivation activation",
        "conv1d bias activation",
        "conv1d reflect padding bias residual",
    ]
    assert [each.layout for each in tw.report()][1:] == ["channels-last"] * 2


def normed(first, layer_norm, second, rms_norm, third, x):
    x = second(F.gelu(layer_norm(first(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2))
    return x + third(rms_norm(x.movedim(1, -1)).movedim(-1, 1)) ** 2


def test_norms_over_the_channels(rewritten):
    layers = conv(8, 16), nn.LayerNorm(16), conv(16, 24), nn.RMSNorm(24, 1e-6), conv(24, 24)
    check(rewritten, networks.with_real_norms(Layers(normed, *layers)), (2, 8, 5, 6))
    assert fused() == ["conv2d bias activation", "conv2d bias preactivation activation", "conv2d bias activation"]


def written_between(first, second, x):
    y = first(x)
    large = F.interpolate(y, scale_factor=2)
    y.add_(1)
    return second(large), y


def test_an_image_that_changes_before_its_layer_runs_is_not_folded(rewritten):
    check(rewritten, Layers(written_between, conv(8, 8), conv(8, 8)), (1, 8, 3, 4))
    assert fused() == ["conv2d bias"] * 2


def test_training_through_upsampling(rewritten):
    model = nn.Sequential(conv(4, 8), nn.Upsample(scale_factor=2), conv(8, 4)).to(rewritten.device)
    x = rewritten.randn(2, 4, 3, 5, dtype=torch.float32).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(each(x).sin().sum(), [x, *model.parameters()])
        for each in (torch.compile(model, backend="tilewright"), model)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, check_stride=True)
    assert "conv_transpose2d bias" not in fused()


@torch.no_grad()
def test_upsampling_keeps_each_inf_and_nan(rewritten):
    model = nn.Sequential(nn.Upsample(scale_factor=2), conv(8, 8), nn.ReLU()).to(rewritten.device).half()
    x = rewritten.randn(1, 8, 3, 3)
    x[0, 0, 1, 1] = torch.inf
    ours = torch.compile(model, backend="tilewright")(x)
    assert_same_values(ours, model.cpu().double()(x.cpu().double()), 1e-3)
    assert fused() == ["conv_transpose2d bias activation"]


def test_a_wide_attention(kernels, sample, monkeypatch):
    """Its scores are far larger than fp16 could hold exactly, and its last chunk is a short one."""
    monkeypatch.setattr(attention, "CHUNK_BYTES", 16000)
    monkeypatch.setattr(attention, "LEAST_CHUNK_QUERIES", 1)
    query, key, value = (kernels.randn(1, 1 + (not kernels.run), tokens, 16, scale=8) for tokens in (140, 21, 21))
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    for heads_inside in sample([False, True], 1):
        ours = torch.ops.tilewright.attention(query, key, value, 0.25, heads_inside)
        assert (ours - exact).norm() <= 1e-3 * exact.norm()


def test_an_image_decoder(rewritten, monkeypatch):
    from diffusers import AutoencoderKL

    monkeypatch.setattr(attention, "LEAST_PAIRS", 0)
    monkeypatch.setattr(attention, "WIDEST_FLASH_HEAD", 8)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    decoder = AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=2, **blocks).decoder
    left = check(rewritten, networks.with_real_norms(decoder), (2, 4, 4, 6))
    assert "index" not in left
    assert "conv_transpose2d bias" in fused()


def test_a_video_decoder(rewritten, monkeypatch):
    """By its third chunk, the lengths of its caches have become symbols, and so has its padding."""
    monkeypatch.setattr(transposes, "LEAST_BYTES", 0)
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]}
    model = networks.with_real_norms(networks.video_vae_in_one_graph(**sizes))
    assert "pad" not in check(rewritten, model, (1, 4, 3, 2, 4), call=networks.decoded, part="decoder")
    assert "conv3d bias residual preactivation activation" in fused()
    assert "conv_transpose2d bias preactivation activation" in fused()


def test_a_vocoder(rewritten):
    upsampling = {"upsample_initial_channel": 32, "upsample_rates": [2, 2], "upsample_kernel_sizes": [4, 4]}
    blocks = {"resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[1, 3]] * 2}
    left = check(rewritten, networks.vocoder(model_in_dim=8, initializer_range=0.15, **upsampling, **blocks), (2, 9, 8))
    # Only the sums of each stage's blocks are left, with the input's scaling and the output's layout.
    assert len(left.split()) <= 4


def normed_thrice(stem, depthwise, linear, x):
    x = F.layer_norm(stem(x).movedim(1, -1), (16,))
    return F.layer_norm(linear(F.layer_norm(depthwise(x.movedim(-1, 1)).movedim(1, -1), (16,))), (16,))


def test_a_norm_that_no_epilogue_could_take_is_left_to_inductor(rewritten):
    check(rewritten, Layers(normed_thrice, conv(3, 16), conv(16, 16, groups=16), nn.Linear(16, 16)), (2, 3, 4, 5))
    assert fused() == ["conv2d bias"] * 2
