KERNEL {
    START_ROW
    FOLD(float, total, PLUS, 0, ELEMENT)
    const float mean = quotient(total, COUNT);
    FOLD(float, squares, PLUS, 0, (ELEMENT - mean) * (ELEMENT - mean))
    const float gain = rsqrt(squares / COUNT + EPSILON);
    FINISH_EACH(float, (ELEMENT - mean) * gain)
}
