"""Saving, copying and moving a QuantizedWeight. Never change a file in saved/: users have ones like it."""

import contextlib
import copy
import io
import pathlib
import pickle

import numpy as np
import pytest
import torch

import gokern as gk
from gokern import QuantizedWeight
from gokern.bench._ops.quantized import uneven, weight
from gokern.torch import QuantizedLinear
from support.backends import BACKENDS, NUMPY, TORCH, TORCH_CPU, Jax
from support.harness import assert_matches, each

SAVED = pathlib.Path(__file__).parents[2] / "saved"

# Version 1, as the manual describes it. The codes are [[-8, 7, 0, 1, -1], [2, 3, -4, 5, 6]], the zero points
# [[0, 1, -1], [2, 0, -8]].
FIELDS = {
    "version": np.array(1),
    "shape": np.array([2, 5]),
    "bits": np.array(4),
    "group_size": np.array(2),
    "signed": np.array(1),
    "has_zeros": np.array(1),
    "has_g_idx": np.array(1),
    "dtype": np.zeros((), "float32"),
    "codes": np.array([[0xF0, 0x98, 0x07], [0xBA, 0xD4, 0x0E]], "uint8"),
    "scales": np.array([[1, 2, 4], [0.5, 0.25, 8]], "float16"),
    "zeros": np.array([[8, 9, 7], [10, 8, 0]], "uint8"),
    "g_idx": np.array([1, 0, 2, 0, 1], "int32"),
}
VALUES = [[-18, 7, 4, 1, -4], [0.5, 0.5, 32, 1.5, 1.5]]


def values_of(q):
    return gk.asnumpy(gk.dequantize(q.to("cpu"), device="cpu"))


def test_the_documented_fields_are_read_and_written():
    q = QuantizedWeight.from_dict(FIELDS)
    assert_matches(values_of(q), np.array(VALUES, "float32"))
    assert list(q.to_dict()) == list(FIELDS)
    for name, array in q.to_dict().items():
        assert_matches(array, FIELDS[name])


def test_released_files_still_load():
    with np.load(SAVED / "quantized_weight_v1.npz") as arrays:
        assert values_of(QuantizedWeight.from_dict(arrays)).tolist() == VALUES
    assert values_of(pickle.loads((SAVED / "quantized_weight_v1.pickle").read_bytes())).tolist() == VALUES
    layer = QuantizedLinear(5, 2)
    layer.load_state_dict(torch.load(SAVED / "quantized_state_dict_v1.pt"))
    with torch.serialization.safe_globals([QuantizedLinear, QuantizedWeight]):
        whole = torch.load(SAVED / "quantized_linear_v1.pt")
    for loaded in layer, whole:
        assert (loaded(torch.eye(5)) - torch.tensor([10, 20])).T.tolist() == VALUES


WEIGHTS = {
    "int4": weight((67, 75), "bfloat16", group_size=32, scales=uneven, shuffled=True),
    "signed": weight((2, 3, 75), "float32", group_size=None, zeros=False, signed=True).but(dtype="float16"),
    "int8": weight((3, 75), "float64", bits=8, signed=True),
    "wide": weight((3, 75), "float16").but(zeros=np.array([[-5], [3], [300]])),
}


@each("backend", [NUMPY, TORCH_CPU, TORCH])
@each("name", WEIGHTS)
def test_a_dict_holds_dense_host_arrays_and_comes_back(backend, name):
    q = WEIGHTS[name].on(backend)
    arrays = q.to_dict(prefix="layer.")
    for array in arrays.values():
        assert array.flags.c_contiguous if backend is NUMPY else array.is_contiguous() and array.is_cpu
    if backend.on_gpu:
        arrays = {key: array.cuda() for key, array in arrays.items()}
    back = QuantizedWeight.from_dict(arrays | {"layer.bias": None}, prefix="layer.")
    assert (repr(back), back.nbytes) == (repr(q), q.nbytes)
    assert_matches(values_of(back), WEIGHTS[name].values)


@each("name", WEIGHTS)
def test_numpys_files_keep_every_type(name):
    np.savez(file := io.BytesIO(), **WEIGHTS[name].on(NUMPY).to_dict())
    with np.load(io.BytesIO(file.getvalue())) as arrays:
        assert_matches(values_of(QuantizedWeight.from_dict(arrays)), WEIGHTS[name].values)


