# cmake -B build -DMODEL=path/to/silero_vad.jit && cmake --build build && build/latency
#
# The archive is in `pip install --no-deps silero-vad`. With libtorch, this file would have
# find_package(Torch). Here the model is compiled while building, and the program needs no file.
cmake_minimum_required(VERSION 3.18)
project(latency LANGUAGES CXX)

set(MODEL "" CACHE FILEPATH "Silero VAD, as a TorchScript archive")
set(LAMPWORK_TARGET native CACHE STRING "The processor that the model is compiled for")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Name the archive: -DMODEL=path/to/silero_vad.jit")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

set(object silero${CMAKE_CXX_OUTPUT_EXTENSION})
add_custom_command(
  OUTPUT ${object} silero.h
  COMMAND Python::Interpreter -m lampwork.cli export "${MODEL}" -o ${object}
          --target ${LAMPWORK_TARGET}
          --call "forward(float32[1,512], 16000)" --call "reset_states()"
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(latency latency.cpp ${object} silero.h)
target_compile_features(latency PRIVATE cxx_std_17)
target_include_directories(latency PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(latency PRIVATE Threads::Threads)
