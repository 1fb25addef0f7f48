// A work item makes BLOCK_H by BLOCK_W pixels of WIDTH channels, and reads each input under them
// once. A block that would cross an edge is shifted back inside. A dilated axis has blocks of one.

#define BLOCKS_DOWN CEIL_DIV(OUT_H, BLOCK_H)
#define BLOCKS_ACROSS CEIL_DIV(OUT_W, BLOCK_W)
#define EACH_PIXEL \
    UNROLLED for (uint i = 0; i < BLOCK_H; i++) UNROLLED for (uint j = 0; j < BLOCK_W; j++)

#ifdef HALVES  // they are converted after the test, which then needs no branch
#define TO_VALUE from_halves
#else
#define TO_VALUE
#endif

KERNEL {
    const uint id = get_global_id(0);
    const uint channel = id % (CHANNELS / WIDTH) * WIDTH, block = id / (CHANNELS / WIDTH);
    const uint left = min(block % BLOCKS_ACROSS * BLOCK_W, (uint)(OUT_W - BLOCK_W));
    const uint top = min(block / BLOCKS_ACROSS % BLOCKS_DOWN * BLOCK_H, (uint)(OUT_H - BLOCK_H));
    const uint image = block / (BLOCKS_ACROSS * BLOCKS_DOWN);
    if (image >= items * IMAGES) return;

    VALUE sums[BLOCK_H][BLOCK_W];
    EACH_PIXEL sums[i][j] = 0;
    UNROLLED for (uint r = 0; r < (BLOCK_H - 1) * STRIDE_H + KERNEL_H; r++) {
        UNROLLED for (uint c = 0; c < (BLOCK_W - 1) * STRIDE_W + KERNEL_W; c++) {
            const uint y = top * STRIDE_H + r * DILATION_H - BEFORE_H;
            const uint x = left * STRIDE_W + c * DILATION_W - BEFORE_W;
            const VALUE pixel = TO_VALUE(y < IN_H && x < IN_W
                ? INPUT(IMAGE_START + (y * IN_W + x) * CHANNELS + channel) : 0);
            EACH_PIXEL {
                const uint tap_y = r - i * STRIDE_H, tap_x = c - j * STRIDE_W;
                if (tap_y < KERNEL_H && tap_x < KERNEL_W) {
                    const VALUE weight = WEIGHT((tap_y * KERNEL_W + tap_x) * CHANNELS + channel);
                    sums[i][j] = MULTIPLY_ADD(pixel, weight, sums[i][j]);
                }
            }
        }
    }
    EACH_PIXEL {
        const uint at = ((image * OUT_H + top + i) * OUT_W + left + j) * CHANNELS + channel;
        const VALUE value = sums[i][j];
        FINISH
    }
}
