"""Run lampwork on Arm Linux under QEMU and on Windows under Wine, from x86-64 Linux.

With no command, Silero must find the speech in the demo recording on each system, from Python and
from C, where it finds it on this machine. A command after `--` is given to each system's Python
instead, with torch and pytest installed: `emulated.py windows -- -m pytest tests/traps`.

It needs uv, micromamba, and the Debian packages in `PACKAGES`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross wine wine64 gcc-mingw-w64-x86-64"
# The same as this one, so that it can write the bytecode, which takes minutes under QEMU.
PYTHON = "{}.{}".format(*sys.version_info)
SILERO = "silero-vad==6.3"
TOLERANCE = 1e-4  # For a probability.


@dataclass(frozen=True)
class System:
    conda_platform: str
    wheel_platform: str
    python: str
    site_packages: str
    torch: str
    launcher: tuple[str, ...]
    variables: dict[str, str]
    path_separator: str
    target: str
    compiler: str
    libraries: str
    suffix: str = ""  # Of a program.
    # Libraries that the emulator lacks, each with a function that another can stand in for.
    forwarders: tuple[tuple[str, str], ...] = ()


SYSTEMS = {
    "arm": System(
        conda_platform="linux-aarch64",
        wheel_platform="aarch64-manylinux_2_28",
        python="bin/python",
        site_packages=f"lib/python{PYTHON}/site-packages",
        torch="torch==2.9.1",  # PyPI's later ones bring several GB of CUDA.
        launcher=("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
        variables={"QEMU_CPU": "neoverse-n1"},
        path_separator=":",
        target="aarch64,aarch64+dotprod",
        compiler="aarch64-linux-gnu-gcc",
        libraries="-lm -lpthread",
    ),
    "windows": System(
        conda_platform="win-64",
        wheel_platform="x86_64-pc-windows-msvc",
        python="python.exe",
        site_packages="Lib/site-packages",
        torch="torch==2.13.0",
        launcher=("wine",),
        variables={
            # Wine 8's C runtime lacks functions that NumPy needs, and crashes on some of torch's
            # exceptions, so Microsoft's is used. Wine also lacks what Python needs for WMI, and
            # what OpenMP needs to place threads.
            "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;"
            "wbemprox,mscoree,mshtml,winedbg.exe=d",
            "KMP_AFFINITY": "disabled",
            "WINEDEBUG": "-all",
        },
        path_separator=";",
        target="x86-64,x86-64-v3,x86-64-v4-windows",
        compiler="x86_64-w64-mingw32-gcc",
        libraries="",
        suffix=".exe",
        # Extensions that are written in Rust need it.
        forwarders=(("bcryptprimitives.dll", "ProcessPrng=advapi32.SystemFunction036"),),
    ),
}


class Installation:
    """A system's Python, with lampwork's dependencies. lampwork itself comes from `src`."""

    def __init__(self, system: System, folder: Path) -> None:
        self.system, self.prefix = system, folder / "python"
        self.variables = {**system.variables, **os.environ, "WINEPREFIX": str(folder / "wine")}
        self.variables["PYTHONPATH"] = system.path_separator.join(
            str(ROOT / part) for part in ("src", "tools", "tests")
        )
        if not (self.prefix / system.python).exists():
            place = ["--prefix", self.prefix, "--platform", system.conda_platform]
            create = ["micromamba", "create", "-qy", "-c", "conda-forge", *place]
            subprocess.run([*create, f"python={PYTHON}"], check=True)
        for library, export in system.forwarders:
            (exports := folder / "exports.def").write_text(f"EXPORTS\n{export}\n")
            link = [system.compiler, "-shared", "-o", self.prefix / library, exports]
            subprocess.run(link, check=True)
        self.install(str(ROOT))
        self.install("--no-deps", SILERO)

    def install(self, *requirements: str) -> None:
        place = ["--target", self.prefix / self.system.site_packages, "--python", sys.executable]
        wheels = ["--python-platform", self.system.wheel_platform, "--compile-bytecode"]
        uv = [sys.executable, "-m", "uv", "pip", "install", "-q"]
        subprocess.run([*uv, *place, *wheels, *requirements], check=True)

    def command(self, *words: object) -> list[str]:
        return [*self.system.launcher, *map(str, words)]

    def python(self, *words: object) -> list[str]:
        return self.command(self.prefix / self.system.python, *words)


def speech_from_python(command: list[str], variables: dict[str, str] | None = None) -> list[str]:
    said = subprocess.check_output(
        [*command, EXAMPLES / "find_speech.py"], env=variables, text=True
    )
    return [line for line in said.splitlines() if line.startswith("speech")]


def probabilities_from_c(guest: Installation | None) -> np.ndarray:
    """Of speech in each chunk, from an object that this machine exports."""
    with wave.open(str(EXAMPLES / "speech.wav")) as file:
        samples = file.readframes(file.getnframes())
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES / "c", folder, dirs_exist_ok=True)
        make = ["make", "--silent", "--always-make", f"PYTHON={sys.executable}"]
        command, variables = [f"{folder}/detect_speech"], None
        if guest:
            system = guest.system
            make += [
                f"TARGET={system.target}",
                f"CC={system.compiler}",
                f"LDLIBS={system.libraries}",
            ]
            command, variables = guest.command(command[0] + system.suffix), guest.variables
        subprocess.run(make, cwd=folder, check=True)
        said = subprocess.check_output(command, input=samples, env=variables)
    return np.loadtxt(said.splitlines())[:, 1]


def check_silero(guests: dict[str, Installation]) -> bool:
    speech, probabilities = speech_from_python([sys.executable]), probabilities_from_c(None)
    assert speech and probabilities.max() > 0.9, "there is no speech on this machine"
    verdicts = {}
    for name, guest in guests.items():
        found = speech_from_python(guest.python(), guest.variables)
        verdicts[f"{name}, from Python: {len(found)} stretches of speech"] = found == speech
        error = np.abs(probabilities_from_c(guest) - probabilities).max()
        verdicts[f"{name}, from C: probabilities within {error:.0e}"] = error < TOLERANCE
    for finding, is_right in verdicts.items():
        print("ok   " if is_right else "WRONG", finding)
    return all(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("system", nargs="?", choices=SYSTEMS, help="by default, both")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/emulated", help="to install in"
    )
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options, command = parser.parse_args(words[:split]), words[split + 1 :]
    systems = {name: x for name, x in SYSTEMS.items() if options.system in (None, name)}
    programs = ["micromamba", *(p for x in systems.values() for p in (x.launcher[0], x.compiler))]
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"{', '.join(missing)} not found. It needs micromamba, and {PACKAGES}")
    guests = {name: Installation(x, options.folder.resolve() / name) for name, x in systems.items()}
    if not command:
        return 0 if check_silero(guests) else 1
    statuses = []
    for guest in guests.values():
        guest.install(guest.system.torch, "pytest", "hypothesis", "expecttest")
        # Under Wine, Python cannot start with a file for its output.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(guest.python(*command), env=guest.variables, **pipes) as child:
            while said := child.stdout.read1():
                os.write(sys.stdout.fileno(), said)
        statuses.append(child.returncode)
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
