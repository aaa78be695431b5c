/* The inner loop of a gather. It is compiled again for each usual size of a row, which then takes one move. */

#include <stdint.h>
#include <string.h>

enum { CACHE_LINE = 64, ROWS_AHEAD = 16, ELEMENTS_AHEAD = 96, MOST_PREFETCHED = 8 * CACHE_LINE };

typedef struct {
    char *first;
    ssize_t count, stride, size;
} Rows;

/* The processor notices by itself that the rest of a long row is wanted. */
static inline void prefetch_row(const char *row, ssize_t size) {
    for (ssize_t at = 0; at < size && at < MOST_PREFETCHED; at += CACHE_LINE) __builtin_prefetch(row + at);
    if (size < MOST_PREFETCHED) __builtin_prefetch(row + size - 1);
}

/* It may lie outside, so it is only for hints. */
static inline char *row_at(Rows rows, int64_t index) {
    return (char *)((uintptr_t)rows.first + ((uint64_t)index + (index < 0 ? rows.count : 0)) * (uint64_t)rows.stride);
}

static inline __attribute__((always_inline)) ssize_t copy_sized(
    Rows rows, const int64_t *indices, ssize_t at, ssize_t stop, ssize_t count, char *to, ssize_t size, int is_element
) {
#pragma GCC unroll 4
    for (; at < stop; at++) {
        uint64_t index = (uint64_t)indices[at], length = (uint64_t)rows.count;
        if (__builtin_expect(index >= length, 0) && (index += length) >= length) break;
        if (is_element && at + ELEMENTS_AHEAD < count)
            __builtin_prefetch((char *)((uintptr_t)rows.first + (uint64_t)indices[at + ELEMENTS_AHEAD] * rows.stride));
        if (!is_element && at + ROWS_AHEAD < count) prefetch_row(row_at(rows, indices[at + ROWS_AHEAD]), size);
        memcpy(to + at * size, rows.first + (ssize_t)index * rows.stride, (size_t)size);
    }
    return at;
}

/* Of `count` indices, those from `at` to `stop`. Returns how far it came before any out of range. */
static ssize_t copy_some_rows(Rows rows, const int64_t *indices, ssize_t at, ssize_t stop, ssize_t count, char *to) {
#define SIZED(size) case size: return copy_sized(rows, indices, at, stop, count, to, size, 1)
    switch (rows.size) {
        SIZED(1); SIZED(2); SIZED(4); SIZED(8); SIZED(16);
        default: return copy_sized(rows, indices, at, stop, count, to, rows.size, 0);
    }
}
