/* Recovers a vignette's strength by gradient descent, with no Python: fit_vignette [STRENGTH] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "my_filters.h"

enum { WIDTH = 320, HEIGHT = 240, CHANNELS = 3, COUNT = WIDTH * HEIGHT * CHANNELS };

static float photo[COUNT], target[COUNT], residual[COUNT];

static void check(int status) {
    if (status == PYHALGRAD_OK) return;
    fprintf(stderr, "%s\n", my_filters_error());
    exit(1);
}

int main(int argc, char **argv) {
    float truth = argc > 1 ? strtof(argv[1], NULL) : 1.3f, strength = 0, gradient;
    for (int i = 0; i < COUNT; i++) {
        int x = i / CHANNELS % WIDTH, y = i / CHANNELS / WIDTH;
        float u = (x + 0.5f) / WIDTH - 0.5f, v = (y + 0.5f) / HEIGHT - 0.5f;
        photo[i] = 0.5f + 0.4f * sinf(0.05f * x + i % CHANNELS) * cosf(0.07f * y);
        target[i] = photo[i] * expf(-truth * (u * u + v * v));
    }

    pyhalgrad_array arrays[2];
    halide_buffer_t *input = pyhalgrad_image(&arrays[0], photo, WIDTH, HEIGHT, CHANNELS);
    halide_buffer_t *output = pyhalgrad_image(&arrays[1], residual, WIDTH, HEIGHT, CHANNELS);
    for (int step = 0; step < 100; step++) {
        check(vignette(input, strength, output));
        /* The cotangent of the mean squared error. The image's gradient is not needed. */
        for (int i = 0; i < COUNT; i++) residual[i] = 2 * (residual[i] - target[i]) / COUNT;
        check(vignette_vjp(input, strength, output, NULL, &gradient));
        strength -= 40 * gradient;
    }
    printf("strength %.4f\n", strength);
    return 0;
}
