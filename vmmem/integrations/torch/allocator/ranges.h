// Sets of addresses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace vmmem_torch {

struct Range {
    uintptr_t begin, end;
};

// Sorted, and with no overlap.
using Ranges = std::vector<Range>;

// The addresses that are in `ranges` and not in `others`.
inline Ranges difference(const Ranges &ranges, const Ranges &others) {
    Ranges result;
    for (auto [begin, end] : ranges) {
        auto other = std::ranges::upper_bound(others, begin, {}, &Range::end);
        for (; other != others.end() && other->begin < end; ++other) {
            if (other->begin > begin)
                result.push_back({begin, other->begin});
            begin = other->end;
        }
        if (begin < end)
            result.push_back({begin, end});
    }
    return result;
}

} // namespace vmmem_torch
