PYTHON ?= python3
TARGET ?= native
PRECISION ?= int8
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# A prompt, the most tokens to add, and a temperature.
CALL = forward(int64[length=2..4096], int(1..4096), float)
CFLAGS ?= -std=c11 -O2 -Wall -Wextra -Wpedantic
LDLIBS ?= -lm -lpthread

generate: generate.c smollm2.o
	$(CC) $(CFLAGS) -o $@ $^ $(LDLIBS)

smollm2.o: smollm2.lamp
	$(PYTHON) -m lampwork.cli export $< -o $@ --target $(TARGET) --call '$(CALL)'

prepared: smollm2.lamp
	$(PYTHON) -m lampwork.cli prepare $< -o $@ --target $(TARGET) --call '$(CALL)'

# Only this step needs torch and transformers.
smollm2.lamp:
	$(PYTHON) build.py $@ --model "$(MODEL)" --precision $(PRECISION)