@each("backend", BACKENDS)
def test_pickles_and_copies_keep_the_kind_and_device(backend):
    w = weight((67, 200), "float16", shuffled=True)
    q = w.on(backend)
    # JAX unpickles onto its default device.
    with backend.jax.default_device(backend.place) if isinstance(backend, Jax) else contextlib.nullcontext():
        unpickled = pickle.loads(pickle.dumps(q))
    for twin in unpickled, copy.deepcopy(q), copy.copy(q):
        result = gk.dequantize(twin, **backend.options)
        assert backend.made(result) and repr(twin) == repr(q)
        assert_matches(backend.to_numpy(result), w.values)


@each("backend", [TORCH_CPU, TORCH])
def test_torch_load_maps_a_weight(backend):
    file = io.BytesIO()
    torch.save(WEIGHTS["int4"].on(backend), file)
    file.seek(0)
    q = torch.load(file, "cpu", weights_only=False)
    assert q.device == torch.device("cpu")
    assert_matches(values_of(q), WEIGHTS["int4"].values)


def test_a_deep_copy_has_its_own_memory():
    q = gk.quantize(torch.full((2, 8), 15.0))
    twin = copy.deepcopy(q)
    gk.quantize(torch.zeros(2, 8), out=q)
    assert (gk.dequantize(twin) == 15).all()


@each("name", FIELDS)
def test_a_missing_field_is_named(name):
    with pytest.raises(ValueError, match=f"from_dict: w.{name} is missing"):
        QuantizedWeight.from_dict({f"w.{key}": array for key, array in FIELDS.items() if key != name}, prefix="w.")


@pytest.mark.parametrize(
    "name, value, words",
    [
        ("version", np.array(3), "version is 3, but must be 1 or 2; a later version needs a later gokern"),
        ("version", np.array(1.0), "version is float64"),
        ("version", np.array([1, 1]), r"version has shape \(2,\)"),
        ("shape", np.array([10]), r"shape is \[10\]"),
        ("shape", np.array([2, -5]), "shape holds -5"),
        ("shape", np.array([2, 7]), r"codes has shape \(2, 3\), but must have shape \(2, 4\) for a shape of \(2, 7\)"),
        ("bits", np.array(5), "bits is 5"),
        ("bits", np.array(8), "codes has shape .* 8 bits"),
        ("group_size", np.array(-2), "group_size is -2"),
        ("group_size", np.array(3), "scales has shape .* group_size of 3"),
        ("signed", np.array(2), "signed is 2"),
        ("has_zeros", np.array(0), "zeros is present"),
        ("has_g_idx", np.array(0), "g_idx is present"),
        ("dtype", np.array(0), "dtype is int64"),
        ("codes", FIELDS["codes"][:1], r"codes has shape \(1, 3\)"),
        ("codes", FIELDS["codes"].astype("float16"), "codes is float16, but must be uint8"),
        ("codes", "text", "codes "),
        ("scales", FIELDS["scales"].T, r"scales has shape \(3, 2\)"),
        ("scales", FIELDS["zeros"], "scales is uint8"),
        ("zeros", FIELDS["zeros"] + 6, "zeros holds 16"),
        ("zeros", FIELDS["zeros"].astype("int8"), "zeros is int8"),
        ("zeros", FIELDS["zeros"][:, :1], r"zeros has shape \(2, 1\)"),
        ("g_idx", np.array([1, 1, 2, 0, 1]), "g_idx has groups of other sizes"),
        ("g_idx", np.array([1, 0, 3, 0, 1]), "g_idx holds 3"),
        ("g_idx", None, "g_idx is None"),
    ],
)
def test_a_damaged_field_is_named(name, value, words):
    with pytest.raises((TypeError, ValueError), match=f"from_dict: {words}"):
        QuantizedWeight.from_dict(FIELDS | {name: value})


def test_a_pickle_is_checked_as_a_dict_is():
    state = QuantizedWeight.from_dict(FIELDS).__getstate__()
    assert set(state) == {*FIELDS, "like"}
    with pytest.raises(ValueError, match="QuantizedWeight: version is 3"):
        object.__new__(QuantizedWeight).__setstate__(state | {"version": np.array(3)})


def test_attributes():
    q = WEIGHTS["signed"].on(TORCH_CPU)
    assert (q.dtype, q.device, q.g_idx) == (torch.float16, torch.device("cpu"), None)
    assert repr(q) == (
        "gokern.QuantizedWeight(shape=(2, 3, 75), dtype=float16, bits=4, group_size=None, signed=True, device='cpu')"
    )
    q = WEIGHTS["int4"].on(NUMPY)
    assert (q.dtype, q.device) == (np.dtype("bfloat16"), "cpu")
    with pytest.raises(TypeError, match=r"comes from gokern\.quantize"):
        QuantizedWeight(np.ones((2, 2)))


