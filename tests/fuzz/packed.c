/* Fuzzes the decoder of packed values. An input replaces the links and bytes of a table's blocks, and the
 * rows that refer to them are then read. */
#include "replay/table.h"
#include "tests/fuzz/harness.h"

/* The first frames are stored by zstd, and the later ones by LZ4. */
#define ROWS 40
#define WIDTH 700
#define BLOCK_INPUT_BYTES (sizeof(uint8_t) + PACKED_BLOCK_BYTES)

static rlshm_table *table;
static window blocks;
static uint8_t frames[ROWS][WIDTH];
static rlshm_value values[ROWS];
static int64_t ids[ROWS];
static const rlshm_array columns[] = {{frames, RLSHM_UINT8, 2, (int64_t[]){ROWS, WIDTH}},
                                      {values, RLSHM_INT64, 2, (int64_t[]){ROWS, 2}}};

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    rlshm_node nodes[] = {{.kind = RLSHM_DICT, .children = 2},
                          {.key = "frame", .array = {NULL, RLSHM_UINT8, 1, (int64_t[]){WIDTH}}},
                          {.key = "text", .kind = RLSHM_TEXT}};
    supervisor_start();
    rlshm_table_options options =
        RLSHM_OPTIONS(rlshm_table_options, .capacity = ROWS, .like = &(rlshm_tree){nodes, 3},
                      .compressed_fields = (const char *[]){"frame", "text", NULL});
    OK(rlshm_table_open(job_attach_now(false), "replay", &options, &table, PATIENCE_S));
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t i = 0; i < WIDTH; i++)
            frames[row][i] = (uint8_t)(i * i / 90000 + (i % 200 == row));
        values[row] = (rlshm_value){frames[row], (int64_t)(row * 17)};
    }
    OK(rlshm_table_extend(table, columns, ROWS, NULL, ids, PATIENCE_S));
    OK(table_current_window(table->frames, PATIENCE_S, &blocks));
    FILE *seed = seed_open(*argc, *argv, "blocks");
    for (uint64_t id = 0; id < blocks.count; id++) {
        fputc((int)window_row(&blocks, id)->previous_id, seed);
        fwrite(window_row(&blocks, id) + 1, 1, PACKED_BLOCK_BYTES, seed);
    }
    return fclose(seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (uint64_t id = 0; id < blocks.count; id++) {
        uint8_t block[BLOCK_INPUT_BYTES] = {0};
        if (id * sizeof block < size)
            memcpy(block, data + id * sizeof block, MIN(sizeof block, size - id * sizeof block));
        window_row(&blocks, id)->previous_id = block[0];
        memcpy(window_row(&blocks, id) + 1, block + 1, PACKED_BLOCK_BYTES);
    }
    rlshm_result result = rlshm_table_read(table, ids, ROWS, columns, PATIENCE_S);
    REQUIRE(result == RLSHM_OK || result == RLSHM_E_CORRUPT || result == RLSHM_E_NOT_FOUND);
    for (size_t row = 0; result == RLSHM_OK && row < ROWS; row++)
        REQUIRE(values[row].length <= RLSHM_MAX_VALUE_BYTES && values[row].data);
    rlshm_values_release();
    return 0;
}
