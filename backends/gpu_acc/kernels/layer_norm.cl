#if WIDTH == 4
#define ADDED(four) dot(four, (float4)1)
#else
#define ADDED
#endif

KERNEL {
    START_ROW
    FOLD(float, total, PLUS, 0, ADDED(ELEMENT))
    const float mean = quotient(total, COUNT * WIDTH);
    FOLD(float, squares, PLUS, 0, ADDED((ELEMENT - mean) * (ELEMENT - mean)))
    const float gain = rsqrt(squares / (COUNT * WIDTH) + EPSILON);
    FINISH_EACH(TYPE, (ELEMENT - mean) * gain)
}
