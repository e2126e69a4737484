/* The first plan, which is what an allocator would do: it takes the hulls in time order, and puts
 * each in the smallest hole that it fits, or else on top. Each takes logarithmic time. Addresses
 * that any fixed item uses are avoided for the whole time.
 *
 * Unlike an allocator, we know when each item ends. An item can therefore go to the side of its
 * hole where the neighbour ends at the nearer time, so that the two leave one larger hole. That
 * usually saves a fifth of the waste. */
#include "planner/planner.h"

/* A hole that is large enough may not be once the offset is aligned. After this many such holes,
 * only those that are sure to fit are considered. */
enum { MOST_MISALIGNED_HOLES = 32 };

/* Blocks are named by their index. Block 0 stands for none, block 1 is an empty one under all the
 * others. The rest are reused, so that the live ones stay together in the processor's cache. */
enum { NONE, GROUND };

/* A live item, and the hole between it and the next one up. */
struct block {
    int64_t top, hole;
    int32_t below, above;
    int32_t children[2]; /* in the tree of its hole's bin */
    int32_t end;         /* the item's */
    int32_t next;        /* among the blocks that end together, or among the unused ones */
};

/* Holes are sorted into bins by their size's leading bits, so that few share a bin. Each bin is a
 * treap: a search tree by size and then by address, in which each block ranks above its children.
 * The ranks are as good as random, which keeps the tree shallow. The block on top has a hole that
 * never ends, and empty holes are left out. */
struct heap {
    struct block *blocks;
    int32_t newest, unused; /* the highest index so far, and the first of the unused blocks */
    int32_t *roots;
    uint64_t *filled; /* a bit for each bin that has a hole */
    int precision;    /* how many bits after a size's highest choose its bin */
    size_t last_bin;  /* it also takes all larger holes */
};

enum { MOST_PRECISION = 12, WORD_BITS = 64 };

static size_t bin_of(const struct heap *heap, int64_t hole) {
    ASSERT(hole > 0);
    int64_t shift = max64((int64_t)floor_log2((size_t)hole) - heap->precision, 0);
    size_t bin = (size_t)((shift << heap->precision) + (hole >> shift));
    return bin < heap->last_bin ? bin : heap->last_bin;
}

static uint64_t rank(int32_t block) { return random_bits(&(uint64_t){(uint64_t)block}); }

static bool comes_before(const struct block *block, int64_t hole, int64_t top) {
    return block->hole < hole || (block->hole == hole && block->top < top);
}

static void add_hole(struct heap *heap, int32_t index) {
    struct block *blocks = heap->blocks, *block = &blocks[index];
    if (!block->hole)
        return;
    size_t bin = bin_of(heap, block->hole);
    heap->filled[bin / WORD_BITS] |= (uint64_t)1 << bin % WORD_BITS;
    int32_t *link = &heap->roots[bin];
    for (uint64_t own = rank(index); *link && rank(*link) > own;)
        link = &blocks[*link].children[comes_before(&blocks[*link], block->hole, block->top)];
    /* The subtree that was here is split into the block's two children. */
    int32_t *ends[2] = {&block->children[0], &block->children[1]};
    for (int32_t next = *link; next;) {
        bool before = comes_before(&blocks[next], block->hole, block->top);
        *ends[!before] = next;
        ends[!before] = &blocks[next].children[before];
        next = blocks[next].children[before];
    }
    *ends[0] = *ends[1] = NONE;
    *link = index;
}

static void remove_hole(struct heap *heap, int32_t index) {
    struct block *blocks = heap->blocks, *block = &blocks[index];
    if (!block->hole)
        return;
    size_t bin = bin_of(heap, block->hole);
    int32_t *link = &heap->roots[bin];
    while (*link != index) {
        ASSERT(*link);
        link = &blocks[*link].children[comes_before(&blocks[*link], block->hole, block->top)];
    }
    /* The block's two children are merged into its place. */
    int32_t sides[2] = {block->children[0], block->children[1]};
    while (sides[0] && sides[1]) {
        bool side = rank(sides[1]) > rank(sides[0]);
        *link = sides[side];
        link = &blocks[*link].children[!side];
        sides[side] = *link;
    }
    *link = sides[0] ? sides[0] : sides[1];
    if (!heap->roots[bin])
        heap->filled[bin / WORD_BITS] &= ~((uint64_t)1 << bin % WORD_BITS);
}

static size_t next_filled_bin(const struct heap *heap, size_t bin) {
    ASSERT(bin <= heap->last_bin && heap->roots[heap->last_bin]);
    size_t word = bin / WORD_BITS;
    uint64_t bits = heap->filled[word] & UINT64_MAX << bin % WORD_BITS;
    while (!bits)
        bits = heap->filled[++word];
    return word * WORD_BITS + (size_t)__builtin_ctzll(bits);
}

/* The first hole in the trees' order that does not come before this size and address. */
static int32_t find_hole(const struct heap *heap, int64_t hole, int64_t top) {
    int32_t found = NONE;
    for (size_t bin = bin_of(heap, hole); !found; bin++) {
        bin = next_filled_bin(heap, bin);
        for (int32_t next = heap->roots[bin]; next;) {
            bool before = comes_before(&heap->blocks[next], hole, top);
            found = before ? found : next;
            next = heap->blocks[next].children[before];
        }
    }
    return found;
}

