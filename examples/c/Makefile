# The archive comes from `pip install --no-deps silero-vad`, unless MODEL names it.
PYTHON ?= python3
TARGET ?= native
MODEL ?= $(shell $(PYTHON) -c "import importlib.util as u; \
	print(u.find_spec('silero_vad').submodule_search_locations[0])")/data/silero_vad.jit
CFLAGS ?= -std=c11 -O2 -Wall -Wextra -Wpedantic
# An object for Windows needs neither.
LDLIBS ?= -lm -lpthread

detect_speech: detect_speech.c silero.o
	$(CC) $(CFLAGS) -o $@ $^ $(LDLIBS)

silero.o:
	$(PYTHON) -m lampwork.cli export "$(MODEL)" -o $@ --target $(TARGET) \
		--call 'forward(float32[1,512], 16000)' --call 'reset_states()'
