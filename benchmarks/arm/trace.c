/* A plug-in for qemu-user 7.2. For each block of guest code it counts runs and cache misses, and it
   keeps evenly spread windows of the blocks in the order in which they ran.

   The guest steers it with the system call getpriority(MAGIC, command, ...), and has one thread.
   Debian ships no header for plug-ins, so the few functions that are used are declared here. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
void qemu_plugin_register_vcpu_tb_trans_cb(u64 id, void *callback);
void qemu_plugin_register_vcpu_syscall_cb(u64 id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_mem_cb(void *insn, void *callback, int flags, int rw, void *data);
void qemu_plugin_reset(u64 id, void *callback);
void *qemu_plugin_tb_get_insn(void *tb, size_t index);
void *qemu_plugin_insn_data(void *insn);
u64 qemu_plugin_tb_n_insns(void *tb), qemu_plugin_tb_vaddr(void *tb);
int qemu_plugin_version = 1;

enum { GETPRIORITY = 141, MAGIC = 0x5ea1, READS_AND_WRITES = 3 };
enum { ATTACH = 1, RESTART, REPORT }; /* commands */
enum { LINE = 64, WINDOW = 1000, MOST_WINDOWS = 512 };

struct block {
    struct block *next;
    u64 address, length, runs, first_misses, last_misses;
    uint32_t words[];
};
struct cache { u64 sets, ways, lines[1 << 16]; };
struct window { u64 skipped, count; struct block *blocks[WINDOW]; };

static struct cache first = {.ways = 4}, last = {.ways = 16};
static struct block *blocks, *running;
static struct window windows[MOST_WINDOWS + 1];
static u64 is_attached, previous_line, clock_now, period, window_count, window_start;

/* Each set holds its lines from the most to the least recently used. */
static int misses(struct cache *cache, u64 line) {
    u64 *set = cache->lines + (line & (cache->sets - 1)) * cache->ways, moved = line;
    for (u64 way = 0; way < cache->ways; way++) {
        u64 held = set[way];
        set[way] = moved;
        if (held == line) return 0;
        moved = held;
    }
    return 1;
}

static void on_access(unsigned cpu, uint32_t info, u64 address) {
    u64 line = address / LINE;
    if (line != previous_line && misses(&first, line)) {
        running->first_misses++;
        running->last_misses += misses(&last, line);
    }
    previous_line = line;
}

/* One window starts at a random place in each period. When the table is full, one window of each
   two is dropped, and the period doubles. */
static void open_window(void) {
    if (window_count == MOST_WINDOWS) {
        window_count /= 2, period *= 2;
        for (u64 at = 0; at < window_count; at++) windows[at] = windows[2 * at + rand() % 2];
    }
    window_start = window_count * period + rand() % (period - WINDOW);
    if (window_start < clock_now) window_start = clock_now;
    windows[window_count].count = 0;
}

static void on_run(unsigned cpu, struct block *block) {
    running = block, block->runs++, clock_now += block->length;
    if (clock_now <= window_start) return;
    struct window *window = &windows[window_count];
    if (!window->count) window->skipped = block->length - (clock_now - window_start);
    window->blocks[window->count++] = block;
    if (clock_now >= window_start + WINDOW) window_count++, open_window();
}

static void on_translation(u64 id, void *tb) {
    u64 length = qemu_plugin_tb_n_insns(tb);
    struct block *block = calloc(1, sizeof *block + 4 * length);
    *block = (struct block){blocks, qemu_plugin_tb_vaddr(tb), length};
    blocks = block;
    for (u64 at = 0; at < length; at++) {
        void *insn = qemu_plugin_tb_get_insn(tb, at);
        memcpy(&block->words[at], qemu_plugin_insn_data(insn), 4);
        if (first.sets) qemu_plugin_register_vcpu_mem_cb(insn, on_access, 0, READS_AND_WRITES, 0);
    }
    qemu_plugin_register_vcpu_tb_exec_cb(tb, on_run, 0, block);
}

static void restart(void) {
    for (struct block *b = blocks; b; b = b->next) b->runs = b->first_misses = b->last_misses = 0;
    srand(1), clock_now = window_count = 0, period = 2 * WINDOW;
    open_window();
}

/* `blocks`: address, instructions run, and lines missed in each cache.
   `windows`: the address and the word of each instruction. */
static void report(void) {
    FILE *file = fopen("blocks", "w");
    for (struct block *b = blocks; b; b = b->next)
        if (b->runs)
            fprintf(file, "%lu %lu %lu %lu\n", b->address, b->runs * b->length, b->first_misses,
                    b->last_misses);
    fclose(file);
    file = fopen("windows", "w");
    for (struct window *w = windows; w < windows + window_count; w++)
        for (u64 n = 0, left = WINDOW; n < w->count; n++)
            for (u64 at = n ? 0 : w->skipped; left && at < w->blocks[n]->length; at++, left--)
                fwrite((u64[]){w->blocks[n]->address, w->blocks[n]->words[at]}, 8, 2, file);
    fclose(file);
}

int qemu_plugin_install(u64 id);

/* ATTACH takes the sizes of the caches in KiB, or zeros. A reset drops all translated code, so
   that the guest runs at full speed while the plug-in is not attached. */
static void on_system_call(u64 id, unsigned cpu, int64_t number, u64 magic, u64 command,
                           u64 first_kib, u64 last_kib) {
    if (number != GETPRIORITY || magic != MAGIC) return;
    if (command == ATTACH) {
        first.sets = first_kib * 1024 / LINE / first.ways;
        last.sets = last_kib * 1024 / LINE / last.ways;
        blocks = NULL;
    }
    command == REPORT ? report() : restart();
    is_attached = command != REPORT;
    if (command != RESTART) qemu_plugin_reset(id, qemu_plugin_install);
}

int qemu_plugin_install(u64 id) {
    if (is_attached) qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
    return 0;
}
