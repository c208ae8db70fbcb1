"""Random pooling calls, and how to hold any back end to the reference on them."""

import math
from dataclasses import dataclass, field

import numpy as np

import poolkit as pk
from poolkit.spec.dtypes import DTYPES, dtype_of

TYPES = list(DTYPES)
EDGES = ["omit", "wrap", "reflect", "mirror", "nearest"]
# Below, on and above the lanes of every vector width.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 70]
FEATURES = ("types", "layouts", "geometry", "edges", "masks", "post", "adaptive", "whole", "large")
SHAPED = ("footprints", "constants")  # further features, which are never chosen at random
NONLINEAR = ("lp_pool", "var_pool", "std_pool")
MOST_TAPS = 400_000  # in one call, which keeps the reference quick


def numpy_dtype(name):
    return dtype_of(name).numpy


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, shape, dtype, *, plain=False):
    """Few distinct values, so that ties are common and sums exact. Unless `plain`, also the awkward ones."""
    data_type = dtype_of(dtype)
    values = rng.integers(max(data_type.lowest, -8), min(data_type.highest, 8) + 1, shape)
    if not data_type.is_float:
        if not plain and data_type.family != "bool" and rng.random() < 0.6:
            return rng.integers(data_type.lowest, data_type.highest, shape, data_type.numpy, endpoint=True)
        return np.asarray(values).astype(data_type.numpy)
    values = values / 4 if plain or rng.random() < 0.5 else rng.normal(size=shape)
    if not plain and rng.random() < 0.5:
        special = rng.choice([np.nan, np.inf, -np.inf, -0.0, 0.0], shape)
        values = np.where(rng.random(shape) < pick(rng, [0.01, 0.1, 0.9]), special, values)
    return np.asarray(values).astype(data_type.numpy)


def channels_last(x):
    """The same array with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def scrambled(rng, x):
    """The same array in any axis order, with some axes reversed or spaced out, and perhaps unaligned."""
    order = rng.permutation(x.ndim)
    steps = [pick(rng, [1, 1, 1, 1, -1, 2]) for _ in order]
    shape = [x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    skew = int(rng.random() < 0.1)
    memory = np.zeros(math.prod(shape) * x.itemsize + skew, np.uint8)[skew:].view(x.dtype).reshape(shape)
    view = memory[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = x
    return view


def as_floats(array):
    return np.asarray(array).astype(np.float64)


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))


def assert_close(found, expected, slack):
    """Equal within `slack`, and then a rounding to the arrays' type."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    dtype = dtype_of(found.dtype)
    last_place = 2.0**-dtype.mantissa if dtype.is_float else 0
    smallest = last_place * 4 / dtype.highest if dtype.is_float else 1
    np.testing.assert_allclose(as_floats(found), as_floats(expected), rtol=last_place, atol=slack + smallest)


def on_reference(function, *args, **kwargs):
    with pk.use_backend("reference"):
        return function(*args, **kwargs)


