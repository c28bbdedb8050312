// Runs a speech detector as an audio callback would, and reports how long the calls take.
// A comment shows the libtorch code that each part replaces.
//
//     latency [number of chunks]
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "silero.h"

constexpr int64_t sample_rate = 16000;
using Chunk = std::array<float, 512>;

class SpeechDetector {
public:
    // module = torch::jit::load("silero_vad.jit");
    SpeechDetector() : instance(silero_create(), silero_destroy) {
        if (!instance) throw std::runtime_error(silero_error(nullptr));
        // The first call gets the memory for all later ones, so it is made before any deadline.
        probability(Chunk{});
        reset();
    }

    // module.forward({torch::from_blob(chunk.data(), {1, 512}), 16000}).toTensor().item<float>();
    float probability(const Chunk &chunk) {
        const int64_t sizes[] = {1, static_cast<int64_t>(chunk.size())};
        float speech;
        check(silero_forward_into(instance.get(), chunk.data(), sizes, sample_rate, &speech, 1, nullptr));
        return speech;
    }

    // module.run_method("reset_states");
    void reset() { check(silero_reset_states(instance.get())); }

private:
    void check(int code) const {
        if (code != LAMPWORK_OK) throw std::runtime_error(silero_error(instance.get()));
    }

    std::unique_ptr<silero_instance, void (*)(silero_instance *)> instance;
};

// A buzz whose pitch rises through each second, a little like a voice.
static Chunk sound(size_t number) {
    const double tau = 8 * std::atan(1.0);
    Chunk chunk{};
    for (size_t i = 0; i < chunk.size(); i++) {
        double time = static_cast<double>((number * chunk.size() + i) % sample_rate) / sample_rate;
        for (int k = 1; k <= 4; k++)
            chunk[i] += static_cast<float>(std::sin(tau * 140 * k * time * (1 + time)) / (4 * k));
    }
    return chunk;
}

int main(int argc, char **argv) try {
    const size_t count = static_cast<size_t>(std::max(argc > 1 ? std::stol(argv[1]) : 100000, 1L));
    SpeechDetector detector;
    std::vector<double> microseconds(count);
    double total = 0;
    for (size_t number = 0; number < count; number++) {
        const Chunk chunk = sound(number);
        const auto start = std::chrono::steady_clock::now();
        total += detector.probability(chunk);
        const auto spent = std::chrono::steady_clock::now() - start;
        microseconds[number] = std::chrono::duration<double, std::micro>(spent).count();
    }

    std::sort(microseconds.begin(), microseconds.end());
    std::printf("mean probability of speech: %.6f\n", total / static_cast<double>(count));
    std::printf("median: %.1f us\n", microseconds[count / 2]);
    std::printf("99.9th percentile: %.1f us\n", microseconds[count * 999 / 1000]);
    std::printf("stack needed: %d bytes\n", silero_STACK_BYTES);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
