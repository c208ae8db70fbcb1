"""The XLA FFI handler: native code that finds a record by its key and runs its program on XLA's buffers.

A compiled XLA program holds only the key, never an address, so it stays safe in another process: there the
key has either been filed by lowering the same call, or is refused.
"""

from __future__ import annotations

from enum import IntEnum

from poolkit.backends.cpu.runtime import MAX_OPERANDS
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word
from poolkit.system import host

BUCKETS = 4096
MESSAGE_BYTES = 1024
_HUGE_PAGE = 2 << 20

# The structures of xla/ffi/api/c_api.h, in 64-bit words. Within a major version they only grow at the end.
_FRAME_EXTENSION, _FRAME_API = 1, 2
_FRAME_ARGUMENT_COUNT, _FRAME_ARGUMENTS = 7, 9
_FRAME_RESULT_COUNT, _FRAME_RESULTS = 12, 14
_FRAME_ATTRIBUTES = 20
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_TYPE = 1, 3, 1
_METADATA_VERSION, _METADATA_TRAITS = 1, 4
_API_CREATE_ERROR = 6
_BUFFER_DATA = 3
_SCALAR_VALUE = 1
_MAJOR, _MINOR = 0, 1
_INVALID_ARGUMENT = 3


class RecordField(IntEnum):
    """A record's words. Each operand follows as a buffer's number (-1 for none) and a number to add to its
    address, and then the size in bytes of each result."""

    NEXT = 0  # in the same bucket
    KEY = 1
    PROGRAM = 2
    OPERANDS = 3
    FIRST_OPERAND = 4


def emit_handler(p: ModuleBuilder) -> None:
    """Defines `handle` and `records`.

    It imports `poolkit_run_program` and, for errors, `poolkit_describe(key, status, addresses, message)`.
    """
    records = p.static("records", BUCKETS)

    @p.function
    def handle(frame: Word) -> None:
        _answer_metadata_query(p, frame)
        key = frame[_FRAME_ATTRIBUTES][0][_SCALAR_VALUE][0]
        found = p.variable(records[key & (BUCKETS - 1)])
        with p.forever():
            with p.when(found.get() == 0):
                p.leave(_error(p, frame, key, 0, 0))
            p.break_if(found.get()[RecordField.KEY] == key)
            found.set(found.get()[RecordField.NEXT])
        record = found.get()

        pairs, count = record + 8 * RecordField.FIRST_OPERAND, record[RecordField.OPERANDS]
        addresses, operands = _buffer_addresses(p, frame, pairs + count * 16), p.local(MAX_OPERANDS)
        with p.loop(0, count) as i:
            operands[i] = addresses[pairs[i * 2]] + pairs[i * 2 + 1]
        status = p.call("poolkit_run_program", record[RecordField.PROGRAM], operands, 0)
        with p.when(status):
            p.leave(_error(p, frame, key, status, addresses))


def _answer_metadata_query(p: ModuleBuilder, frame: Word) -> None:
    """XLA calls a handler once at registration, to ask which version of the interface it speaks."""
    extension = frame[_FRAME_EXTENSION]
    with p.when(extension), p.when(extension[_EXTENSION_TYPE].as_c_int() == _METADATA_TYPE):
        metadata = extension[_EXTENSION_METADATA]
        version = metadata + 8 * _METADATA_VERSION
        version[0], version[1], version[2] = 24, 0, _MAJOR | _MINOR << 32  # size, extension, two ints
        metadata[_METADATA_TRAITS] = 0
        p.leave()


def _buffer_addresses(p: ModuleBuilder, frame: Word, result_bytes: Word) -> Word:
    """The addresses of the arguments and then the results, with a zero before the first."""
    addresses = p.local(MAX_OPERANDS + 3) + 8  # that zero, an updated array's second mention, temporaries
    addresses[-1] = 0
    arguments = frame[_FRAME_ARGUMENT_COUNT]
    with p.loop(0, arguments) as i:
        addresses[i] = frame[_FRAME_ARGUMENTS][i][_BUFFER_DATA]
    with p.loop(0, frame[_FRAME_RESULT_COUNT]) as i:
        addresses[arguments + i] = address = frame[_FRAME_RESULTS][i][_BUFFER_DATA]
        _ask_for_huge_pages(p, address, result_bytes[i])
    return addresses


def _ask_for_huge_pages(p: ModuleBuilder, address: Word, size: Word) -> None:
    """XLA maps large results afresh at each call, and small pages take longer to fault in than to fill."""
    if host.HUGE_PAGE_ADVICE:
        with p.when(size >= 2 * _HUGE_PAGE):
            first = (address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
            p.call("madvise", first, ((address + size) & -_HUGE_PAGE) - first, host.HUGE_PAGE_ADVICE)


def _error(p: ModuleBuilder, frame: Word, key: Word, *details: Word | int) -> Word:
    message = p.local(MESSAGE_BYTES // 8)
    message[0] = 0
    p.call("poolkit_describe", key, *details, message)
    request = p.local(4)
    request[0], request[1], request[2], request[3] = 28, 0, message, _INVALID_ARGUMENT  # size, extension
    return p.call(frame[_FRAME_API][_API_CREATE_ERROR], request)
