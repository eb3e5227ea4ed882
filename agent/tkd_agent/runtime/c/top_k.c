/* ONNX's TopK, which kernels call here in place of TVM's runtime. It needs no memory but its results. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* One line of the input along the axis, and the same line of the indices, which is a heap with the worst on top. */
struct line {
    const char *data;
    int64_t *indices;
    int64_t stride, kind, bytes;
    bool smallest;
};

/* A number with the element's order. `kind` is NumPy's letter for its type. */
static uint64_t rank_of(const struct line *line, int64_t index) {
    uint64_t bits = 0, sign = UINT64_C(1) << (8 * line->bytes - 1);
    const char *element = line->data + index * line->stride * line->bytes;
    if (line->bytes == 4) {
        memcpy(&bits, element, 4); /* the usual case, as one load */
    } else {
        memcpy(&bits, element, (size_t)line->bytes);
    }
    if (line->kind == 'f') return bits & sign ? sign - (bits ^ sign) : sign + bits;
    return line->kind == 'i' ? bits ^ sign : bits;
}

/* Of two equal elements, the earlier comes first. */
static bool comes_before(const struct line *line, int64_t one, int64_t other) {
    uint64_t first = rank_of(line, one), second = rank_of(line, other);
    return first == second ? one < other : (first < second) == line->smallest;
}

static int64_t *heap_at(const struct line *line, int64_t place) { return &line->indices[place * line->stride]; }

/* Puts `index` at `place` in a heap of `size`, and moves it down to where it belongs. */
static void sink(const struct line *line, int64_t index, int64_t place, int64_t size) {
    for (int64_t child; (child = 2 * place + 1) < size; place = child) {
        if (child + 1 < size && comes_before(line, *heap_at(line, child), *heap_at(line, child + 1))) child++;
        if (comes_before(line, *heap_at(line, child), index)) break;
        *heap_at(line, place) = *heap_at(line, child);
    }
    *heap_at(line, place) = index;
}

static void choose(const struct line *line, int64_t length, int64_t k) {
    for (int64_t place = k - 1; place >= 0; place--) sink(line, place, place, k);
    for (int64_t index = k; index < length && k > 0; index++) {
        if (comes_before(line, index, *heap_at(line, 0))) sink(line, index, 0, k);
    }
    for (int64_t size = k - 1; size > 0; size--) {
        int64_t worst = *heap_at(line, 0);
        sink(line, *heap_at(line, size), 0, size);
        *heap_at(line, size) = worst;
    }
}

/* The input is [outer, length, inner], and both results are [outer, k, inner]. */
int top_k(const char *data, char *values, int64_t *indices, int64_t outer, int64_t length, int64_t inner, int64_t k,
          int64_t kind, int64_t bytes, int64_t smallest) {
    for (int64_t n = 0; n < outer * inner; n++) {
        int64_t from = n / inner * length * inner + n % inner, to = n / inner * k * inner + n % inner;
        struct line line = {data + from * bytes, indices + to, inner, kind, bytes, smallest};
        choose(&line, length, k);
        for (int64_t place = 0; place < k; place++) {
            const char *chosen = line.data + *heap_at(&line, place) * inner * bytes;
            memcpy(values + (to + place * inner) * bytes, chosen, (size_t)bytes);
        }
    }
    return 0;
}
