"""Which parts of a frozen or loaded module may be treated as constants."""

from __future__ import annotations


class PrivateWeights:
    """The state of a module that nobody else can reach, until part of it is handed out."""

    def __init__(self, root: object) -> None:
        self.root = root

    def hand_out(self, value: object) -> None:
        """`value`, and all that it holds, is about to reach code that may change it."""

    def note_write(self, owner: object, name: str) -> None:
        """An attribute is about to be assigned."""
