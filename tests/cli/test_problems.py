"""Problems as the commands take them: our short form, other tools' lines, tables and logs."""

import itertools
import random
import time

import pytest
import torch
from support import ROOT, enabled

import tilewright as tw
from tilewright.cli import problems
from tilewright.cli.problems import files
from tilewright.planning import store
from tilewright.planning.candidates import candidates
from tilewright.targets import H100


def texts(*arguments):
    return [case.text for case in problems.read([*map(str, arguments)])]


def file_with(tmp_path, text):
    (path := tmp_path / "problems.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_suite():
    cases = {case.name: case for case in problems.read([str(problems.SUITE)])}
    assert (len(cases), len({case.family for case in cases.values()})) == (73, 11)
    whisper, wan = cases["whisper_2"].problem, cases["wan_384"].problem
    assert (whisper.input_size, whisper.taps, whisper.stride) == ((3000,), (3,), (2,))
    assert (wan.input_size, wan.taps) == ((3, 62, 106), (3, 3, 3))
    assert cases["square_2048"].text == "matmul m=2048 n=2048 k=2048 b=column-major"
    for case in cases.values():
        assert problems.read([case.text])[0].problem == case.problem


def test_the_other_layers_are_of_the_suites_families_and_not_in_it():
    suite, others = (problems.read([str(path)]) for path in (problems.SUITE, ROOT / "examples/more_layers.csv"))
    assert len(others) == 36
    assert {case.family for case in others} == {case.family for case in suite}
    assert not {case.text for case in others} & {case.text for case in suite}


@pytest.mark.parametrize(
    ("problem", "shape", "strides"),
    [
        ("conv2d c=3 k=8 size=10x12 taps=3", (1, 8, 8, 10), (640, 1, 80, 8)),
        ("conv2d c=3 k=8 h=10 w=12 r=3 s=1 stride_w=2 layout=nchw", (1, 8, 8, 6), (384, 48, 6, 1)),
        ("conv1d n=2 c=4 k=4 groups=4 size=9 taps=4 padding=3+0", (2, 4, 9), (36, 9, 1)),
        ("conv2d c=2 k=2 size=7 taps=4 stride=2 padding=same", (1, 2, 4, 4), (32, 1, 8, 2)),
        ("conv_transpose1d c=2 k=3 size=5 taps=3 stride=2 output_padding=1", (1, 3, 12), (36, 12, 1)),
        ("conv2d_weight n=2 c=4 k=6 groups=2 size=5 taps=3 layout=nchw", (6, 2, 3, 3), (18, 9, 3, 1)),
        ("conv_transpose1d_input n=2 c=2 k=3 size=5 taps=3 stride=2", (2, 2, 5), (10, 5, 1)),
        ("matmul m=3 n=5 k=7", (3, 5), (5, 1)),
        ("resnet_56_64 n=1 size=4", (1, 64, 4, 4), (1024, 1, 256, 64)),
    ],
)
def test_the_short_form(problem, shape, strides):
    (case,) = problems.read(problem.split())
    assert (case.result.shape, case.result.strides) == (shape, strides)
    assert texts(problem) == texts(case.text) == [case.text]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        # -p and -q are padding, which is 0 by default.
        (
            "MIOpenDriver convfp16 -n 8 -c 16 -H 10 -W 12 -k 24 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -F 1 -t 1",
            ["conv2d n=8 c=16 k=24 size=10x12 taps=3x1 stride=2x1 padding=1x0 layout=channels-first"],
        ),
        (
            "./bin/MIOpenDriver conv",
            [
                f"conv2d{suffix} n=100 c=3 k=32 size=32 taps=3 layout=channels-first dtype=fp32"
                for suffix in ("", "_input", "_weight")
            ],
        ),
        (
            "MIOpenDriver convbfp16 --batchsize 2 -_ 3 -! 4 -@ 1 -$ 0 -# 2 -I NDHWC -f NDHWC -O NDHWC -F 6",
            [
                f"conv3d{suffix} n=2 c=3 k=32 size=4x32x32 taps=1x3x3 stride=2x1x1 dtype=bf16"
                for suffix in ("_input", "_weight")
            ],
        ),
        (
            "MIOpenDriver convfp16 -n 1 -c 4 -k 8 -g 2 -m trans -u 2 -v 2 -Y 1 -X 1 -b 1 -F 1 -I NHWC -f NHWC -O NHWC",
            ["conv_transpose2d c=4 k=8 size=32 taps=3 stride=2 groups=2 output_padding=1 bias=yes"],
        ),
        # --p and --q are the output's size, and padding is 1 by default.
        ("cutlass_profiler --operation=Conv2d", ["conv2d c=64 k=64 size=16 taps=3 padding=1"]),
        ("cutlass_profiler --operation=Conv2d --p=16 --q=15", ["conv2d c=64 k=64 size=16 taps=3 padding=1x1+0"]),
        (
            "cutlass_profiler --operation=conv2d --conv_kind=wgrad --Activation=bf16:nhwc --Filter=bf16:nhwc --n=4"
            " --pad_h=0 --pad_w=0 --stride_h=2 --split_k_slices=8",
            ["conv2d_weight n=4 c=64 k=64 size=16 taps=3 stride=2x1 dtype=bf16"],
        ),
        (
            "cutlass_profiler --operation=Gemm --m=8 --n=16 --k=32 --A=s8:row --B=s8:column --C=s8:row"
            " --alpha=0.5 --beta=2",
            ["matmul m=8 n=16 k=32 b=column-major dtype=int8 out_dtype=int8 alpha=0.5 beta=2"],
        ),
        (
            "cutlass_profiler --operation=Gemm --gemm_kind=universal --A=f16:col --B=*:row --dist=uniform,min:0,max:3"
            " --use-pdl --save-workspace=incorrect --sort-results-flops-per-sec --allocations=C:1,D:2",
            ["matmul m=1024 n=1024 k=1024 a=column-major"],
        ),
        (
            "cutlass_profiler --kernels=cutlass_simt_sgemm_128x128_nt --problem-size::m=8 --n=16,24 --k=8:16:8",
            [f"matmul m=8 n={n} k={k} a=column-major dtype=fp32" for n in (16, 24) for k in (8, 16)],
        ),
        ("cutlass_profiler --kernels=tensorop*fprop --input_h=9", ["conv2d c=64 k=64 size=9x16 taps=3 padding=1"]),
        # The logger's -k is one group's. It shows in the line's start, or where the groups do not divide it.
        *(
            (
                f"{start}MIOpenDriver convfp16 -n 1 -c 8 -H 5 -W 5 {filters} -m trans -g 2 -F 1 -t 1",
                [f"conv_transpose2d c=8 k={total} size=5 taps=3 groups=2 layout=channels-first"],
            )
            for start, filters, total in [
                ("MIOpen(HIP): Command [LogCmdConvolution] ./bin/", "-k 4", 8),
                ("", "-k 3", 6),
                ("", "--out_channels 4", 4),
            ]
        ),
    ],
)
def test_other_tools_lines(line, expected):
    assert texts(line) == expected


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("", "is no file, no operation such as conv2d, and no layer or family"),
        ("conv2d c=3 k=3", "conv2d needs size=, taps="),
        ("matmul m=1 n=1 k=1 stride=2", "matmul cannot take 'stride=2'"),
        ("conv2d_weight c=1 k=1 size=3 taps=3 activation=relu", "cannot take 'activation=relu'"),
        ("conv2d c=1 k=1 size=3 taps=3 d=4", "cannot take 'd=4'"),
        ("resnet_stem size=4x4x4", "size must be one value, or 2 joined by x, not '4x4x4'"),
        ("resnet_stem groups=2", "groups=2 must divide c=3"),
        ("resnet_stem dtype=fp64", "dtype must be one of"),
        ("resnet_stem n=1 n=2", "n is given twice"),
        ("resnet_stem n=1,000", "n must be a whole number in plain digits"),
        ("resnet_stem alpha=nan", "alpha must be a number"),
        ("resnet_stem activation=swish", "activation must be a function or one of"),
        ("conv1d_weight c=1 k=1 size=2 taps=3", "larger than input"),
        ("matmul m=0 n=1 k=1", "m must be at least 1"),
        ("MIOpenDriver pool -n 1", "MIOpenDriver's command must be one of"),
        ("MIOpenDriver conv -n", "-n needs a value"),
        ("MIOpenDriver conv --in_cast_type fp8", "not known here, and might change the problem"),
        ("MIOpenDriver conv -Z 1 -L 4", "filters in blocks"),
        ("MIOpenDriver conv -z same -p 2", "contradicts the padding"),
        ("MIOpenDriver conv -! 8", "cannot take 'd=8'"),
        ("cutlass_profiler --operation=Conv2d --conv_mode=conv", "flips the filter"),
        ("cutlass_profiler --operation=Conv2d --p=1", "an output's size, not padding"),
        ("cutlass_profiler --operation=Conv2d --n=4:1", "a range with no value"),
        ("cutlass_profiler --operation=Gemm --gemm_kind=planar_complex", "--gemm_kind must be one of"),
        ("cutlass_profiler --operation=Gemm --m", "written as --name=value"),
        ("cutlass_profiler --k=8", "--operation must be one of"),
        ("MIOpenDriver conv -c 8 -W 5 -k 4 -m trans -g 2", "ambiguous.*--out_channels 8 if this line was logged"),
        ("cutlass_profiler --operation=Conv2d --kernels=*dgrad*", "not known here, and might change the problem"),
        ("cutlass_profiler --operation=Conv2d --conv_kind=dgrad --alpha=2", "cannot take 'alpha=2'"),
    ],
)
def test_bad_problems(problem, message):
    with pytest.raises(ValueError, match=message):
        problems.read([problem])


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (f"conv2d c=1 k=1 size={'9' * 5000} taps=1", r"size must be below 2\^31"),
        ("conv2d c=1 k=1 size=2000000000 taps=1", r"the limit is 2\^40"),
        ("conv1d c=1 k=1 size=1 taps=1 padding=1000000000 n=9999", r"the limit is 2\^40"),
        ("conv2d c=1 k=1 size=999 taps=999", "past the limit of 65536"),
        ("conv_transpose2d c=1 k=1 size=2 taps=200 stride=200", "more phases than the limit"),
        ("cutlass_profiler --m=1:2000000000 --n=1:2000000000", "more problems than the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_huge_problems_are_refused_quickly(problem, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        problems.read([problem])
    assert time.process_time() - start < 1


def test_a_flag_changes_every_problem_and_may_not_contradict_a_setting():
    def flags(given):
        return problems.type_and_layout("bf16", "channels-first", given)

    cases = problems.read(["MIOpenDriver conv -n 1 -I NHWC -F 1", "matmul", "m=1", "n=2", "k=3"], flags)
    assert [case.text for case in cases] == [
        "conv2d c=3 k=32 size=32 taps=3 layout=channels-first dtype=bf16",
        "matmul m=1 n=2 k=3 dtype=bf16",
    ]
    with pytest.raises(ValueError, match="dtype=fp32 contradicts"):
        problems.read(["resnet_stem", "dtype=fp32"], flags)


CLEAN = "name,op,n,c,k,size,taps,stride\nstem,conv2d,8,3,64,224x160,7,2\nfront,conv1d,1,80,384,3000,3,\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a byte-order mark": "\ufeff" + CLEAN,
    "colours": "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in CLEAN.splitlines()),
    "other case": CLEAN.upper().replace("STEM", "stem").replace("FRONT", "front"),
    "blank rows": "\n,,,,,,,\n" + CLEAN.replace("\n", "\n\n,,,,,,,\n"),
    "a title": "Layers of our model, from May,,,,,,\n\n" + CLEAN,
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "carriage returns": CLEAN.replace("\n", "\r\n"),
    "quotes and spaces": "\n".join(", ".join(f'"{cell} "' for cell in row.split(",")) for row in CLEAN.split()),
    "decimal places": CLEAN.replace(",8,", ",8.0,").replace(",384,", ",384.00,"),
    "empty columns": "\n".join(f",{row},," for row in CLEAN.split()),
    "notes": "\n".join(f"{row},{note}" for row, note in zip(CLEAN.split(), ["Notes", '"a, b\nc"', ""], strict=True)),
    "two tables end to end": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", ["clean", *SAVED])
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, form):
    cases = problems.read([str(file_with(tmp_path, SAVED.get(form, CLEAN)))])
    assert [(case.name, case.text) for case in cases] == [
        ("stem", "conv2d n=8 c=3 k=64 size=224x160 taps=7 stride=2"),
        ("front", "conv1d c=80 k=384 size=3000 taps=3"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header such as"),
        (CLEAN.split()[0], "has no rows below its header"),
        (bytes([0x81, 0x8D, 0x90]), "is not text in UTF-8, UTF-16 or Windows-1252"),
        (CLEAN.replace("stride", "step"), "line 1: the column 'step' is no setting"),
        (CLEAN.replace("stride", "N"), "two columns give n"),
        (CLEAN.replace("3000", '"3,000"'), "line 3: size must be a whole number in plain digits, not '3,000'"),
        (CLEAN.replace("3000", "3,000"), "line 3: taps must be at least 1"),
        (CLEAN.replace(",7,2", ",7"), "line 2: this row has 7 cells"),
        (CLEAN.replace(",7,2", ",7,2,1"), "line 2: '1' is under no heading"),
        (CLEAN.replace("stem", '"stem'), "line 2: unexpected end of data"),
        ("op,m,n,k,version\nmatmul,1,1,1,3\n", "reads the format up to version 2, not '3'"),
        ("starting\nMIOpenDriver conv -n x\n", "line 2: n must be a whole number"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        problems.read([str(file_with(tmp_path, text))])


def test_a_decimal_comma_counts_unless_it_could_part_thousands(tmp_path):
    table = "op;m;n;k;alpha;beta\nmatmul;1;1;1;0,125;-2,5\n"
    assert texts(file_with(tmp_path, table)) == ["matmul m=1 n=1 k=1 alpha=0.125 beta=-2.5"]
    with pytest.raises(ValueError, match=r"line 2: alpha must be a number such as 0\.5, not '1,125'"):
        texts(file_with(tmp_path, table.replace("0,125", "1,125")))


def test_every_problem_gets_a_name_of_its_own(tmp_path):
    rows = "".join(f"{name},matmul,{m},1,1\n" for m, name in enumerate(["a", "a", "a (2)", "a"], 1))
    cases = problems.read([str(file_with(tmp_path, "name,op,m,n,k\n" + rows))])
    assert [case.name for case in cases] == ["a", "a (2)", "a (2) (2)", "a (3)"]


def test_a_log(tmp_path):
    log = """epoch 1, loss 2.3, lr 0.1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 2 -c 4 -k 4 -H 8 -W 8 -F 1 -t 1
MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 -n 2 -c 4
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 2 -c 4 -k 4 -H 8 -W 8 -F 1 -t 1
# MIOpenDriver conv -n 5
$ tools/profiler/cutlass_profiler --operation=Conv2d --n=3 \\
    --c=8 --k=8 > results.txt
matmul m=1 n=2 k=3
"""
    assert texts(file_with(tmp_path, log), "dtype=bf16") == [
        "conv2d n=2 c=4 k=4 size=8 taps=3 layout=channels-first dtype=bf16",
        "conv2d n=3 c=8 k=8 size=16 taps=3 padding=1 dtype=bf16",
        "matmul m=1 n=2 k=3 dtype=bf16",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["entrée", "Größe €", "côté «2»"])
def test_names_keep_their_letters_in_each_encoding(tmp_path, name, encoding):
    (case,) = problems.read([str(file_with(tmp_path, f"op;name;m;n;k\nmatmul;{name};1;2;3\n".encode(encoding)))])
    assert (case.name, case.text) == (name, "matmul m=1 n=2 k=3")


@pytest.mark.parametrize("problem", ["matmul m=1 n=2 k=3", "cutlass_profiler --m=1 --n=2 --k=3"])
@pytest.mark.parametrize(
    "line",
    [
        "[12:00] INFO {}",
        "2026-05-01T12:00:00,123Z step=4 rank0:{}",
        "\x1b[32m{}\x1b[0m",
        "\x1b[2K\x1b[1;38;5;208mWARN\x1b(B\x1b[m {}",
        'INFO "{}"',
    ],
)
def test_a_log_may_put_anything_before_a_problem(tmp_path, line, problem):
    log = f"INFO schedule linear lr=0.1\n$ cutlass_profiler --operation=Gemm --help\n{line.format(problem)}\n"
    assert texts(file_with(tmp_path, log)) == ["matmul m=1 n=2 k=3"]


def test_huge_files_are_refused_quickly(tmp_path):
    with (path := tmp_path / "large.log").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    start = time.process_time()
    with pytest.raises(ValueError, match="larger than the limit of 32 MiB"):
        problems.read([str(path)])
    with pytest.raises(ValueError, match="more problems than the limit of 10000"):
        texts(file_with(tmp_path, "op,m,n,k\n" + "".join(f"matmul,{m},1,1\n" for m in range(1, 500_000))))
    assert time.process_time() - start < 3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_saved_report_names_the_very_problems_that_ran(tmp_path, monkeypatch, layout):
    """Or else `tune` would store winners that the model never finds."""
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3, stride=2, padding=1),
        torch.nn.Conv2d(8, 8, 3, groups=8, bias=False),
        torch.nn.ConvTranspose2d(8, 4, 3, stride=2, output_padding=1),
        torch.nn.Conv2d(4, 1, 1),
    ).to(memory_format=layout)
    looked_up = set()
    monkeypatch.setattr(store, "load", lambda problem, chip: looked_up.add(str(store._subject(problem, H100))))
    with enabled(), tw.emulate("sm90"):
        model(torch.randn(2, 3, 12, 14).to(memory_format=layout)[..., :-1]).sum().backward()
        tw.report().save(tmp_path / "seen.csv")
        with pytest.raises(FileExistsError):
            tw.report().save(tmp_path / "seen.csv")
    by_the_model = set(looked_up)
    looked_up.clear()
    for case in problems.read([str(tmp_path / "seen.csv")]):
        for piece in case.pieces:
            candidates(piece, H100)
    assert looked_up == by_the_model


def test_every_saved_report_opens(tmp_path, monkeypatch):
    """Its layers may pass the limits on those that are typed, and their operands may lie anyhow."""
    monkeypatch.setattr(problems, "MOST_PROBLEMS", 10)
    draw = random.Random(0)

    def operand(*shape):
        tensor = torch.ones(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return draw.choice([tensor, tensor.contiguous(), tensor[..., :1].expand(shape)]).detach().requires_grad_()

    with enabled():
        torch.conv2d(operand(1, 1, 70, 70), operand(2, 1, 70, 70), stride=70).sum().backward()
        torch.conv1d(operand(1, 1, 70_000), operand(1, 1, 70_000)).sum().backward()
        for rank, transposed, _ in itertools.product((1, 2, 3), (False, True), range(10)):
            x, w = (
                operand(draw.randint(1, 2), 2, *draw.choices((4, 5), k=rank)),
                operand(2, 2, *draw.choices((1, 3), k=rank)),
            )
            window = [[draw.randint(least, least + 1)] * rank for least in (1, 0)]
            extra = [draw.randrange(window[0][0]) * transposed] * rank
            torch.convolution(x, w, None, *window, [1] * rank, transposed, extra, 1).square().sum().backward()
    tw.report().save(tmp_path / "seen.csv")
    assert len(texts(tmp_path / "seen.csv")) > 150


def test_a_report_of_version_1_opens():
    layer = "n=2 c=3 k=8 size=12x14 taps=3 stride=2 padding=1 layout=channels-first dtype=fp32 precision=tf32"
    assert texts(ROOT / "tests/stored/report_v1.csv") == [f"conv2d {layer} bias=yes", f"conv2d_weight {layer}"]


def test_a_report_of_version_2_opens():
    found = problems.read_all([str(ROOT / "tests/stored/report_v2.csv")])
    assert [len(case.op_call.further) for case in found.cases] == [0, 1, 0, 0]
    assert all(case.plans(H100) for case in found.cases)
    assert [each.launches(H100)[-1].kernel.name for each in found.fixed] == ["tw_many_jobs", "tw_normalise"]


@pytest.mark.parametrize(
    ("old", "new"), [("[16], [1]", "[16], []"), ("jobs", "job"), ("groups", "group"), ('""float32""', "7"), ("]}", "]")]
)
def test_a_damaged_call_in_a_report_is_refused(tmp_path, old, new):
    path = file_with(tmp_path, (ROOT / "tests/stored/report_v2.csv").read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"problems\.csv|save it again"):
        [each.launches(H100) for each in problems.read_all([str(path)]).fixed]
