PYTHON ?= python3
FC = gfortran
FFLAGS ?= -std=f2018 -O2 -Wall -Wextra

columns: columns.f90 emulator.o
	$(FC) $(FFLAGS) -o $@ $^ -lm -lpthread

emulator.o: export_network.py
	$(PYTHON) export_network.py
