"""The names of targets, and what is made of the machine that lampwork finds itself on."""

import llvmlite.binding as llvm
import pytest

from lampwork.codegen import target as targets
from lampwork.codegen.target import named_target
from lampwork.ir.dtypes import DType
from lampwork.system import process


@pytest.mark.parametrize(
    "name", ["x86-64-v3,x86-64-windows", "x86-64-windows, x86-64-v3-windows,x86-64-windows"]
)
def test_levels_are_for_one_system_and_start_with_the_least(name):
    target = named_target(name)
    assert (target.cpu, str(target)) == ("x86-64", name)
    levels = [(level.cpu, level.system_name) for level in target.levels]
    assert levels == [("x86-64", "windows"), ("x86-64-v3", "windows")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x86-64,aarch64", "mixes x86 and Arm"),
        ("x86-64-macos,x86-64-v3-windows", "mixes systems"),
        ("x86-64-windows,x86-64-v3", "mixes systems"),
        ("x86-64,", "unknown target ''"),
        ("x86-64+bf16", "unknown target"),
        ("aarch64-android", "unknown target"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        named_target(name)


def test_a_mac_is_asked_for_its_extensions(monkeypatch):
    """LLVM finds no features at all there."""
    monkeypatch.delenv("LAMPWORK_CPU", raising=False)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin24.5.0")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "apple-m2")
    monkeypatch.setattr(llvm, "get_host_cpu_features", dict)
    monkeypatch.setattr(process, "has_arm_extension", lambda x: "I8MM" not in x.macos_name)
    mac = targets.host_target.__wrapped__()
    assert (mac.system_name, mac.features) == ("macos", {"neon", "dotprod", "bf16"})
    assert (mac.machine.byte_dot, mac.machine.multiplies_bfloat16) == (DType.INT8, True)
