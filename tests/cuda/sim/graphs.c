/* Graphs and their launches. A launch queues the graph's nodes on the stream one after another, in
 * an order that respects their dependencies and nothing else. */
#include "work.h"

struct CUgraphNode_st {
    size_t index;
    struct work work;
    struct node_set dependencies;
    bool has_dependents;
};

/* It is never changed after its capture, so its executables share it. */
struct graph {
    struct node_set nodes;
    int references;
};

struct executable {
    struct graph *graph;
    struct node_set leaves;
    size_t launches;
    struct mark last_launch;
};

static struct handle_table graphs, executables;

/* ---- Sets of nodes ---- */

void clear_nodes(struct node_set *set) {
    free(set->nodes);
    *set = (struct node_set){0};
}

/* The array doubles whenever its length is a power of two. */
static void push_node(struct node_set *set, CUgraphNode node) {
    if (!(set->count & (set->count - 1)))
        set->nodes = checked(realloc(set->nodes, (2 * set->count + 1) * sizeof node));
    set->nodes[set->count++] = node;
}

void include_nodes(struct node_set *set, struct node_set more) {
    struct node_set both = {0};
    for (size_t ours = 0, theirs = 0; ours < set->count || theirs < more.count;) {
        size_t our_index = ours < set->count ? set->nodes[ours]->index : SIZE_MAX;
        size_t their_index = theirs < more.count ? more.nodes[theirs]->index : SIZE_MAX;
        push_node(&both, our_index < their_index ? set->nodes[ours] : more.nodes[theirs]);
        ours += our_index <= their_index;
        theirs += their_index <= our_index;
    }
    clear_nodes(set);
    *set = both;
}

static struct node_set leaves_among(struct node_set set) {
    struct node_set leaves = {0};
    for (size_t index = 0; index < set.count; index++)
        if (!set.nodes[index]->has_dependents)
            push_node(&leaves, set.nodes[index]);
    return leaves;
}

/* ---- Graphs ---- */

CUgraph create_graph(struct graph **graph) {
    *graph = checked(malloc(sizeof **graph));
    **graph = (struct graph){.references = 1};
    live[GRAPHS]++;
    return add_handle(&graphs, *graph);
}

static void unref_graph(struct graph *graph) {
    if (--graph->references)
        return;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        clear_nodes(&graph->nodes.nodes[index]->dependencies);
        free(graph->nodes.nodes[index]);
    }
    clear_nodes(&graph->nodes);
    free(graph);
    live[GRAPHS]--;
}

void destroy_graph(CUgraph handle) {
    unref_graph(find_handle(&graphs, handle));
    remove_handle(&graphs, handle);
}

void extend_graph(struct graph *graph, struct node_set *frontier, struct work work) {
    CUgraphNode node = checked(malloc(sizeof *node));
    *node = (struct CUgraphNode_st){graph->nodes.count, work, *frontier, false};
    for (size_t index = 0; index < frontier->count; index++)
        frontier->nodes[index]->has_dependents = true;
    push_node(&graph->nodes, node);
    *frontier = (struct node_set){0};
    push_node(frontier, node);
}

bool leads_to(const struct graph *graph, struct node_set frontier) {
    struct node_set all = leaves_among(graph->nodes), joined = leaves_among(frontier);
    bool same = all.count == joined.count;
    clear_nodes(&all);
    clear_nodes(&joined);
    return same;
}

static CUresult find_graph(CUgraph handle, struct graph **graph) {
    *graph = find_handle(&graphs, handle);
    REQUIRE(*graph, "graph %p is dead", (void *)handle);
    return CUDA_SUCCESS;
}

static CUresult find_finished_graph(CUgraph handle, struct graph **graph) {
    TRY(find_graph(handle, graph));
    REQUIRE(!is_being_captured(*graph), "the graph is still being captured");
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    CALL(NEEDS_INIT);
    struct graph *graph;
    TRY(find_finished_graph(handle, &graph));
    destroy_graph(handle);
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
    CALL(NEEDS_INIT);
    struct graph *graph;
    TRY(find_graph(handle, &graph));
    for (size_t index = 0; nodes && index < *count; index++)
        nodes[index] = index < graph->nodes.count ? graph->nodes.nodes[index] : NULL;
    if (!nodes || *count > graph->nodes.count)
        *count = graph->nodes.count;
    return CUDA_SUCCESS;
}

/* ---- Launches ---- */

/* The flags concern kinds of node and of launch that are not simulated. */
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable_handle, CUgraph handle,
                                     unsigned long long flags) {
    (void)flags;
    CALL(NEEDS_INIT);
    struct graph *graph;
    TRY(find_finished_graph(handle, &graph));
    struct executable *executable = checked(malloc(sizeof *executable));
    *executable = (struct executable){.graph = graph, .leaves = leaves_among(graph->nodes)};
    graph->references++;
    *executable_handle = add_handle(&executables, executable);
    return CUDA_SUCCESS;
}

static CUresult find_executable(CUgraphExec handle, struct executable **executable) {
    *executable = find_handle(&executables, handle);
    REQUIRE(*executable, "executable graph %p is dead", (void *)handle);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    CALL(NEEDS_INIT);
    struct executable *executable;
    TRY(find_executable(handle, &executable));
    remove_handle(&executables, handle);
    unref_graph(executable->graph);
    clear_nodes(&executable->leaves);
    free(executable);
    return CUDA_SUCCESS;
}

/* The last node of the set is popped first, or with each `turn` the one before it. */
static void push_unqueued(struct node_set *stack, struct node_set set, const bool *queued,
                          size_t turn) {
    for (size_t step = 0; step < set.count; step++) {
        CUgraphNode node = set.nodes[(step + set.count - turn % set.count) % set.count];
        if (!queued[node->index])
            push_node(stack, node);
    }
}

/* A missing edge shows when a later node runs before an earlier one. So the first launch runs the
 * branch that was captured last to its end before it starts another, and each further launch begins
 * with a different branch. */
static void queue_nodes(struct stream *stream, const struct executable *executable) {
    bool *queued = checked(calloc(executable->graph->nodes.count + 1, sizeof *queued));
    struct node_set stack = {0};
    push_unqueued(&stack, executable->leaves, queued, executable->launches);
    while (stack.count) {
        size_t depth = stack.count;
        CUgraphNode node = stack.nodes[depth - 1];
        push_unqueued(&stack, node->dependencies, queued, executable->launches);
        if (stack.count > depth)
            continue;
        if (!queued[node->index])
            append(stream, node->work);
        queued[node->index] = true;
        stack.count--;
    }
    clear_nodes(&stack);
    free(queued);
}

static CUresult follow_last_launch(struct stream *stream, const struct executable *executable) {
    TRY(check_outside_capture(stream, "a graph was launched or uploaded"));
    add_implicit_waits(stream);
    await(stream, executable->last_launch);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable_handle, CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    struct executable *executable;
    TRY(find_executable(executable_handle, &executable));
    return follow_last_launch(stream, executable);
}

CUresult cuGraphLaunch(CUgraphExec executable_handle, CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    struct executable *executable;
    TRY(find_executable(executable_handle, &executable));
    struct node_set nodes = executable->graph->nodes;
    for (size_t index = 0; index < nodes.count; index++)
        TRY(check_work(&nodes.nodes[index]->work));
    TRY(follow_last_launch(stream, executable));
    queue_nodes(stream, executable);
    executable->launches++;
    executable->last_launch = end_of(stream);
    return CUDA_SUCCESS;
}
