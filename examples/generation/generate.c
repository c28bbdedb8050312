/* Reads the numbers of a prompt's tokens, and prints those of the answer.
 *
 *     echo 1 4093 198 19556 2 198 1 520 9531 198 | ./generate [most [temperature [threads]]]
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "smollm2.h"

enum { LONGEST_PROMPT = 4096 };

int main(int count, char **words) {
    static int64_t prompt[LONGEST_PROMPT];
    int64_t length = 0;
    for (int64_t token; scanf("%" SCNd64, &token) == 1; prompt[length++] = token) {
        if (length == LONGEST_PROMPT) {
            fprintf(stderr, "a prompt may have %d tokens\n", LONGEST_PROMPT);
            return 1;
        }
    }
    int64_t most = count > 1 ? atoll(words[1]) : 200;
    double temperature = count > 2 ? atof(words[2]) : 0.3;

    smollm2_instance *model = smollm2_create();
    if (!model) {
        fprintf(stderr, "%s\n", smollm2_error(NULL));
        return 1;
    }
    smollm2_set_threads(model, count > 3 ? atoi(words[3]) : 2);

    const int64_t *answer;
    int64_t size;
    int code = smollm2_forward(model, prompt, &length, most, temperature, &answer, &size);
    if (code == LAMPWORK_OK) {
        for (int64_t i = 0; i < size; i++) printf("%" PRId64 "\n", answer[i]);
    } else {
        fprintf(stderr, "%s\n", smollm2_error(model));
    }
    smollm2_destroy(model);
    return code;
}
