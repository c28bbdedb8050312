/* Prints the probability of speech in each 32 ms of audio.
 *
 * It reads 16 kHz, 16-bit mono samples from standard input:
 *     ffmpeg -i talk.mp3 -ar 16000 -ac 1 -f s16le - | ./detect_speech
 */
#include <stdio.h>
#include <time.h>

#include "silero.h"

enum { SAMPLE_RATE = 16000, CHUNK = 512 };

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int main(void) {
    silero_instance *vad = silero_create();
    if (!vad) {
        fprintf(stderr, "%s\n", silero_error(NULL));
        return 1;
    }

    int16_t samples[CHUNK];
    long chunks = 0;
    double spent = 0;
    while (fread(samples, sizeof *samples, CHUNK, stdin) == CHUNK) {
        float chunk[CHUNK];
        for (int i = 0; i < CHUNK; i++) chunk[i] = (float)samples[i] / 32768;

        const float *speech;
        double start = seconds();
        int code = silero_forward(vad, chunk, (int64_t[]){1, CHUNK}, SAMPLE_RATE, &speech, NULL);
        spent += seconds() - start;
        if (code != LAMPWORK_OK) {
            fprintf(stderr, "%s\n", silero_error(vad));
            silero_destroy(vad);
            return 1;
        }
        printf("%.3f %.6f\n", (double)chunks++ * CHUNK / SAMPLE_RATE, speech[0]);
    }

    if (chunks) fprintf(stderr, "%ld chunks, %.1f us each\n", chunks, spent / (double)chunks * 1e6);
    silero_destroy(vad);
    return 0;
}
