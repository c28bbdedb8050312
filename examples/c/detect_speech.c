/* Prints the probability of speech in each 32 ms of audio.
 *
 * It reads 16 kHz, 16-bit mono samples from standard input:
 *     ffmpeg -i talk.mp3 -ar 16000 -ac 1 -f s16le - | ./detect_speech
 */
#include <stdio.h>
#include <time.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "silero.h"

enum { SAMPLE_RATE = 16000, CHUNK = 512 };

static double seconds(void) {
#ifdef TIME_UTC
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
#else /* MinGW's older C runtime. */
    return (double)clock() / CLOCKS_PER_SEC;
#endif
}

int main(void) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
#endif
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
