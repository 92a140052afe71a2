"""The store's inner loops as machine code, so that their cost per block and per span is not Python's.

LLVM compiles them at import, so that installing needs no C compiler. Every value in them is a
64-bit word, and a table is passed as the addresses of its first row and of its end.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import llvmlite.binding as llvm
import xxhash
from llvmlite import ir
from xxhash import _xxhash  # type: ignore[attr-defined]

CALL_WORDS = 6  # a function, its four arguments, and its result
SPAN_WORDS = 2  # an address and a size, as in `struct iovec`
BLOCK_WORDS = 4  # the address of a header, a table of spans, and the checksum
RECORD_WORDS = 8  # the last is a checksum of the others

_WORD = ir.IntType(64)
_libc, _xxh = ctypes.CDLL(None), ctypes.CDLL(_xxhash.__file__)


def libc_function(name: str) -> int:
    return ctypes.cast(getattr(_libc, name), ctypes.c_void_p).value or 0


def xxhash_function(name: str) -> int:
    """The address of a C function in xxhash. A `_dispatch` twin uses the CPU's widest vectors."""
    function = getattr(_xxh, f"{name}_dispatch", None) or getattr(_xxh, name, None)
    if function is None:
        raise ImportError(
            f"xxhash {xxhash.VERSION} does not export {name}, which radixkv's checksums need; "
            "install a release within radixkv's requirements, from its wheel on PyPI"
        )
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _value(word: ir.Value | int) -> ir.Value:
    return _WORD(word) if isinstance(word, int) else word


class _FunctionBuilder:
    """Builds one function of four words, which a row of calls can name."""

    def __init__(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 4), name)
        self.arguments = function.args
        self._code = ir.IRBuilder(function.append_basic_block())

    def __enter__(self) -> "_FunctionBuilder":
        return self

    def __exit__(self, *_: object) -> None:
        self._code.ret(_WORD(0))

    def _cell(self, row: ir.Value, column: int) -> ir.Value:
        return self._code.inttoptr(self.add(row, 8 * column), _WORD.as_pointer())

    def add(self, left: ir.Value, right: ir.Value | int) -> ir.Value:
        return self._code.add(left, _value(right))

    def load(self, row: ir.Value, columns: int) -> list[ir.Value]:
        return [self._code.load(self._cell(row, column)) for column in range(columns)]

    def store(self, row: ir.Value, column: int, word: ir.Value) -> None:
        self._code.store(word, self._cell(row, column))

    def call(self, address: ir.Value | int, *arguments: ir.Value | int) -> ir.Value:
        pointer = ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer()
        return self._code.call(self._code.inttoptr(_value(address), pointer), list(map(_value, arguments)))

    def variable(self, word: ir.Value) -> ir.Value:
        """A row of one word on the stack."""
        row = self._code.ptrtoint(self._code.alloca(_WORD), _WORD)
        self.store(row, 0, word)
        return row

    @contextlib.contextmanager
    def rows(self, first: ir.Value, end: ir.Value, words: int) -> Iterator[ir.Value]:
        """for (row = first; row != end; row += words)"""
        code, before = self._code, self._code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        row = code.phi(_WORD)
        row.add_incoming(first, before)
        code.cbranch(code.icmp_unsigned("==", row, end), after, body)
        code.position_at_end(body)
        yield row
        row.add_incoming(self.add(row, 8 * words), code.block)
        code.branch(test)
        code.position_at_end(after)


def _module() -> ir.Module:
    module = ir.Module()
    reset, update, digest, with_seed = (
        xxhash_function(f"XXH3_64bits_{name}") for name in ("reset", "update", "digest", "withSeed")
    )

    with _FunctionBuilder(module, "run") as code:
        first, end, _, _ = code.arguments
        with code.rows(first, end, CALL_WORDS) as call:
            code.store(call, 5, code.call(*code.load(call, 5)))

    for name in ("gather", "scatter"):  # between a table of spans and one run of bytes
        with _FunctionBuilder(module, name) as code:
            first, end, staged, _ = code.arguments
            cursor = code.variable(staged)
            with code.rows(first, end, SPAN_WORDS) as span:
                address, size, at = *code.load(span, 2), *code.load(cursor, 1)
                target, source = (at, address) if name == "gather" else (address, at)
                code.call(libc_function("memcpy"), target, source, size)
                code.store(cursor, 0, code.add(at, size))

    with _FunctionBuilder(module, "checksum") as code:  # XXH3-64 of each block's header and spans, joined
        first, end, header_bytes, _ = code.arguments
        state = code.call(xxhash_function("XXH3_createState"))
        with code.rows(first, end, BLOCK_WORDS) as block:
            header, first_span, end_span = code.load(block, 3)
            code.call(reset, state)
            code.call(update, state, header, header_bytes)
            with code.rows(first_span, end_span, SPAN_WORDS) as span:
                code.call(update, state, *code.load(span, 2))
            code.store(block, 3, code.call(digest, state))
        code.call(xxhash_function("XXH3_freeState"), state)

    with _FunctionBuilder(module, "seal") as code:
        first, end, seed, _ = code.arguments
        with code.rows(first, end, RECORD_WORDS) as record:
            code.store(record, RECORD_WORDS - 1, code.call(with_seed, record, 8 * (RECORD_WORDS - 1), seed))
    return module


llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_engine = llvm.create_mcjit_compiler(  # owns the machine code
    llvm.parse_assembly(str(_module())), llvm.Target.from_default_triple().create_target_machine()
)
_engine.finalize_object()

GATHER, SCATTER, CHECKSUM = map(_engine.get_function_address, ("gather", "scatter", "checksum"))
run = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 2, use_errno=True)(_engine.get_function_address("run"))
# Too short to give up the GIL for.
seal = ctypes.PYFUNCTYPE(None, *[ctypes.c_uint64] * 3)(_engine.get_function_address("seal"))
