/* A learner on the CUDA runtime: one graph samples a mirror and scores the batch with bound weights.
 * Start `rlshm serve` first. */
#include <cuda_runtime.h>
#include <rlshm.h>
#include <stdio.h>
#include <stdlib.h>

#define BATCH 256
#define WIDTH 4

static const int gpu = RLSHM_CUDA(0);
static const int64_t row_shape[] = {WIDTH}, batch_shape[] = {BATCH, WIDTH};

static void check(rlshm_result result) {
    if (result != RLSHM_OK) {
        fprintf(stderr, "%s\n", rlshm_last_error());
        exit(1);
    }
}

static void check(cudaError_t error) {
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        exit(1);
    }
}

__global__ void score(const float *observations, const float *weights, float *mean) {
    float sum = 0;
    for (int i = 0; i < WIDTH; i++)
        sum += observations[threadIdx.x * WIDTH + i] * weights[i];
    atomicAdd(mean, sum / BATCH);
}

/* A tree that is a dict of one array of WIDTH floats. */
struct one_array {
    rlshm_node nodes[2] = {};
    rlshm_tree tree = {nodes, 2};

    one_array(const char *key, float *data, int device) {
        nodes[0].kind = RLSHM_DICT;
        nodes[0].children = 1;
        nodes[1].key = key;
        nodes[1].array = {data, RLSHM_FLOAT32, 1, row_shape, NULL, device};
    }
};

/* What a generator and a trainer would do, in processes of their own. */
static void write_and_publish(rlshm_table *table, rlshm_weights *weights, float value) {
    float values[WIDTH] = {value, value, value, value};
    one_array row("observation", values, RLSHM_HOST), model("weights", values, RLSHM_HOST);
    for (uint64_t i = 0; i < rlshm_table_capacity(table); i++)
        check(rlshm_table_append(table, &row.nodes[1].array, NULL, NULL, RLSHM_FOREVER));
    check(rlshm_weights_publish(weights, &model.tree, (rlshm_dtype)0, NULL, RLSHM_FOREVER));
}

/* Each bind after the first keeps the model's addresses, so the graph follows it. */
static void bind(rlshm_weights *weights, one_array *model, rlshm_view **view) {
    rlshm_view *newest;
    check(rlshm_weights_bind(weights, &model->tree, NULL, &newest, RLSHM_FOREVER));
    model->nodes[1].array.data = rlshm_view_tree(newest)->nodes[1].array.data;
    rlshm_view_close(*view);
    *view = newest;
    rlshm_weights_adopt(weights, rlshm_view_version(newest));
}

int main() {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    rlshm_use_stream(gpu, stream);

    rlshm_job *job;
    rlshm_table *table;
    rlshm_weights *weights;
    one_array row("observation", NULL, RLSHM_HOST), model("weights", NULL, gpu);
    rlshm_table_options table_options = {};
    table_options.capacity = 1000;
    table_options.like = &row.tree;
    rlshm_weights_options weights_options = {};
    weights_options.device = gpu;
    check(rlshm_attach("cuda-graph", NULL, &job, 10));
    check(rlshm_table_open(job, "replay", &table_options, &table, RLSHM_FOREVER));
    check(rlshm_weights_open(job, "policy", &weights_options, &weights, RLSHM_FOREVER));
    write_and_publish(table, weights, 1);

    rlshm_mirror *mirror;
    rlshm_view *view = NULL;
    rlshm_mirror_options mirror_options = {};
    mirror_options.device = gpu;
    check(rlshm_table_mirror(table, &mirror_options, &mirror, RLSHM_FOREVER));
    bind(weights, &model, &view);

    float *mean;
    rlshm_array observations = {NULL, RLSHM_FLOAT32, 2, batch_shape, NULL, gpu};
    rlshm_batch batch = {};
    batch.fields = &observations;
    batch.device = gpu;
    rlshm_sample_options sample_options = {};
    sample_options.count = BATCH;
    check(cudaMalloc(&observations.data, BATCH * WIDTH * sizeof(float)));
    check(cudaMalloc(&batch.ids, BATCH * sizeof(int64_t)));
    check(cudaMalloc(&mean, sizeof *mean));

    cudaGraph_t graph;
    cudaGraphExec_t step;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check(rlshm_mirror_draw(mirror, &sample_options, &batch, RLSHM_FOREVER));
    check(cudaMemsetAsync(mean, 0, sizeof *mean, stream));
    score<<<1, BATCH, 0, stream>>>((float *)observations.data, (float *)model.nodes[1].array.data, mean);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&step, graph, 0));

    for (int version = 2; version <= 4; version++) {
        float found;
        write_and_publish(table, weights, (float)version);
        bind(weights, &model, &view);
        check(rlshm_mirror_refresh(mirror, RLSHM_FOREVER));
        check(cudaGraphLaunch(step, stream));
        check(cudaMemcpyAsync(&found, mean, sizeof found, cudaMemcpyDeviceToHost, stream));
        check(cudaStreamSynchronize(stream));
        printf("version %d scores %g\n", (int)rlshm_view_version(view), found);
    }
    check(cudaGraphExecDestroy(step));
    rlshm_view_close(view);
    rlshm_mirror_close(mirror);
    rlshm_weights_close(weights);
    rlshm_table_close(table);
    rlshm_job_close(job);
}
