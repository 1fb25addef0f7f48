// One work item sums each row, so that floats are added in CpuRef's order.
KERNEL {
    START_ROW
    TYPE before = 0;
    if (!is_idle && lane == 0) for (uint done = 0; done < COUNT; done++) {
        const uint k = REVERSE ? COUNT - 1 - done : done;
        const TYPE after = before + ELEMENT;
        FINISH_AT(POSITION, TYPE, EXCLUSIVE ? before : after)
        before = after;
    }
}
