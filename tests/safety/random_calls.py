"""Random calls of the public functions.

Three streams of chance make a call. `kind` decides what kernels are specialised on (function, types, window,
layout), `sizes` the pooled axes' lengths, and `each` the batch, the ids and the values. Calls of one kind
share a few kernels, since a compile takes as long as ten calls.
"""

import math
import random

import numpy as np
from safety.cases import OPTIMISERS, REFUSALS, Case, OptimiserStep

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.spec.dtypes import DTYPES, dtype_of

TYPES = [*DTYPES, *["float32"] * 10, "float64", "uint8", "bfloat16", "float16"]
FLOATS = [name for name in TYPES if DTYPES[name].is_float]
ID_TYPES = ["int64", "int32"] * 4 + ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]
AROUND_VECTORS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 100, 129]
SHAPES_OF_A_KIND = 7  # short axes are compiled in, so each shape may cost a kernel
NONLINEAR = ("lp_pool", "var_pool", "std_pool", "median_pool", "quantile_pool")
WINDOW_FUNCTIONS = ["max_pool"] * 5 + ["avg_pool"] * 4 + ["min_pool", "sum_pool", "sum_pool", *NONLINEAR]
WINDOW_FUNCTIONS += ["mode_pool"]
NONSENSE = [0, -1, -(2**31), 2**31, 2**32 + 1, 2**40, 2**63 - 1, 2**63, -(2**63), 2**64 + 2, 10**30]
NONSENSE += [1.5, math.nan, math.inf, None, True, "same", (), [[]], (1, 2, 3, 4, 5, 6)]


