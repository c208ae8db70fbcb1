"""All that differs between CUDA C++ and OpenCL C: a table of spellings, put before each kernel's text."""

from __future__ import annotations

import re

DIALECTS = ("cuda", "opencl")

# fmt: off
_TYPES = {
    # name     CUDA                  OpenCL
    "i8":    ("signed char",        "char"),
    "i16":   ("short",              "short"),
    "i32":   ("int",                "int"),
    "i64":   ("long long",          "long"),
    "u8":    ("unsigned char",      "uchar"),
    "u16":   ("unsigned short",     "ushort"),
    "u32":   ("unsigned int",       "uint"),
    "u64":   ("unsigned long long", "ulong"),
    "f32":   ("float",              "float"),
    "f64":   ("double",             "double"),
    "b1":    ("bool",               "bool"),
    "u32x2": ("uint2",              "uint2"),
    "u32x4": ("uint4",              "uint4"),
}

# None where the generator knows from a device's limits not to ask.
_MACROS: dict[str, tuple[str, str | None]] = {
    "KERNEL(threads)":    ('extern "C" __global__ void __launch_bounds__(threads)',
                           "__kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void"),
    "ROOMY_KERNEL(threads)": ('extern "C" __global__ void __launch_bounds__(threads, 1)',
                           "__kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void"),
    # OpenCL cannot pass a pointer into the middle of a buffer. Its operands may share one, so no `restrict`.
    "INPUT(name)":        ("const char* __restrict__ name", "__global const char* name, long name##_start"),
    "OUTPUT(name)":       ("char* __restrict__ name",       "__global char* name, long name##_start"),
    "OPEN(name)":         ("",                              "name += name##_start"),
    "GLOBAL":             ("",                              "__global"),
    "SHARED":             ("",                              "__local"),
    "SHARED_ARRAY":       ("__shared__",                    "__local"),
    "TABLE":              ("static const",                  "__constant"),
    "THREAD":             ("threadIdx.x",                   "get_local_id(0)"),
    "BLOCK":              ("blockIdx.x",                    "get_group_id(0)"),
    "BARRIER()":          ("__syncthreads()",               "barrier(CLK_LOCAL_MEM_FENCE)"),
    "WARP_BARRIER()":     ("__syncwarp()",                  None),
    "WARP_VOTE(x)":       ("__ballot_sync(~0u, x)",         None),
    "FROM_LANE_BEFORE(x, n)": ("__shfl_up_sync(~0u, x, n)", None),
    "U32X2(a, b)":        ("make_uint2(a, b)",              "(uint2)(a, b)"),
    "U32X4(a, b, c, d)":  ("make_uint4(a, b, c, d)",        "(uint4)(a, b, c, d)"),
    "BITS_TO_F32(x)":     ("__uint_as_float(x)",            "as_float((uint)(x))"),
    "F32_TO_BITS(x)":     ("__float_as_uint(x)",            "as_uint(x)"),
    "BITS_TO_F64(x)":     ("__longlong_as_double((i64)(x))", "as_double((ulong)(x))"),
    "F64_TO_BITS(x)":     ("(u64)__double_as_longlong(x)",  "as_ulong(x)"),
    "HIGH_PRODUCT(a, b)": ("__umulhi(a, b)",                "mul_hi(a, b)"),
    "COUNT_ONES(x)":      ("__popc(x)",                     "popcount(x)"),
    "ATOMIC_ADD(p, x)":   ("atomicAdd(p, x)",               "atomic_add(p, x)"),
    "ATOMIC_OR(p, x)":    ("atomicOr(p, x)",                "atomic_or(p, x)"),
    "ATOMIC_MAX(p, x)":   ("atomicMax(p, x)",               "atomic_max(p, x)"),
    **{f"{name.upper()}_F32": (f"{name}f", name) for name in ("fabs", "sqrt", "floor", "rint", "fma")},
    **{f"{name.upper()}_F64": (name, name) for name in ("fabs", "sqrt", "floor", "rint", "fma")},
}

# The conversions need no header or extension: the PTX is inline, and OpenCL's two are core functions.
_FUNCTIONS = {
    "half_to_float": (
        '__device__ inline f32 half_to_float(u16 h) '
        '{ f32 f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }',
        "f32 half_to_float(u16 h) { return vload_half(0, (const half*)&h); }",
    ),
    # CUDA's division branches to a slow path, which keeps a tile's divisions from overlapping. A quotient by
    # an integer below 2^18 is never near a rounding boundary, so an estimate, corrected once, is as good.
    "divide_by_count": (
        '__device__ inline f32 divide_by_count(f32 a, f32 n) { const f32 r = __fdividef(1.0f, n), q = a * r, '
        'e = fmaf(-n, q, a); return fabsf(e) > 0.0f ? fmaf(e, r, q) : q; }',
        "f32 divide_by_count(f32 a, f32 n) { return a / n; }",
    ),
    "report_bad_index": (
        '__device__ inline void report_bad_index(char* flag) { if (flag) *(u32*)flag = 1; '
        'else assert(!"poolkit: an id, offset or index is out of range"); }',
        "void report_bad_index(__global char* flag) { *(__global u32*)flag = 1; }",
    ),
    "float_to_half": (
        '__device__ inline u16 float_to_half(f32 f) '
        '{ u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }',
        "u16 float_to_half(f32 f) { u16 h; vstore_half_rte(f, 0, (half*)&h); return h; }",
    ),
}
# fmt: on

# On both halves of a register. Each is a function whose name has underscores for the dots.
_PACKED = [f"{op}.{ty}16x2" for op in ("max", "min") for ty in "su"]
_PACKED += [f"set.{test}.u32.{ty}16x2" for test in ("gt", "nan") for ty in ("f", "bf")]
for _instruction in _PACKED:
    _name = _instruction.replace(".", "_")
    _FUNCTIONS[_name] = (
        f"__device__ inline u32 {_name}(u32 a, u32 b) "
        f'{{ u32 d; asm("{_instruction} %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b)); return d; }}',
        "",
    )


def uses_float64(text: str) -> bool:
    return re.search(r"\bf64\b", text) is not None


def spell(text: str, dialect: str) -> str:
    """A kernel's text as a complete source file, with only the spellings that it uses."""
    column = DIALECTS.index(dialect)
    words = set(re.findall(r"\w+", text))
    lines = []
    if dialect == "opencl":
        lines.append("#pragma OPENCL FP_CONTRACT OFF")  # NVRTC is told the same by an option
        if "f64" in words:
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    lines += [
        f"typedef {row[column]} {name};" for name, row in _TYPES.items() if name != "f64" or name in words
    ]
    lines += [
        f"#define {name} {row[column]}".rstrip()
        for name, row in _MACROS.items()
        if name.split("(")[0] in words
    ]
    lines += [row[column] for name, row in _FUNCTIONS.items() if name in words]
    return "\n".join([*lines, "", text])