@dataclass
class Case:
    op: str  # the name of a public function
    x: np.ndarray
    window: object
    options: dict = field(default_factory=dict)
    taps: int = 1

    def __repr__(self):
        def shown(value):
            is_array = isinstance(value, np.ndarray)
            return f"<{value.dtype} {value.shape} strides {value.strides}>" if is_array else repr(value)

        options = "".join(f", {name}={shown(value)}" for name, value in self.options.items())
        return f"{self.op}({shown(self.x)}, {self.window}{options})"

    @property
    def selects(self):
        return "max" in self.op or "min" in self.op

    def forward(self):
        options = dict(self.options)
        if "out" in options:  # each run gets the same old contents, in the same layout
            options["out"] = scrambled(np.random.default_rng(self.x.size), options["out"])
        outputs = getattr(pk, self.op)(self.x, self.window, **options)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def backward(self):
        options = {
            name: value for name, value in self.options.items() if name not in ("return_indices", "out")
        }
        y, backward = pk.vjp(getattr(pk, self.op), self.x, self.window, **options)
        grad = np.empty_like(y, y.dtype if dtype_of(y.dtype).is_float else np.float32)
        grad[...] = random_values(np.random.default_rng(0), y.shape, grad.dtype, plain=True)
        return backward(grad)

    def check_forward(self):
        with np.errstate(all="ignore"):
            (found, *indices), (expected, *expected_indices) = self.forward(), on_reference(self.forward)
            is_whole = not dtype_of(self.x.dtype).is_float and not dtype_of(found.dtype).is_float
            is_whole &= self.op not in NONLINEAR and not isinstance(self.options.get("divisor"), float)
            if "post" in self.options:
                sizes = np.abs(as_floats(expected))
                assert_close(found, expected, 1e-5 * (self.taps + sizes[np.isfinite(sizes)].max(initial=0)))
            elif is_whole or (self.selects and found.dtype == self.x.dtype):
                assert_same_bits(found, expected)
            elif self.selects:
                np.testing.assert_array_equal(as_floats(found), as_floats(expected))
            else:
                values = np.append(as_floats(self.x), self.options.get("cval", 0))
                sizes = np.abs(values) ** (2 if self.op == "var_pool" else 1)
                terms = (
                    1 if "avg" in self.op and isinstance(self.options.get("divisor", ""), str) else self.taps
                )
                terms **= 1 / min(1, self.options.get("p", 1))
                unit = 2.0 ** (-48 if self.x.dtype == found.dtype == np.float64 else -19)
                assert_close(found, expected, unit * terms * sizes[np.isfinite(sizes)].max(initial=0))
        for pair in zip(indices, expected_indices, strict=True):
            assert_same_bits(*pair)

    def check_backward(self):
        with np.errstate(all="ignore"):
            found, expected = self.backward(), on_reference(self.backward)
            sizes = np.abs(as_floats(expected))
            unit = 2.0 ** (-46 if self.x.dtype == np.float64 and "dtype" not in self.options else -18)
            scale = math.sqrt(self.taps) + sizes[np.isfinite(sizes)].max(initial=0)
            assert_close(found, expected, 0 if self.selects else unit * scale)


def random_case(rng, features=None, *, differentiable=False):
    """A valid call that uses the named `FEATURES`; by default, a random few of them."""
    if features is None:
        features = [name for name in FEATURES if rng.random() < (0.5 if name in FEATURES[:3] else 0.15)]
    while True:
        case = _geometry(rng, features)
        try:
            shape = on_reference(getattr(pk, case.op), case.x[:0], case.window, **case.options).shape
        except ValueError:  # no window fits, or its footprint is empty
            continue
        shape = (len(case.x), *shape[1:])
        if max(math.prod(shape) * case.taps, case.x.size) <= MOST_TAPS:
            return _filled_in(rng, case, shape, features, differentiable)