class CallGenerator:
    def __init__(self, seed, variant):
        self.kind = random.Random(seed)
        self.each = random.Random(seed * 1000 + variant)
        self.sizes = random.Random(f"{seed} {variant % SHAPES_OF_A_KIND}")
        # The reference is slow, so only every eighth call of a kind may be large.
        self.is_large = variant % 8 == 0
        self.values = np.random.default_rng([seed, variant])

    def case(self):
        makers = (
            [self.sliding] * 9
            + [self.large] * 3
            + [self.wide, self.wide, self.whole, self.adaptive, self.unpool]
        )
        makers += [self.gather, self.scatter, self.scatter, self.bags, self.bags, self.segments]
        makers += [self.softmax]
        makers += [self.optimiser_step] * 2
        case = self.kind.choice(makers)()
        case.seed_layout = self.layout()
        if self.each.random() < 0.1:
            self.spoil(case)
        return case

    # Arrays

    def rarely(self, chance=0.15):
        return self.kind.random() < chance

    def numbers(self, shape, name, *, extremes=True):
        """Halves of small integers, which tie often and add up exactly; at times the type's extremes."""
        dtype = DTYPES[name]
        extremes = extremes and self.each.random() < 0.3
        if dtype.is_float:
            drawn = np.asarray(self.values.integers(-6, 7, shape) / 2)
            for special in (np.nan, np.inf, -np.inf, -0.0) if extremes else ():
                drawn[self.values.random(shape) < self.each.choice([0, 0.01, 0.3])] = special
            return drawn.astype(dtype.numpy)
        low, high = dtype.lowest, dtype.highest
        if not extremes:
            low, high = max(low, -9), min(high, 9)
        return np.asarray(self.values.integers(low, high, shape, dtype.numpy, endpoint=True))

    def layout(self, *, writable=False):
        """A function that gives an array other strides, the same for every call of this kind."""
        forms = ["dense"] * 12 + ["shuffled"] * 3 + ["reversed", "stepped", "cropped", "unaligned", "swapped"]
        form, seed = self.kind.choice(forms + ([] if writable else ["broadcast"])), self.kind.random()

        def arrange(array):
            chance = random.Random(seed)
            if array.ndim and form != "dense":
                order = chance.sample(range(array.ndim), array.ndim)
                array = _rearranged(array.transpose(order), form, chance.randrange(array.ndim))
                array = array.transpose(np.argsort(order))
            array.flags.writeable = writable
            return array

        return arrange

    def array(self, shape, name, *, writable=False, extremes=True):
        return self.layout(writable=writable)(self.numbers(shape, name, extremes=extremes))

    def broadcasting(self, shape):
        return tuple(1 if self.rarely(0.4) else size for size in shape)[self.kind.randint(0, 1) :]

    def ids(self, shape, rows, invalid):
        name = self.kind.choice(ID_TYPES)
        dtype = DTYPES[name]
        low = max(dtype.lowest, -rows if invalid == "wrap" else 0)
        ids = self.values.integers(low, max(min(rows, dtype.highest), 1), shape).astype(name)
        if self.each.random() < 0.3:
            ids[self.values.random(shape) < 0.7] = 0  # one hot id
        if ids.size and self.each.random() < (0.6 if invalid == "skip" else 0.1):
            for _ in range(self.each.randint(1, 4)):
                bad = self.each.choice([rows, rows + 1, -1, -rows - 1, 2**32, 2**61, -(2**63), 2**64])
                ids.flat[self.each.randrange(ids.size)] = min(max(bad, dtype.lowest), dtype.highest)
        return self.layout()(ids)

    def offsets(self, count):
        cuts = np.sort(self.values.integers(0, count + 1, self.each.choice([0, 1, 2, 5, 40])))
        offsets = np.array([0, *cuts, count]).astype(self.kind.choice(["int64", "int32", "uint64"]))
        if self.each.random() < 0.1:
            offsets[self.each.randrange(len(offsets))] = self.each.choice([0, 1, count + 1, 2**31 - 1])
        return self.layout()(offsets)

    # Windows

    def space(self, lengths):
        """A shape with pooled axes of these lengths, and their numbers."""
        inner = self.kind.choice(AROUND_VECTORS if math.prod(lengths) < 400 else [2, 3, 8, 17])
        after = self.kind.choice([(), (), (3,), (inner,), (inner,)])
        # Kernels check no bounds on planes far from both ends, so a plane that is small comes many times.
        most = max((16_000 if self.is_large else 1000) // math.prod([*lengths, *after]), 1 + self.is_large)
        batch = min(self.each.choice([1, 2, 3, 5] if self.rarely(0.4) else [2, 17, 18, 40, 70]), most)
        batch = 0 if self.each.random() < 0.01 else batch
        before = self.kind.choice([(), (batch,), (batch,), (batch,), (-(-batch // 3), 3)])
        if not self.is_large and math.prod([*lengths, *after]) > 1000:
            before, after = (), after if math.prod(lengths) < 100 else ()
        shape, axes = [*before, *lengths, *after], list(range(len(before), len(before) + len(lengths)))
        if len(axes) > 1 and self.rarely(0.08):
            shape.insert(axes[-1], 2)
            axes[-1] += 1
        return tuple(shape), tuple(axes)

    def lengths(self, least):
        """Lengths for some pooled axes, often about the least; in half the kinds, several sets."""
        source = self.sizes if self.rarely(0.5) else self.kind
        spare = [*[7] * (len(least) - 1), {1: 150, 2: 40}.get(len(least), 9)]
        spare = [source.choice([1, most, most, most]) for most in spare]
        return [max(1, n + source.randint(-1, most)) for n, most in zip(least, spare, strict=True)]

    def sliding(self, windows=(1, 2, 2, 3, 3, 3, 4, 5, 7), counts=(1, 1, 2, 2, 2, 3)):
        kind, count = self.kind, self.kind.choice(counts)
        window = [kind.choice(windows if count < 3 else (1, 2, 3)) for _ in range(count)]
        dilation = [kind.randint(1, 3) for _ in window] if self.rarely() else [1] * count
        extents = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
        pairs = [(kind.randint(0, e + 1), kind.randint(0, e + 1)) for e in extents]
        options = {
            "window": tuple(window),
            "stride": kind.choice([1, 1, 2, 2, tuple(window), tuple(kind.randint(1, 6) for _ in window)]),
            "dilation": tuple(dilation),
            "padding": kind.choice([0, 0, 1, "same", "same", "same_lower", "causal", pairs]),
            "ceil_mode": self.rarely(0.25),
        }
        if self.rarely():
            options["edge"] = [kind.choice(["omit", "wrap", "reflect", "mirror", "nearest"]) for _ in window]
        if self.rarely(0.1):
            options["edge"], options["cval"] = [kind.choice(["constant", "omit"]) for _ in window], 1
        if self.rarely():  # one kernel serves every footprint
            options["footprint"] = self.values.random(options.pop("window")) < 0.7
            options["footprint"].flat[self.each.randrange(math.prod(window))] = True
        shape, axes = self.space(self.lengths([1] * count if self.rarely(0.1) else extents))
        return self.pooling(kind.choice(WINDOW_FUNCTIONS), shape, axes=axes, **options)

    def large(self):
        if self.rarely(0.5):
            return self.sliding(windows=(9, 16, 17, 31, 64, 101, 257), counts=(1,))
        return self.sliding(windows=(1, 8, 9, 13, 16, 17), counts=(2,))

    def wide(self):
        """Windows that overlap so widely that the kernels for large ones take them, often in small planes."""
        kind = self.kind
        window = tuple(kind.choice([5, 7, 9, 13]) for _ in range(2))
        edge = kind.choice(["omit"] * 4 + ["wrap", "reflect", "mirror", "nearest"])
        lengths = kind.choice([[kind.randint(7, 20) for _ in window], self.lengths([20, 50])])
        shape, axes = self.space(lengths)
        options = {"window": window, "stride": 1, "padding": "same", "edge": edge, "axes": axes}
        return self.pooling(kind.choice(WINDOW_FUNCTIONS), shape, differentiates=self.rarely(0.6), **options)

    def whole(self):
        shape, axes = self.space(self.lengths([1] * self.kind.randint(1, 3)))
        return self.pooling(self.kind.choice(WINDOW_FUNCTIONS), shape, axes=axes, keepdims=self.rarely(0.5))

    def adaptive(self):
        shape, axes = self.space(self.lengths([1] * self.kind.randint(1, 3)))
        size = tuple(self.kind.randint(1, 9) for _ in axes)
        function = self.kind.choice(["adaptive_max_pool", "adaptive_avg_pool"])
        return self.pooling(function, shape, size=size, axes=axes)

    def pooling(self, function, shape, *, differentiates=False, **options):
        kind, selects = self.kind, "max" in function or "min" in function
        differentiates |= self.rarely(0.3)
        name = kind.choice(FLOATS if differentiates else TYPES)
        post = [] if differentiates or not self.rarely() else range(kind.randint(1, 3))
        is_plain = not post and function not in NONLINEAR
        x = self.array(shape, name, extremes=is_plain or (not post and DTYPES[name].is_float))
        if not differentiates and self.rarely(0.03):
            x = np.ma.MaskedArray(x, self.values.random(shape) < 0.3)
        if self.rarely():
            options["where"] = self.array(
                self.broadcasting(shape), kind.choice(["bool", "bool", "int8", "int64"])
            )
        if self.rarely(0.1):
            options["skipna"] = True
        if self.rarely(0.1):
            options["min_count"] = kind.randint(0, 4)
        if self.rarely(0.1) or (selects and options.get("min_count", 1) > 1):
            options["fill"] = 1
        if self.rarely() and not differentiates:
            options["dtype"] = kind.choice(TYPES)
        if selects and self.rarely(0.35):
            options["return_indices"] = kind.choice([True, "window"])
        if "avg" in function:
            options["divisor"] = kind.choice(["valid", "valid", "padded", "window", 3, 0.5])
        if function == "lp_pool":
            options["p"] = kind.choice([1, 2, 2, 3, 1.5, math.inf])
        if function in ("median_pool", "quantile_pool"):
            options["method"] = kind.choice(["linear", "linear", "lower", "higher", "nearest", "midpoint"])
        if function == "quantile_pool":
            options["q"] = kind.choice([0, 0.25, 0.9, 1])
        if function in ("var_pool", "std_pool"):
            options["ddof"] = kind.randint(0, 2)
        is_exact = is_plain and not ("avg" in function and DTYPES[name].is_float)
        case = Case(function, {"x": x, **options}, ("x",) * differentiates, is_exact=is_exact)
        if result := self.result_of(case):
            has_out = self.add_out(case)
            if post:
                case.arguments["post"] = [
                    self.post_op(result.shape, i == 0 and selects, has_out) for i in post
                ]
        return case

    def post_op(self, shape, input_is_exact, has_out):
        """Steps that jump, or that magnify a rounding error, come only where there is none."""
        post, kind = pk.post, self.kind
        plain = [
            post.abs,
            post.tanh,
            post.logistic,
            post.relu,
            post.mish,
            post.gelu_erf,
            post.hardswish,
            post.elu,
        ]
        plain += [lambda: post.linear(0.5, 1), lambda: post.clip(-1, 2), *[post.accumulate] * (3 * has_out)]
        binary = [post.add, post.sub, post.mul, post.max, post.min]
        if input_is_exact:
            plain += [post.exp, post.log, post.sqrt, post.round, post.square]
            binary += [post.div, post.ge, post.lt, post.eq]
        if self.rarely(0.5):
            return kind.choice(plain)()
        operand = self.array(self.broadcasting(shape), kind.choice(TYPES), extremes=False)
        if self.rarely():
            return post.select(operand, self.array(self.broadcasting(shape), "bool"))
        return kind.choice(binary)(operand)

    def unpool(self):
        shape, axes = self.space([self.kind.randint(1, 9) for _ in range(self.kind.randint(1, 3))])
        size = tuple(self.kind.randint(1, 12) for _ in axes)
        name, reduce = self.kind.choice(TYPES), self.kind.choice(["set", "sum"])
        arguments = {"values": self.array(shape, name), "indices": self.ids(shape, math.prod(size), "raise")}
        wrt = ("values",) * (self.rarely(0.4) and name in FLOATS)
        return Case("unpool", {**arguments, "size": size, "axes": axes, "reduce": reduce}, wrt, True)

    # Tables

    def table(self):
        """The options of every table function, the rows, the number of ids, and shapes around an axis."""
        width = self.kind.choice([*AROUND_VECTORS, 300, 1031])
        before, after = self.kind.choice(
            [((), ()), ((3,), ()), ((2,), (width,)), ((), (2, 3)), ((), (3, 8)), *[((), (width,))] * 5]
        )
        options = {"axis": len(before), "invalid": self.kind.choice(["raise", "raise", "skip", "wrap"])}
        rows = self.each.choice([0, *[1, 2, 3, 10, 40] * 5])
        count = self.each.choice([0, *[1, 2, 7, 16, 17, 50] * 4])
        if self.is_large:
            rows = self.each.choice([rows, 100, 300, 5000 if width < 20 else 300])
            count = self.each.choice([70, 300, 300, 9000 if width < 20 else 600])
        return options, rows, count, lambda *sizes: (*before, *sizes, *after)

    def gather(self):
        options, rows, count, around = self.table()
        shape = self.kind.choice([(count,), (count,), (count, 2), ()])
        table = self.array(around(rows), self.kind.choice(TYPES))
        case = self.table_case(
            "gather", "table", table=table, ids=self.ids(shape, rows, options["invalid"]), **options
        )
        if self.add_out(case):
            case.arguments["accumulate"] = self.rarely(0.5)
        return case

    def scatter(self):
        options, rows, count, around = self.table()
        name, reduce = self.kind.choice(TYPES), self.kind.choice(["sum", "sum", "sum", "max", "min", "set"])
        sources = count
        if self.rarely(0.25):
            options["offsets"] = self.offsets(count)
            sources = len(options["offsets"]) - 1
        if reduce == "sum" and name in FLOATS:
            options["scale"] = self.kind.choice([1, 1, -0.5])
            options |= self.weights((count,), name, around(rows)[options["axis"] + 1 :])
        table, ids = (
            self.array(around(rows), name, writable=True),
            self.ids((count,), rows, options["invalid"]),
        )
        source = self.array(around(sources), name)
        return self.table_case("scatter", "rows", table=table, ids=ids, rows=source, reduce=reduce, **options)

    def optimiser_step(self):
        options, rows, count, around = self.table()
        name = self.kind.choice(["float32", "float32", "float64", "float16", "bfloat16"])
        inner, sources = around(0)[options.pop("axis") + 1 :], count
        if self.rarely(0.4):
            options["offsets"] = self.offsets(count)
            sources = len(options["offsets"]) - 1
        if self.rarely(0.3):
            options["weights"] = self.array((count,), name, extremes=False)
        options["table"] = self.array((rows, *inner), name, writable=True)
        options["ids"] = self.ids((count,), rows, options["invalid"])
        options["rows"] = self.array((sources, *inner), name)
        return OptimiserStep("scatter", options, may_be_refused=True, rule=self.kind.choice([*OPTIMISERS]))

    def bags(self):
        options, rows, count, around = self.table()
        form = self.kind.choice(["offsets", "offsets", "matrix", "consecutive"])
        shape = {"offsets": (count,), "matrix": (count, 3), "consecutive": (rows,)}[form]
        ids = None if form == "consecutive" else self.ids(shape, rows, options["invalid"])
        offsets = None if form == "matrix" else self.offsets(shape[0])
        return self.folding("gather_pool", "table", around(rows), shape, ids=ids, offsets=offsets, **options)

    def segments(self):
        options, rows, count, around = self.table()
        if self.rarely(0.5):
            options["ids"] = self.ids((count,), rows, options["invalid"])
        else:
            rows = count
        options["count"] = self.each.choice([1, 3, 40])
        segments = self.ids((count,), options["count"], options["invalid"])
        return self.folding("segment_pool", "x", around(rows), (count,), segments=segments, **options)

    def softmax(self):
        options, _, count, around = self.table()
        del options["invalid"]
        if self.rarely(0.5):
            options["offsets"] = self.offsets(count)
        else:
            options["count"] = self.each.choice([1, 3, 40])
            options["segments"] = self.ids((count,), options["count"], "raise")
        x = self.array(around(count), self.kind.choice(FLOATS))
        case = self.table_case("segment_softmax", "x", x=x, **options)
        case.wrt *= not dtype_of(x.dtype).is_narrow_float  # a rounded result would magnify its last bit
        return case

    def folding(self, function, source, shape, links, **options):
        name, reduce = self.kind.choice(TYPES), self.kind.choice(["sum", "mean", "max", "min"])
        if self.rarely():
            options["where"] = self.array(self.broadcasting(shape), "bool")
        if self.rarely(0.3):
            reduce = self.kind.choice(["var", "std", "median", "median", "logsumexp"])
        elif reduce in ("max", "min"):
            options["return_indices"] = self.rarely(0.4)
        elif name in FLOATS:
            options |= self.weights(links, name, shape[options["axis"] + 1 :])
        options |= {"reduce": reduce, "skipna": self.rarely(), "fill": self.kind.choice([0, 1])}
        is_exact = reduce not in ("var", "std", "logsumexp")
        case = self.table_case(
            function, source, **{source: self.array(shape, name, extremes=is_exact)}, **options
        )
        case.is_exact &= is_exact
        self.add_out(case)
        return case

    def weights(self, shape, name, inner):
        shape += inner[: self.kind.choice([0, 0, 1, 2])]
        return {"weights": self.array(shape, name, extremes=False)} if self.rarely(0.3) else {}

    def table_case(self, function, source, **arguments):
        differentiates = self.rarely(0.3) and dtype_of(arguments[source].dtype).is_float
        wrt = [name for name in (source, "weights") if name in arguments and differentiates]
        return Case(function, arguments, tuple(wrt), may_be_refused=True)

    # Any function

    def result_of(self, case):
        try:
            problem = describe_call(getattr(pk, case.function), **case.arguments).problem
        except REFUSALS:
            case.may_be_refused = True
            return None
        return next(iter(problem.outputs.values()))

    def add_out(self, case):
        if not (self.rarely(0.25) and not case.wrt and (result := self.result_of(case))):
            return False
        case.arguments["out"] = self.array(result.shape, result.dtype.name, writable=True, extremes=False)
        return True

    def spoil(self, case):
        """Replace an argument, or one of its entries, with something that is probably wrong."""
        name = self.each.choice(list(case.arguments))
        value, nonsense = case.arguments[name], self.each.choice(NONSENSE)
        if isinstance(value, np.ndarray) and value.ndim and self.each.random() < 0.8:
            nonsense = self.each.choice([value[1:], value[..., 1:], value[None], value.T, value[:0]])
        elif isinstance(value, tuple) and value and self.each.random() < 0.7:
            nonsense = (*value[:-1], nonsense)
        case.arguments[name] = nonsense
        case.may_be_refused = True


def _rearranged(array, form, axis):
    """The same values (for "broadcast", those of one slice) with an awkward place in memory."""
    along = (slice(None),) * axis
    if form == "shuffled":
        return array.copy()
    if form == "reversed":
        return np.flip(np.flip(array, axis).copy(), axis)
    if form == "stepped":
        return np.repeat(array, 2, axis)[(*along, slice(None, None, 2))]
    if form == "cropped":
        return np.concatenate([array, array], axis)[(*along, slice(array.shape[axis]))]
    if form == "broadcast":
        return np.broadcast_to(array[(*along, slice(1))].copy(), array.shape)
    if form == "swapped":
        return array.astype(array.dtype.newbyteorder()) if array.dtype.isbuiltin == 1 else array
    unaligned = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    unaligned[...] = array
    return unaligned
