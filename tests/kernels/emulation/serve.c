/* Runs the kernels for ../test_emulation.py, in a process that may be of another architecture.
 *
 * A request is the routine's number, its second argument, a `Call`, and the arrays that it points to, of which y is
 * the last. The answer is the status and y. Each array ends at a page that cannot be touched, so a stray access ends
 * the process. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"

int structured_linear(const Call *), decode_rows(const Call *), decode_codes(const Call *);
int apply_butterfly(const Call *, int transposed);
static int (*const ROUTINES[])(const Call *) = {structured_linear, decode_rows, decode_codes};

static int64_t next_number(void) {
    int64_t number;
    if (fread(&number, sizeof(number), 1, stdin) != 1) exit(0);
    return number;
}

int main(void) {
    for (int64_t page = sysconf(_SC_PAGESIZE);;) {
        int64_t routine = next_number(), extra = next_number(), size = 0, fields[sizeof(Call) / 8];
        for (size_t i = 0; i < sizeof(Call) / 8; i++) fields[i] = next_number();
        char *array = NULL;
        for (int64_t arrays = next_number(); arrays > 0; arrays--) {
            int64_t address = next_number();
            size = next_number();
            char *pages = mmap(NULL, ROUND_UP(size, page) + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            mprotect(pages, ROUND_UP(size, page), PROT_READ | PROT_WRITE);
            array = pages + ROUND_UP(size, page) - size;
            if (fread(array, 1, size, stdin) != (size_t)size) return 1;
            for (size_t i = 0; address && i < sizeof(Call) / 8; i++)
                if (fields[i] == address) fields[i] = (intptr_t)array;
        }
        Call call;
        memcpy(&call, fields, sizeof(call));
        putchar(routine < 3 ? ROUTINES[routine](&call) : apply_butterfly(&call, extra));
        fwrite(array, 1, size, stdout);
        fflush(stdout);
    }
}
