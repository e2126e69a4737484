// C++'s new and delete under libvmmem_malloc. Prints how many of its 5 large blocks the pool
// served.
#include <new>
#include <vector>

#include "preloaded.h"

namespace {

struct alignas(8192) Aligned {
    char bytes[MIB];
};

// Its destructor runs while a thread ends, or after main.
struct Owner {
    std::vector<char> bytes = std::vector<char>(MIB, 4);
    ~Owner() { EXPECT(holds(bytes.data(), MIB, 4) && use_a_large_block()); }
};

Owner global;
thread_local Owner local;
volatile size_t too_large = SIZE_MAX / 4;
int handler_calls;

} // namespace

int main() {
    char *array = new char[MIB](), *quiet = new (std::nothrow) char[MIB];
    Aligned *aligned = new Aligned();
    EXPECT(holds(array, MIB, 0) && quiet && reinterpret_cast<uintptr_t>(aligned) % 8192 == 0);
    printf("%d\n", is_pooled(array) + is_pooled(quiet) + is_pooled(aligned) +
                       is_pooled(global.bytes.data()) + is_pooled(local.bytes.data()));
    delete[] array;
    delete[] quiet;
    delete aligned;

    EXPECT(!operator new(too_large, std::nothrow));
    std::set_new_handler([] {
        if (++handler_calls == 2)
            std::set_new_handler(nullptr);
    });
    try {
        operator delete(operator new(too_large));
    } catch (const std::bad_alloc &) {
        return handler_calls != 2;
    }
    return 1;
}
