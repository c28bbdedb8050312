"""A loaded Silero model stands in for TorchScript's, under the package's own helpers."""

import runpy
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compiled_calls import watching
from exported_models import silero_archive

import lampwork as lw

RATES = pytest.mark.parametrize("rate", [8000, 16000])


@pytest.fixture(scope="module")
def silero():
    archive = silero_archive()
    # Importing the package would change torch's thread count.
    return SimpleNamespace(**runpy.run_path(str(archive.parents[1] / "utils_vad.py")))


@pytest.fixture(scope="module")
def models():
    return lw.load(silero_archive()), torch.jit.load(silero_archive())


@pytest.fixture(autouse=True)
def no_fallbacks():
    with watching() as variants, torch.no_grad():
        yield
    assert not [str(variant.refusal) for variant in variants if variant.refusal]


def recording(rate):
    with wave.open(str(Path(__file__).parents[2] / "examples/speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return torch.from_numpy(samples / np.float32(32768))[:: file.getframerate() // rate]


def chunks(rate):
    return recording(rate).split(rate * 32 // 1000)[:-1]


@pytest.mark.slow
@RATES
def test_timestamps(silero, models, rate):
    got, want = (
        silero.get_speech_timestamps(recording(rate), model, sampling_rate=rate) for model in models
    )
    assert got == want and len(want) > 1


@RATES
def test_streaming(silero, models, rate):
    got, want = (
        list(map(silero.VADIterator(model, sampling_rate=rate), chunks(rate))) for model in models
    )
    assert got == want and any(want)


@RATES
def test_state_is_kept_until_it_is_reset(models, rate):
    def listen(model):
        return torch.cat([model(chunk, rate) for chunk in chunks(rate)[20:50]])

    def three_times(model):
        model.reset_states()
        first, continued = listen(model), listen(model)
        model.reset_states()
        return first, continued, listen(model)

    got, want = map(three_times, models)
    # Rounding builds up in the recurrence: TorchScript itself moves by 2e-5 with the batch size.
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    first, continued, after_reset = got
    assert torch.equal(first, after_reset) and not torch.allclose(first, continued)
