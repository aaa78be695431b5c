/* SipHash-1-3, by Aumasson and Bernstein. Without its secret, nobody can choose keys that collide. */

#include <stdint.h>
#include <string.h>

static inline uint64_t rotate_left(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static inline void sip_round(uint64_t *v) {
    v[0] += v[1], v[1] = rotate_left(v[1], 13) ^ v[0], v[0] = rotate_left(v[0], 32);
    v[2] += v[3], v[3] = rotate_left(v[3], 16) ^ v[2];
    v[0] += v[3], v[3] = rotate_left(v[3], 21) ^ v[0];
    v[2] += v[1], v[1] = rotate_left(v[1], 17) ^ v[2], v[2] = rotate_left(v[2], 32);
}

static inline void sip_absorb(uint64_t *v, uint64_t word) { v[3] ^= word, sip_round(v), v[0] ^= word; }

static inline uint64_t siphash(uint64_t first, uint64_t second, const char *data, size_t size) {
    uint64_t v[] = {
        first ^ 0x736f6d6570736575, second ^ 0x646f72616e646f6d, first ^ 0x6c7967656e657261, second ^ 0x7465646279746573
    };
    uint64_t word, last = (uint64_t)size << 56;
    for (; size >= 8; data += 8, size -= 8) memcpy(&word, data, 8), sip_absorb(v, word);
    while (size--) last |= (uint64_t)(unsigned char)data[size] << 8 * size;
    sip_absorb(v, last);
    v[2] ^= 0xff;
    sip_round(v), sip_round(v), sip_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