static int32_t best_hole(const struct heap *heap, const struct item *item) {
    int32_t index = find_hole(heap, item->padded_size, 0);
    for (int tried = 0; tried < MOST_MISALIGNED_HOLES; tried++) {
        const struct block *block = &heap->blocks[index];
        if (aligned(item, block->top) + item->padded_size <= block->top + block->hole)
            return index;
        index = find_hole(heap, block->hole, block->top + 1);
    }
    return find_hole(heap, item->padded_size + item->alignment - 1, 0);
}

/* Returns a new block in the hole of block `below`. */
static int32_t allocate(struct heap *heap, int32_t below, int64_t bottom, int64_t top,
                        int32_t end) {
    int32_t index = heap->unused ? heap->unused : ++heap->newest;
    heap->unused = heap->unused ? heap->blocks[index].next : NONE;
    struct block *under = &heap->blocks[below];
    ASSERT(under->top <= bottom && bottom < top && top <= under->top + under->hole);
    remove_hole(heap, below);
    heap->blocks[index] = (struct block){
        .top = top,
        .hole = under->top + under->hole - top,
        .below = below,
        .above = under->above,
        .end = end,
    };
    heap->blocks[under->above].below = index;
    under->above = index;
    under->hole = bottom - under->top;
    add_hole(heap, below);
    add_hole(heap, index);
    return index;
}

static void release(struct heap *heap, int32_t index) {
    struct block *block = &heap->blocks[index], *under = &heap->blocks[block->below];
    remove_hole(heap, index);
    remove_hole(heap, block->below);
    under->hole = block->top + block->hole - under->top;
    under->above = block->above;
    heap->blocks[block->above].below = block->below;
    add_hole(heap, block->below);
    block->next = heap->unused;
    heap->unused = index;
}

/* Allocates the addresses of the fixed items, from the lowest up. False if out of memory. */
static bool reserve_fixed(struct heap *heap, const struct part *part, int64_t *offsets) {
    int32_t *fixed = fixed_items(part), highest = GROUND;
    for (int32_t k = 0; fixed && k < part->fixed_count; k++) {
        const struct item *item = &part->items[fixed[k]];
        int64_t bottom = max64(item->fixed_offset, heap->blocks[highest].top);
        int64_t top = item->fixed_offset + item->padded_size;
        offsets[fixed[k]] = item->fixed_offset;
        if (bottom < top)
            highest = allocate(heap, highest, bottom, top, INT32_MAX);
    }
    bool done = fixed != NULL;
    free(fixed);
    return done;
}

/* The more items are live at once, the more holes there are, and so the more bins. False if out of
 * memory. */
static bool heap_init(struct heap *heap, const struct part *part) {
    int64_t largest = 0, lifetimes = 0;
    for (const struct item *item = part->items; item < part->items + part->count; item++) {
        largest = max64(largest, item->padded_size);
        lifetimes += item->end - item->first;
    }
    size_t live = (size_t)(lifetimes / (part->end - part->first));
    *heap = (struct heap){
        .precision = (int)min64(floor_log2(live) * 2 / 3, MOST_PRECISION),
        .newest = GROUND,
        .last_bin = SIZE_MAX,
    };
    heap->last_bin = bin_of(heap, largest) + 1;
    heap->blocks = malloc((GROUND + 1 + (size_t)part->count) * sizeof *heap->blocks);
    heap->roots = calloc(heap->last_bin + 1, sizeof *heap->roots);
    heap->filled = calloc(heap->last_bin / WORD_BITS + 1, sizeof *heap->filled);
    if (!heap->blocks || !heap->roots || !heap->filled)
        return false;
    heap->blocks[GROUND] = (struct block){.hole = INT64_MAX};
    add_hole(heap, GROUND);
    return true;
}

/* Where the item goes in the hole of block `below`. */
static int64_t offset_in_hole(const struct heap *heap, const struct item *item, int32_t below,
                              enum side_of_hole side) {
    const struct block *block = &heap->blocks[below];
    if (side == BY_LIFETIME && below != GROUND && block->above != NONE &&
        abs(heap->blocks[block->above].end - item->end) < abs(block->end - item->end))
        return highest_aligned(item, block->top + block->hole - item->padded_size);
    return aligned(item, block->top);
}

bool best_fit_place(const struct job *job, struct part *part, enum side_of_hole side,
                    int64_t *offsets) {
    struct heap heap;
    /* For each section, a linked list of the blocks that end there. */
    int32_t *ending = calloc((size_t)(part->end - part->first) + 1, sizeof *ending);
    bool done = heap_init(&heap, part) && ending && reserve_fixed(&heap, part, offsets);
    int32_t section = 0;
    for (int32_t index = 0; done && index < part->count && job->command != ABANDON; index++) {
        const struct item *item = &part->items[index];
        if (item->fixed_offset != NOT_FIXED)
            continue;
        for (; section <= item->first - part->first; section++)
            for (int32_t block = ending[section], next; block; block = next) {
                next = heap.blocks[block].next;
                release(&heap, block);
            }
        int32_t below = best_hole(&heap, item);
        int64_t offset = offsets[index] = offset_in_hole(&heap, item, below, side);
        int32_t block = allocate(&heap, below, offset, offset + item->padded_size, item->end);
        heap.blocks[block].next = ending[item->end - part->first];
        ending[item->end - part->first] = block;
    }
    if (done && job->command != ABANDON)
        keep_if_lower(part, offsets);
    free(heap.blocks);
    free(heap.roots);
    free(heap.filled);
    free(ending);
    return done;
}
