"""Stream a recording through the Silero voice-activity model, and print where the speech is.

    python find_speech.py [RECORDING.wav]     16-bit mono, at 8 or 16 kHz

It needs lampwork and `pip install --no-deps silero-vad==6.3`, but not torch. The default recording
was synthesised with espeak-ng.
"""

import importlib.util
import statistics
import sys
import time
import wave
from itertools import groupby
from pathlib import Path

import numpy as np

import lampwork as lw

CHUNK_SECONDS = 0.032
SPEECH_THRESHOLD = 0.5


def read_recording(path):
    with wave.open(str(path)) as file:
        rate = file.getframerate()
        if (file.getnchannels(), file.getsampwidth()) != (1, 2) or rate not in (8000, 16000):
            sys.exit(f"{path} must be 16-bit mono, at 8 or 16 kHz")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return samples.astype(np.float32) / 32768, rate


def main():
    audio, rate = read_recording(
        sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("speech.wav")
    )
    # The package is found and not imported, because importing it would import torch.
    package = Path(importlib.util.find_spec("silero_vad").origin).parent
    model = lw.load(package / "data" / "silero_vad.jit")

    size = round(rate * CHUNK_SECONDS)
    is_speech, seconds = [], []
    for chunk in np.pad(audio, (0, -len(audio) % size)).reshape(-1, size):
        start = time.perf_counter()
        probability = model(chunk, rate)
        seconds.append(time.perf_counter() - start)
        is_speech.append(probability.item() > SPEECH_THRESHOLD)

    position = 0
    for speaking, run in groupby(is_speech):
        start, position = position, position + len(list(run))
        if speaking:
            print(
                f"speech from {start * CHUNK_SECONDS:5.2f} s to {position * CHUNK_SECONDS:5.2f} s"
            )
    typical, has_torch = statistics.median(seconds), importlib.util.find_spec("torch") is not None
    print(f"{typical * 1e6:.0f} us for each chunk of 32 ms (median of {len(seconds)})")
    print(f"{seconds[0]:.2f} s to the first result, {'with' if has_torch else 'without'} torch")


if __name__ == "__main__":
    main()
