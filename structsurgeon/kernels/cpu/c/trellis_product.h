/* The trellis core's matmul in float, and the choice of matmul. Included once for each instruction set. */

/* Float activations: each tile is decoded to floats, and four of its rows at a time meet two tokens. */
ROUTINE void float_tiles(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, uint8_t *spare
) {
    int64_t stride = layout->padded + STRIP, vectors = DIVIDE_UP(layout->coded, WIDTH);
    float *weights = (float *)(spare + tile_copy_bytes(layout));
    for (int64_t tile = first; tile < last; tile++) {
        Stream stream = find_stream(call, layout, tile, spare);
        TileRows rows;
        gather_rows(&rows, call, layout, tile);
        for (int i = 0; i < TILE; i++) decode_levels(weights + i * stride, &stream, i, 1);
        for (int64_t t = 0; t < batch->count; t += 2) {
            int count = MIN(2, batch->count - t);
            const float *x = (const float *)batch->columns + t * layout->padded;
            const vec *tokens[2] = {(const vec *)x, (const vec *)(x + (count - 1) * layout->padded)};
            float products[2][TILE];
            for (int i = 0; i < TILE; i += 4) {
                vec sums[2][4] = {{{0}}};
                for (int64_t v = 0; v < vectors; v++)
                    UNROLLED for (int k = 0; k < 8; k++)
                        sums[k % 2][k / 2] += ((const vec *)(weights + (i + k / 2) * stride))[v] * tokens[k % 2][v];
                UNROLLED for (int k = 0; k < 8; k++) products[k % 2][i + k / 2] = total(sums[k % 2][k / 2]);
            }
            write_tile(call, batch, t, count, &rows, (Products){(words *)products, TILE_VECTORS}, (Products){0}, 1);
        }
    }
}

/* Tiles [first, last), times the batch. */
ROUTINE void batch_product(
    const Call *call, const Layout *layout, const Batch *batch, int64_t first, int64_t last, float *own
) {
    if (batch->form == AS_BYTES) stream_tiles(call, layout, batch, first, last, (uint8_t *)own);
    else if (batch->form == AS_BANDS) panel_tiles(call, layout, batch, first, last, (uint8_t *)own);
    else float_tiles(call, layout, batch, first, last, (uint8_t *)own);
}
