"""The little that definitions need to know of torch, which lies above them and may be absent.

`hosts/torch` puts its own answers in the place of these, which are right where there is no torch.
"""

from __future__ import annotations


class HostLibrary:
    def tensor_classes(self) -> tuple[type, ...]:
        return ()

    def our_classes(self, cls: object) -> type | tuple[type, ...] | None:
        """What stands for one of torch's classes inside, such as `DType` for `torch.dtype`."""
        return None

    def is_generator(self, value: object) -> bool:
        return False

    def linear_algebra_error(self) -> type[Exception]:
        """Only a program that has imported torch can name its subclass of RuntimeError."""
        return RuntimeError


library = HostLibrary()