def _geometry(rng, features):
    """The operation and its windows, on a stand-in array of (batch, channels, *space)."""
    rank = pick(rng, [1, 2, 2, 2, 3])
    is_wide = rng.random() < 0.5  # either many channels or long rows
    space = [int(rng.integers(1, 10)) for _ in range(rank)]
    if not is_wide:
        space[-1] = pick(rng, LENGTHS) * pick(rng, [1, 2, 3]) + int(rng.integers(3))
    op, options = pick(rng, ["max", "max", "min", "avg", "avg", "sum", "lp", "var", "std"]) + "_pool", {}
    window = [int(pick(rng, [1, 2, 2, 3, 3, 4, 5])) for _ in space]
    if "large" in features:
        window = [int(rng.integers(1, [400, 24, 8][rank - 1])) for _ in space]
        space = [size + length for size, length in zip(space, window, strict=True)]
    shape = (pick(rng, [1, 2, 3]), pick(rng, LENGTHS if is_wide else [1, 2, 3, 4]), *space)
    x, taps = np.broadcast_to(np.float32(0), shape), math.prod(window)
    if "adaptive" in features:
        size = [int(rng.integers(1, length + 3)) for length in space]
        taps = math.prod(length // outputs + 2 for length, outputs in zip(space, size, strict=True))
        return Case(pick(rng, ["adaptive_max_pool", "adaptive_avg_pool"]), x, size, {}, taps)
    if "whole" in features:
        axes = rng.permutation(range(1, len(shape)))[: rng.integers(1, len(shape))].tolist()
        options = {"axes": axes, "keepdims": rng.random() < 0.5}
        return Case(op, x, None, options, math.prod(shape[axis] for axis in axes))
    options["stride"] = pick(rng, [1, 2, window, [int(rng.integers(1, 5)) for _ in space]])
    options["padding"] = pick(rng, [0, [(length // 2,) * 2 for length in window]])
    if "geometry" in features or "edges" in features:
        uneven = [tuple(rng.integers(0, length + 2, 2).tolist()) for length in window]
        options["padding"] = pick(rng, [1, uneven, uneven, "same", "same_lower", "causal"])
        options["dilation"] = [pick(rng, [1, 1, 2, 3]) for _ in space]
        options["ceil_mode"] = rng.random() < 0.5
        if rng.random() < 0.3:
            options["axes"] = rng.permutation(range(1, len(shape)))[:rank].tolist()
    if "edges" in features:
        options["edge"] = pick(rng, [pick(rng, EDGES[1:]), [pick(rng, EDGES) for _ in space]])
    if "constants" in features:
        options["edge"] = pick(
            rng, ["constant", [pick(rng, ["constant", "constant", *EDGES]) for _ in space]]
        )
        options["padding"] = options["padding"] or 1
    if "footprints" in features:
        options["footprint"], window = rng.random(window) < pick(rng, [0.3, 0.7, 0.95]), None
    return Case(op, x, window, options, taps)


def _filled_in(rng, case, result_shape, features, differentiable):
    options = case.options

    def laid_out(array):
        if "layouts" in features and rng.random() < 0.7:
            return scrambled(rng, array)
        return channels_last(array) if is_last and array.ndim > 2 else array

    def broadcasting(shape, dtype):
        own = [size if rng.random() < 0.6 else 1 for size in shape][pick(rng, [0, 0, 1, len(shape)]) :]
        return laid_out(random_values(rng, own, dtype, plain=True))

    is_last, has_post = rng.random() < 0.5, "post" in features and not differentiable
    source = pick(rng, TYPES if "types" in features else ["float32", "float32", "float64", "uint8"])
    plain = has_post or (differentiable and case.op in NONLINEAR)
    case.x = laid_out(random_values(rng, case.x.shape, source, plain=plain))
    if "types" in features and not differentiable and rng.random() < 0.5:
        options["dtype"] = numpy_dtype(pick(rng, TYPES))
    if case.selects:
        options["return_indices"] = pick(rng, [False, False, True, "window"])
    if case.op == "avg_pool":
        options["divisor"] = pick(rng, ["valid", "valid", "padded", "window", 3, -2.5])
    if case.op == "lp_pool":
        options["p"] = pick(rng, [2, 2, 1, 3, 0.5, math.inf])
    if case.op in ("var_pool", "std_pool"):
        options["ddof"] = pick(rng, [0, 0, 1, 2])
    if "weights" in features:
        case.op, options["weights"] = "avg_pool", abs(broadcasting(case.x.shape, pick(rng, TYPES)))
        for name in ("return_indices", "divisor", "p", "ddof"):
            options.pop(name, None)
    if "constants" in features:  # which of two zeros wins is not promised here
        floats = [0.25, -1.5] if plain or differentiable else [0.25, -1.5, math.nan]
        options["cval"] = pick(rng, floats if dtype_of(source).is_float else [0, 1])
    if "masks" in features:
        if rng.random() < 0.6:
            options["where"] = broadcasting(case.x.shape, pick(rng, ["bool", "bool", "uint8", "int64"]))
        options["skipna"] = rng.random() < 0.5
        options["min_count"] = pick(rng, [1, 1, 2, case.taps])
        options["fill"] = pick(rng, [None, 1])
        is_integer = not dtype_of(options.get("dtype", source)).is_float
        if case.selects and is_integer and options["min_count"] > 1:
            options["fill"] = 1
    if has_post:
        operand = broadcasting(result_shape, pick(rng, TYPES if "types" in features else ["float32"]))
        keep = broadcasting(result_shape, "bool")
        steps = [
            pk.post.add(operand),
            pk.post.mul(operand),
            pk.post.max(operand),
            pk.post.select(operand, keep),
        ]
        steps += [pk.post.relu(0.25), pk.post.linear(0.5, 1), pk.post.clip(-1, 1), pk.post.tanh()]
        steps += [pk.post.accumulate(0.5)]
        options["post"] = [pick(rng, steps) for _ in range(rng.integers(1, 4))]
    updates = any(op.step.reads_out for op in options.get("post", ()))
    if updates or ("layouts" in features and not differentiable and rng.random() < 0.3):
        options["out"] = random_values(rng, result_shape, options.get("dtype", source), plain=True)
    return case
