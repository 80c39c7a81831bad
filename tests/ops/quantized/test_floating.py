"""FP8 and MXFP4 weights. Never change a file in saved/: users have ones like it."""

import io
import pathlib
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gokern as gk
from gokern import QuantizedWeight
from gokern.bench._ops.quantized import QUANTIZE, uneven, weight
from gokern.bench._record.values import FLOATS, HALVES, normal
from gokern.torch import QuantizedLinear
from ops.projections.cases import OUTPUTS, both
from ops.quantized.cases import layer
from sim.simulated import SM_80, SM_90
from support.backends import NUMPY, TORCH, TORCH_CPU
from support.derivatives import differentiate, leaf
from support.harness import Case, assert_matches, each

SAVED = pathlib.Path(__file__).parents[2] / "saved"
KINDS = "fp8", "mxfp4"


def values_of(q):
    return gk.asnumpy(gk.dequantize(q.to("cpu"), device="cpu"))


def every_value(bits, dtype):
    """Row i has code i of FP8 among uneven scales, or MXFP4's exponent i with each code in turn."""
    w, (rows, columns) = weight((256, 32), dtype, bits, 16, scales=uneven), np.indices((256, 32), "uint8")
    if bits == "mxfp4":  # an infinity would turn its row into NaN, so the greatest exponents take small codes too
        return w.but(
            codes=(columns + columns // 16) % 16 & np.where(rows < 253, 15, 9).astype("uint8"), scales=rows[:, :1]
        )
    w.scales[1], w.scales[2], w.scales[3] = -w.scales[1], 0, 2.0**-140
    return w.but(codes=np.where(columns % 3 == rows % 3, rows, rows // 4 + columns))


@each("bits", KINDS)
@each(
    "case, dtype",
    [
        *((layer(NUMPY, dtype), dtype) for dtype in FLOATS),
        (layer(SM_90, "bfloat16", "wgmma"), "bfloat16"),
        (layer(SM_80, "float16", "mma"), "float16"),
        *((layer(TORCH, x, variant), dtype) for x in HALVES for dtype in HALVES for variant in ("mma", "wgmma")),
        *((layer(TORCH, dtype, "reference"), dtype) for dtype in FLOATS),
    ],
)
def test_an_identity_gives_every_code_and_scale(case, dtype, bits):
    w, identity = every_value(bits, dtype), np.eye(32, dtype=case.dtype)
    q = w.on(case.backend)
    assert_matches(case.backend.to_numpy(gk.dequantize(q, **case.backend.options)), w.values)
    got = case.backend.to_numpy(case.call(case.backend.put(identity), q))
    with np.errstate(all="ignore"):
        values = w.values.astype(case.dtype).astype("float64")
        finite = np.isfinite(values).all(1)
        np.testing.assert_array_equal(got.T[finite].astype("float64"), values[finite])
        assert finite.sum() > 128 and not np.isfinite(got.T[~finite].astype("float64")).any()
        assert np.isnan(got.T[np.isnan(values).any(1)].astype("float64")).all()


@each("backend", [NUMPY, TORCH])
@each("bits, group_size", [("fp8", None), ("fp8", 128), ("mxfp4", 32)])
@each("rows", [1, 40, 300])
def test_experts_of_2880_inputs(backend, bits, group_size, rows):
    case = layer(backend, "bfloat16", bits=bits, group_size=group_size)
    case.check(case.x(2, rows, 2880, values=normal), case.weight(2, 72, 2880, scales=uneven), case.x(72))


@each("case", [case for backend in (NUMPY, TORCH) for bits in KINDS for case in both(backend, bits=bits)])
def test_several_weights_at_once(case):
    case.check(case.sized(13, OUTPUTS, 544, biased=(0,)))


@each(
    "backend, dtype",
    [*((backend, dtype) for backend in (NUMPY, TORCH) for dtype in FLOATS), (SM_90, "float32")],
)
def test_quantize_scales_a_group_to_448_and_rounds_as_torch_does(backend, dtype):
    dense = normal((2, 5, 200), dtype)
    dense[0, 1], dense[0, 2, 130], dense[0, 3, 7] = 0, np.inf, 6e4 if dtype == "float16" else 3.38e38
    Case(backend, QUANTIZE, dtype).check(dense, bits="fp8")
    codes, scales, _ = gk.quantize(backend.put(dense), bits="fp8", **backend.options).to("cpu").to_parts()
    codes, scales = gk.asnumpy(codes).view("uint8"), gk.asnumpy(scales)
    on_cpu = gk.quantize(dense, bits="fp8", device="cpu").to_parts()
    assert np.array_equal(codes, on_cpu[0].view("uint8")) and scales.tobytes() == on_cpu[1].tobytes()
    assert np.argwhere(np.isnan(scales)).tolist() == [[0, 2, 1]]
    if dtype != "float64":
        groups = torch.from_numpy(dense[1, :, :128].astype("float32"))
        wanted = groups.abs().amax(1, keepdim=True) / 448
        assert np.array_equal(scales[1, :, :1], wanted)
        assert np.array_equal(codes[1, :, :128], (groups / wanted).to(torch.float8_e4m3fn).view(torch.uint8))


def test_the_largest_float_stays_finite():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        dense = torch.tensor([[1.0, -1.0]], dtype=dtype) * torch.finfo(dtype).max
        assert_close(gk.dequantize(gk.quantize(dense, bits="fp8")), dense, rtol=0.08, atol=0)


@each(
    "shape, block, rows, columns",
    [
        *[(shape, None, 130, 200) for shape in ((), (1,), (2,), (2, 1, 1))],
        *[(shape, None, 1, 200) for shape in ((2, 130), (1, 130, 1))],
        ((2, 130, 2), None, 1, 128),
        ((2, 2, 2), None, 128, 128),
        ((2, 3, 7), (64, 32), 64, 32),
    ],
)
def test_the_scales_shape_says_the_blocks(shape, block, rows, columns):
    codes, scales = torch.randn(2, 130, 200).to(torch.float8_e4m3fn), torch.rand(shape).bfloat16()
    spread = scales.reshape(shape + (1,) * (3 - len(shape))).repeat_interleave(rows, 1).repeat_interleave(columns, 2)
    q = QuantizedWeight.from_fp8(codes, scales, block=block)
    assert torch.equal(gk.dequantize(q), (codes.float() * spread[:, :130, :200].float()).bfloat16())
    assert (q.bits, q.group_size, q.shape) == ("fp8", None if columns == 200 else columns, codes.shape)
    back, by_rows, zeros = q.to_parts()
    assert back.dtype == codes.dtype and torch.equal(back.view(torch.uint8), codes.view(torch.uint8)) and zeros is None
    assert torch.equal(QuantizedWeight.from_fp8(back, by_rows, block=(1, q.group_size))._packed, q._packed)


def test_mxfp4_is_read_as_transformers_reads_it_and_given_back():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = torch.randint(256, (2, 64, 6, 16)).byte(), torch.randint(110, 140, (2, 64, 6)).byte()
    q = QuantizedWeight.from_mxfp4(blocks, scales)
    assert torch.equal(gk.dequantize(q), mxfp4.convert_moe_packed_tensors(blocks, scales).cpu().mT)
    assert_close(q.to_parts(), (blocks, scales, None))
    assert (q.bits, q.group_size, 8 * q.nbytes) == ("mxfp4", 32, 4.25 * 2 * 64 * 192)


def test_refusals_name_the_argument():
    codes, fp8, mxfp4 = np.zeros((3, 200), "uint8"), QuantizedWeight.from_fp8, QuantizedWeight.from_mxfp4
    for words, make in {
        "codes is float8_e5m2, but must be float8_e4m3fn": lambda: fp8(torch.ones(3, 4).to(torch.float8_e5m2), 1.0),
        r"scales has shape \(3, 3\) beside": lambda: fp8(codes, np.ones((3, 3))),
        r"scales has shape \(2,\) beside": lambda: fp8(codes, np.ones(2)),
        r"scales has shape \(2, 3, 1\) beside": lambda: fp8(codes, np.ones((2, 3, 1))),
        r"must have shape \(3, 7\) for blocks": lambda: fp8(codes, np.ones((3, 2)), block=(1, 32)),
        "block is 128": lambda: fp8(codes, 1.0, block=128),
        r"block is \(0, 1\)": lambda: fp8(codes, 1.0, block=(0, 1)),
        "scales is float64, but must be uint8": lambda: mxfp4(codes, np.ones((3, 2))),
        r"blocks has shape \(3, 200\), but must have shape \(3, 2, 16\)": lambda: mxfp4(codes, codes[:, :2]),
        """bits is 'mxfp4', but must be 4 or 8, or "fp8\"""": lambda: gk.quantize(np.ones((3, 32)), bits="mxfp4"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            make()


# Version 2, as the manual describes it.
HEADER = {"version": 2, "signed": 1, "has_zeros": 0, "has_g_idx": 0, "dtype": np.zeros((), "float32")}
FIELDS = {
    "fp8": {"shape": [2, 3], "bits": 8, "group_size": 2, "exponent_bits": 4}
    | {"codes": np.uint8([[0x38, 0xFE, 0x01], [0x00, 0x44, 0xB0]]), "scales": np.float32([[2, 512], [0.5, 3]])},
    "mxfp4": {"shape": [1, 32], "bits": 4, "group_size": 32, "exponent_bits": 2}
    | {"codes": np.uint8([[0x10, 0x32, 0x54, 0x76, 0x9F] + [0] * 11]), "scales": np.uint8([[128]])},
}
VALUES = {"fp8": [[2, -896, 1], [0, 1.5, -1.5]], "mxfp4": [[0, 1, 2, 3, 4, 6, 8, 12, -12, -1] + [0] * 22]}


@each("bits", KINDS)
def test_the_documented_fields_are_read_and_written(bits):
    fields = {name: np.asarray(value) for name, value in (HEADER | FIELDS[bits]).items()}
    q = QuantizedWeight.from_dict(fields)
    assert values_of(q).tolist() == values_of(pickle.loads(pickle.dumps(q))).tolist() == VALUES[bits]
    assert set(q.to_dict()) == set(fields)
    for name, array in q.to_dict().items():
        assert_matches(array, fields[name])
    damages = {"exponent_bits": 5, "has_zeros": 1, "signed": 0, "scales": fields["scales"].astype("float16")}
    for name, value in damages.items():
        with pytest.raises((TypeError, ValueError), match=f"{name} is .* for {bits}"):
            QuantizedWeight.from_dict(fields | {name: np.asarray(value)})
    with pytest.raises(ValueError, match="exponent_bits is present"):
        QuantizedWeight.from_dict(fields | {"version": np.array(1)})


@each("bits", KINDS)
def test_released_files_still_load(bits):
    with np.load(SAVED / "quantized_weights_v2.npz") as arrays:
        assert values_of(QuantizedWeight.from_dict(arrays, prefix=bits + ".")).tolist() == VALUES[bits]
    program = torch.export.load(SAVED / f"quantized_{bits}_v2.pt2").module()
    assert program(torch.eye(len(VALUES[bits][0]))).T.tolist() == VALUES[bits]


@each("bits", KINDS)
def test_a_layer_takes_the_state_dict_and_differentiates(bits):
    q = weight((5, 64), "float64", bits, 32, scales=uneven).on(TORCH_CPU)
    torch.save(QuantizedLinear.from_weight(q).state_dict(), file := io.BytesIO())
    module = QuantizedLinear(64, 5, False, dtype=torch.float64)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    x = leaf((3, 64))
    assert_close(differentiate(module, [x]), differentiate(lambda x: x @ gk.dequantize(q).T, [x]))


def test_quantize_compiles():
    def block(x, dense):
        return gk.quantized_linear(x, gk.quantize(dense, bits="fp8", group_size=None))

    tensors = leaf((3, 10)), leaf((5, 10), seed=1).detach()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_close(differentiate(compiled, tensors), differentiate(block, tensors))
