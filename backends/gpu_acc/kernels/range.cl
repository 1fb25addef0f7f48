// The scale and the zero point with which 8 bits span a tensor's values and zero.
KERNEL {
    START_ROW
    FOLD(float, low, SMALLER, 0, ELEMENT)
    FOLD(float, high, LARGER, 0, ELEMENT)
    const float scale = high > low ? divide(high - low, 255, 0x1.010102p-8f) : 1;
    FINISH_ROW(float, IS_SCALE ? scale : rint(quotient(-low, scale)))
}