@each("backend", [NUMPY, TORCH_CPU])
def test_another_type_rounds_the_same_products(backend):
    w = WEIGHTS["int4"]
    q = w.on(backend)
    for other in q.to("float32"), q.to(torch.float32), q.to(np.float32), q.to("cpu", "float32"), q.to(dtype="float32"):
        assert_matches(values_of(other), w.but(dtype="float32").values)
    assert_matches(values_of(q.to("float16").to("bfloat16")), w.values)
    for wrong in torch.int8, "gpu":
        with pytest.raises(TypeError, match="to: dtype is"):
            q.to(wrong)


@pytest.mark.gpu("torch")
@each("backend, kind", [(NUMPY, gk.Array), (TORCH_CPU, torch.Tensor)])
def test_moving_to_a_gpu_and_back(backend, kind):
    w = WEIGHTS["int4"]
    q = w.on(backend).to("cuda")
    result = gk.dequantize(q)
    assert (str(q.device), type(result)) == ("cuda:0", kind)
    assert_matches(gk.asnumpy(result), w.values)
    assert backend.made(gk.dequantize(q.to("cpu"), device="cpu"))


def packed_by_the_manual(fields, order):
    """Return version 1 of the packing that exported programs hold."""
    bits, (n, k) = int(fields["bits"]), fields["shape"]
    rows, columns = -(-n // 64) * 64, -(-k // 64) * 64

    def halves(array):
        return np.stack([array & 15, array >> 4], -1).reshape(len(array), -1)

    def padded(array, width):
        return np.pad(array, [(0, rows - n), (0, width - array.shape[1])]).reshape(-1, 64, width)

    codes = (halves(fields["codes"]) if bits == 4 else fields["codes"])[:, np.arange(k) if order is None else order]
    tile, warp, lane, word, j = np.indices((columns * bits // 256, 4, 32, 4, 16 // bits))
    p = word * (16 // bits) + j
    row, column = 16 * warp + 2 * (lane // 4) + p % 2, tile * (256 // bits) + 8 * (p // 2) + 2 * (lane % 4)
    groups, slabs = fields["scales"].shape[1], []
    for i, slab in enumerate(padded(codes.astype(np.int64), columns)):
        pairs = (slab[row, column] | slab[row, column + 1] << 16) << j * bits
        slabs.append(pairs.sum(-1).astype("<u4").tobytes())
        for group in range(groups):
            slabs[i] += padded(fields["scales"], groups)[i, :, group].tobytes()
            if "zeros" in fields:
                zeros = padded(fields["zeros"], groups)[i, :, group]
                slabs[i] += (zeros[::2] | zeros[1::2] << 4 if bits == 4 and zeros.itemsize == 1 else zeros).tobytes()
    return slabs


@each("backend", [TORCH_CPU, TORCH])
@pytest.mark.parametrize(
    "w, text",
    [
        (WEIGHTS["int4"], "v1 67 75 uint4 32 packed bfloat16 bfloat16"),
        (WEIGHTS["int8"], "v1 3 75 int8 128 packed float64 float64"),
        (WEIGHTS["wide"].but(dtype="float32"), "v1 3 75 uint4 128 wide float16 float32"),
        (weight((130, 200), bits=8, group_size=None, zeros=False), "v1 130 200 uint8 0 none float32 float32"),
        (None, "v1 67 75 int4 32 none float32 float32"),
    ],
)
def test_an_exported_program_holds_the_documented_packing(backend, w, text):
    """Never change this. Another packing takes another version, and programs with this one must still run."""
    dense = torch.randn(67, 75, device=backend.device)
    q = gk.quantize(dense, group_size=32, symmetric=True) if w is None else w.on(backend)
    program = torch.export.export(QuantizedLinear.from_weight(q), (torch.ones(q.shape[1]).to(q.device, q.dtype),))
    (call,) = program.graph.find_nodes(op="call_function", target=torch.ops.gokern.quantized_linear.default)
    held = {name: gk.asnumpy(tensor) for name, tensor in program.constants.items()}
    fields = {name: gk.asnumpy(tensor) for name, tensor in q.to_dict().items()}
    order = np.argsort(fields["g_idx"], kind="stable") if "g_idx" in fields else None
    assert call.args[3] == text and np.array_equal(held.get("_order"), order)
    assert [slab.tobytes() for slab in held["_packed"]] == packed_by_the_manual(fields, order)


def test_a_later_packing_asks_for_a_later_release():
    packed = torch.zeros(1, 1, dtype=torch.uint8, device="meta")
    with pytest.raises(ValueError, match="a later one needs a later gokern"):
        torch.ops.gokern.dequantize(packed, None, "v3 and so on")
