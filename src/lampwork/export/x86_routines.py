"""The two routines of an x86 object that LLVM's language cannot express, as machine code.

They are not inline assembly, which llvmlite reads only for the processor that it runs on.
"""

from __future__ import annotations

import struct

from lampwork.codegen.builder import I32, VOID, Function, Module, Value
from lampwork.export.library import byte_array

CPUID, XGETBV = b"\x0f\xa2", b"\x0f\x01\xd0"
EAX, ECX, EBX = 0, 1, 3  # As instructions number them.

_PAGE = struct.pack("<I", 4096)


def _define(module: Module, name: str, result: str, *instructions: bytes) -> None:
    # A function's prologue data are its first bytes, and these return.
    head = f"define internal {result} @{name}() naked noinline nounwind"
    code = byte_array(b"".join(instructions))
    module.functions[name] = f"{head} prologue {code} {{\n  unreachable\n}}\n"


def missing_bits(
    f: Function, instruction: bytes, leaf: int, sub_leaf: int, register: int, mask: int
) -> Value:
    """Those of the mask that the instruction does not set in the register.

    If LLVM tested them, it might do so with one of the very instructions in question.
    """
    name = f"missing_bits{len(f.module.functions)}"
    _define(
        f.module,
        name,
        I32,
        b"\x53",  # push rbx
        struct.pack("<BI", 0xB8, leaf),  # mov eax, leaf
        struct.pack("<BI", 0xB9, sub_leaf),  # mov ecx, sub_leaf
        instruction,
        bytes([0x89, 0xC0 | register << 3]),  # mov eax, register
        b"\xf7\xd0",  # not eax
        struct.pack("<BI", 0x25, mask),  # and eax, mask
        b"\x5b\xc3",  # pop rbx; ret
    )
    return f.call(name, I32)


def define_stack_probe(module: Module, name: str) -> None:
    """Windows grows a stack a page at a time, so a large frame first has this touch each page.

    The frame's size is in rax, and every register is kept. Visual C++ and MinGW each have such a
    routine, but under different names.
    """
    _define(
        module,
        name,
        VOID,
        b"\x51",  # push rcx
        b"\x31\xc9",  # xor ecx, ecx
        b"\x48\x81\xc1" + _PAGE,  # again: add rcx, page
        b"\x48\x39\xc1\x48\x0f\x47\xc8",  # cmp rcx, rax; cmova rcx, rax
        b"\x48\xf7\xd9",  # neg rcx
        b"\x84\x44\x0c\x10",  # test [rsp + rcx + 16], al
        b"\x48\xf7\xd9",  # neg rcx
        b"\x48\x39\xc1\x72\xe3",  # cmp rcx, rax; jb again
        b"\x59\xc3",  # pop rcx; ret
    )
