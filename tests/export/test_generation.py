"""The example in which a whole loop of generation is one file, and one C object."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import lampwork as lw
from lampwork.export import export_object

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples/generation"
(CALL,) = re.findall(r"^CALL = (.*)", (EXAMPLE / "Makefile").read_text(), re.M)


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
@pytest.mark.slow
def test_c_generates_what_transformers_does(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, intermediate_size=8, vocab_size=64, initializer_range=0.5, **sizes
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (1, 5))
    endless = model.generate(prompt, max_new_tokens=12, eos_token_id=None)[0, 5:].tolist()
    model.generation_config.eos_token_id = stop = max(endless, key=endless.index)
    expected = endless[: endless.index(stop) + 1]
    assert len(expected) > 3

    monkeypatch.syspath_prepend(EXAMPLE)
    from generator import Generator

    lw.save(lw.freeze(Generator(model).eval()), tmp_path / "model.lamp")
    exported = export_object(lw.load(tmp_path / "model.lamp"), [CALL], "smollm2")
    (tmp_path / "smollm2.o").write_bytes(exported.object)
    (tmp_path / "smollm2.h").write_text(exported.header)
    command = ["cc", "-I.", EXAMPLE / "generate.c", "smollm2.o", "-lm", "-lpthread", "-o", "run"]
    subprocess.run(command, cwd=tmp_path, check=True)

    def answer(most, temperature):
        command = [tmp_path / "run", str(most), str(temperature)]
        given = " ".join(map(str, prompt[0].tolist()))
        return [*map(int, subprocess.check_output(command, input=given, text=True).split())]

    assert answer(50, 0) == answer(50, 1e-4) == expected
    assert answer(3, 0) == expected[:3]
    assert answer(50, 100) != expected
