// Finds the extreme, and then the first or last index that holds it.
KERNEL {
    START_ROW
    FOLD(TYPE, extreme, OPERATION, START, ELEMENT)
    FOLD(int, index, TIE, NO_INDEX, ELEMENT == extreme || ELEMENT != ELEMENT ? (int)k : NO_INDEX)
    FINISH_ROW(int, index)
}
