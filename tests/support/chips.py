"""Made-up descriptions of a chip, as Linux gives them."""

A53, A55, A72, A76 = 0xD03, 0xD05, 0xD08, 0xD0B


def write_cpu_info(path, parts):
    """`parts` has Arm's part number for each CPU's number."""
    lines = "processor\t: {}\nCPU implementer\t: 0x41\nCPU variant\t: 0x2\nCPU part\t: {:#x}\n\n"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines.format(*core) for core in parts.items()))
    return path


def write_caches(folder, cpus, *caches):
    """A cache is its level, its size or None, and the mask of the CPUs that share it."""
    for cpu in cpus:
        for index, cache in enumerate(caches):
            (place := folder / f"cpu{cpu}/cache/index{index}").mkdir(parents=True)
            for name, value in zip(("level", "size", "shared_cpu_map"), cache, strict=True):
                if value is not None:
                    (place / name).write_text(f"{value}\n")
