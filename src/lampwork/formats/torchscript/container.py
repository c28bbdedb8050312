"""The members of an archive's zip file."""

from __future__ import annotations

from lampwork.formats.zips import Zip

NEWEST_VERSION = 10


class Container:
    def __init__(self, zip: Zip) -> None:
        self._zip, self.name, self.read, self.refusal = zip, zip.name, zip.read, zip.refusal
        if "model.json" in zip:
            raise zip.not_a_model("in the format of torch 1.2 or older; save it again")
        if "data.pkl" not in zip:
            raise zip.not_a_model("a zip file without data.pkl")
        if "constants.pkl" not in zip:
            raise zip.not_a_model("a torch.save checkpoint, which holds weights but no program")
        self.version, self.byte_order = self._read_version(), zip.byte_order

    def code(self) -> dict[str, str]:
        """The text of each of its modules, by qualified name."""
        members = [m for m in self._zip.names() if m.startswith("code/") and m.endswith(".py")]
        texts = self._zip.read_code(members).items()
        return {m[5:-3].replace("/", "."): text.decode(errors="replace") for m, text in texts}

    def _read_version(self) -> int:
        text = self.read(".data/version" if ".data/version" in self._zip else "version").strip()
        if not (text.isdigit() and len(text) < 4 and 1 <= int(text) <= NEWEST_VERSION):
            shown = text[:16].decode(errors="replace")
            raise self.refusal(f"its format version is {shown}; 1 to {NEWEST_VERSION} can be read")
        return int(text)
