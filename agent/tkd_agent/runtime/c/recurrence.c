/* The loop of one direction of ONNX's RNN, GRU or LSTM. Kernels call it, with the products of all the inputs ready. */
#include <stdint.h>
#include <string.h>

#define LANES 4
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

enum { RNN = 1, GRU = 3, LSTM = 4 }; /* their numbers of gates */

static vector all(float x) { return (vector){x, x, x, x}; }

static vector pick(integers flags, vector yes, vector no) {
    return (vector)((flags & (integers)yes) | (~flags & (integers)no));
}

/* exp(x) - 1, which keeps the digits of a small result. Beyond 40, the activations are constant. */
static vector exp_less_one(vector x) {
    const float rounding = 12582912; /* a sum with it has its integer in the lowest bits */
    x = pick(x < all(-40), all(-40), pick(x > all(40), all(40), x));
    vector shifted = x * 1.44269504f + rounding, r = x - (shifted - rounding) * 0.693147181f;
    vector power = (vector)((((integers)shifted & 0xff) + 127 - (((integers)shifted & 0x80) << 1)) << 23);
    vector rest = r * (0.999999707f + r * (0.499991483f + r * (0.166676376f + r * (0.0418980979f + r * 0.00829028368f))));
    return rest * power + (power - 1);
}

static vector sigmoid(vector x) { return 1 / (2 + exp_less_one(-x)); }

static vector hyperbolic_tangent(vector x) {
    vector rise = exp_less_one(2 * x);
    return rise / (rise + 2);
}

/* Sets sums[first..end) to the bias plus the state's product with those columns. Sizes are counted in vectors. */
static void multiply(vector *sums, const vector *state, const vector *weights, const vector *bias, int64_t hidden,
                     int64_t columns, int64_t first, int64_t end) {
    for (int64_t n = first; n < end; n++) sums[n] = bias[n];
    for (int64_t row = 0; row < hidden; row++) {
        const vector *from = weights + row * LANES * columns;
        vector a = all(state[row][0]), b = all(state[row][1]), c = all(state[row][2]), d = all(state[row][3]);
        for (int64_t n = first; n < end; n++) {
            sums[n] += (a * from[n] + b * from[columns + n]) + (c * from[2 * columns + n] + d * from[3 * columns + n]);
        }
    }
}

/* `products` is [steps, batch, gates * units], `weights` is [units, gates * units], and `biases` has the inputs' and
 * then the state's. `results` gets each step's hidden state, and after those an LSTM's last cells. */
int recurrence(const void *products, const void *weights, const void *biases, const void *first_state,
               const void *first_cells, void *results, int64_t steps, int64_t batch, int64_t units, int64_t gates,
               int64_t backwards, int64_t resets_after) {
    const int64_t hidden = units / LANES, columns = gates * hidden;
    const vector *input_bias = biases, *state_bias = input_bias + columns;
    const int resets_first = gates == GRU && !resets_after;
    vector sums[columns], given[columns], reset[hidden];
    for (int64_t row = 0; row < batch; row++) {
        const vector *state = (const vector *)first_state + row * hidden;
        vector *cells = (vector *)results + (steps * batch + row) * hidden;
        memcpy(cells, (const vector *)first_cells + row * hidden, (size_t)hidden * sizeof(vector));
        for (int64_t turn = 0; turn < steps; turn++) {
            int64_t place = (backwards ? steps - 1 - turn : turn) * batch + row;
            vector *next = (vector *)results + place * hidden;
            for (int64_t n = 0; n < columns; n++) given[n] = ((const vector *)products)[place * columns + n] + input_bias[n];
            multiply(sums, state, weights, state_bias, hidden, columns, 0, resets_first ? 2 * hidden : columns);
#define GATE(number) (given[(number) * hidden + n] + sums[(number) * hidden + n])
            if (gates == GRU) {
                for (int64_t n = 0; n < hidden; n++) reset[n] = sigmoid(GATE(1)) * (resets_first ? state[n] : all(1));
                if (resets_first) multiply(sums, reset, weights, state_bias, hidden, columns, 2 * hidden, columns);
            }
            for (int64_t n = 0; n < hidden; n++) {
                if (gates == RNN) {
                    next[n] = hyperbolic_tangent(GATE(0));
                } else if (gates == GRU) {
                    if (!resets_first) sums[2 * hidden + n] *= reset[n];
                    vector fresh = hyperbolic_tangent(GATE(2));
                    next[n] = fresh + sigmoid(GATE(0)) * (state[n] - fresh);
                } else {
                    cells[n] = sigmoid(GATE(2)) * cells[n] + sigmoid(GATE(0)) * hyperbolic_tangent(GATE(3));
                    next[n] = sigmoid(GATE(1)) * hyperbolic_tangent(cells[n]);
                }
            }
            state = next;
        }
    }
    return 0;
}
