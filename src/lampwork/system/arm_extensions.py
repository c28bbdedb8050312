"""The optional instructions of Arm processors. Only the system can say which of them are there."""

from __future__ import annotations

from typing import NamedTuple

AT_HWCAP, AT_HWCAP2 = 16, 26


class ArmExtension(NamedTuple):
    """How each system is asked about it."""

    linux_word: int  # For `getauxval`.
    linux_bit: int
    macos_name: str  # For `sysctlbyname`.
    windows_number: int  # For `IsProcessorFeaturePresent`.


# By LLVM's names.
ARM_EXTENSIONS = {
    "dotprod": ArmExtension(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ArmExtension(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM", 66),
    "bf16": ArmExtension(AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16", 68),
}
