/* A fingerprint is a hash of 64 bits that stands for its bytes: two that are equal are taken to
 * come from the same bytes. It is quick, and not meant to withstand an adversary. */
#pragma once

#include <string.h>

#include "support/base.h"

/* The two halves of a full product, which together depend on every bit of both factors. */
static inline uint64_t fingerprint_words(uint64_t first, uint64_t second) {
    __uint128_t product = (__uint128_t)(first ^ UINT64_C(0x9e3779b97f4a7c15)) *
                          (second ^ UINT64_C(0xb5ad4eceda1ce2a9));
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Each step adds its own position instead of the result so far, so the steps run in parallel. */
static inline uint64_t fingerprint_bytes(const void *bytes, size_t nbytes) {
    const char *next = bytes;
    uint64_t words[2], position = 0, sum = 0;
    size_t left = nbytes;
    for (; left >= sizeof words; left -= sizeof words, next += sizeof words) {
        memcpy(words, next, sizeof words);
        position += UINT64_C(0xd6e8feb86659fd93);
        sum += fingerprint_words(words[0] + position, words[1] - position);
    }
    words[0] = words[1] = 0;
    memcpy(words, next, left);
    return fingerprint_words(sum + fingerprint_words(words[0], words[1]), nbytes);
}
