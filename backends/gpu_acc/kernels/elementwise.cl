// One work item for each WIDTH elements of the output.
KERNEL {
    const uint at = (uint)get_global_id(0) * WIDTH, channel = at % CHANNELS;
    if (at < items * SIZE) FINISH
}
