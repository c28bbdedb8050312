"""Models that torchao has quantized give its answers, natively and from a file."""

import io

import pytest
import torch
from torch import nn
from vector_widths import vectors_of

import lampwork as lw

ao = pytest.importorskip("torchao.quantization")
int4 = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")

ASYMMETRIC, GROUPS = ao.MappingType.ASYMMETRIC, ao.PerGroup(32)
CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 in groups": ao.IntxWeightOnlyConfig(torch.int8, GROUPS, ASYMMETRIC),
    "int8 inputs": ao.Int8DynamicActivationInt8WeightConfig(),
    "int8 inputs in one range": ao.Int8DynamicActivationInt8WeightConfig(
        granularity=ao.PerTensor(), act_mapping_type=ASYMMETRIC
    ),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, GROUPS),
    "int4 with int8 inputs": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS),
    "int4 for the CPU": int4.PrototypeInt4WeightOnlyConfig(group_size=32),
}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantized(config):
    ao.quantize_(model := nn.Linear(256, 208).eval(), config)
    return model


def reloaded(program):
    lw.save(program, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue())), len(file.getvalue())


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_a_saved_model_is_small_and_gives_torchaos_answer(name):
    model, x = quantized(CONFIGS[name]), torch.randn(2, 5, 256)
    loaded, size = reloaded(lw.freeze(model))
    torch.testing.assert_close(loaded(x.numpy()), model(x).numpy(), rtol=1e-5, atol=1e-5)
    assert size < 256 * 208 * (1.5 if name.startswith("int8") else 1)


def test_parts_that_do_not_fit_are_refused():
    lw.save(lw.freeze(quantized(CONFIGS["int4"])), file := io.BytesIO())
    content = file.getvalue().replace(b"lampwork.checksum", b"lampwork.unstated")
    lw.load(io.BytesIO(content))
    for old, new in [(b"[208,8]", b"[208,7]"), (b'"offsets', b'"offcuts'), (b"e_int4", b"e_int8")]:
        with pytest.raises(lw.CompileError, match="do not fit"):
            lw.load(io.BytesIO(content.replace(old, new)))


def test_without_vnni():
    model, x = quantized(CONFIGS["int8 inputs"]), torch.randn(20, 256)
    with vectors_of(32):
        torch.testing.assert_close((frozen := lw.freeze(model))(x), model(x))
        assert not lw.explain(frozen, x).fallbacks


def test_a_table_of_embeddings():
    model, tokens = nn.Sequential(nn.Embedding(40, 64)), torch.tensor([[3, 39, 0]])
    ao.quantize_(model, CONFIGS["int4"], lambda layer, _: isinstance(layer, nn.Embedding))
    torch.testing.assert_close(lw.freeze(model)(tokens), model(tokens))


def test_a_model_that_is_not_frozen_runs_on_torchao_and_saves():
    model, x = quantized(CONFIGS["int8"]), torch.randn(256)
    for compiled in (lw.script(model), lw.trace(model, x)):
        assert lw.explain(compiled, x).fallbacks
        torch.testing.assert_close(reloaded(compiled)[0](x), model(x))
    assert type(model.weight).__name__ == "Int8Tensor"


def test_another_kind_is_left_to_torchao():
    model, x = quantized(ao.Float8WeightOnlyConfig()), torch.randn(3, 256)
    torch.testing.assert_close((frozen := lw.freeze(model))(x), model(x))
    with pytest.raises(lw.CompileError, match=r"cannot save `weight`, which is a Float8Tensor"):
        lw.save(frozen, io.BytesIO())
