/* Runs the self-test and one episode on a bare Cortex-M4, and prints names and numbers through semihosting. */
#include <math.h>
#include <stdint.h>

#include "episode.h"
#include "policy.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define SYST_CSR REGISTER(0xE000E010)
#define SYST_RVR REGISTER(0xE000E014)
#define SYST_CVR REGISTER(0xE000E018)
#define N_STEPS (sizeof observations / sizeof observations[0])
#define PAINT 0xC5C5C5C5u
enum { WRITE_TEXT = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023, PAINTED_WORDS = 65536 };

static void host(int call, uintptr_t argument) {
    register int r0 __asm__("r0") = call;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(const char *name, uint32_t number) {
    char text[] = " 0000000000\n";
    for (int at = 10; at > 0; --at, number /= 10) text[at] = (char)('0' + number % 10);
    host(WRITE_TEXT, (uintptr_t)name);
    host(WRITE_TEXT, (uintptr_t)text);
}

static uint32_t ticks_since(uint32_t start) { return (start - SYST_CVR) & 0xFFFFFF; }

__attribute__((noinline)) static void measure(void) {
    static float state[POLICY_STATE_SIZE], taken[N_STEPS];
    print("self_test", (uint32_t)policy_self_test());

    /* Under -icount the timer counts instructions. A loop of a known length gives the rate. */
    uint32_t turns = 1000000, start = SYST_CVR;
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(turns) : : "cc");
    print("ticks_for_two_million", ticks_since(start));

    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int depth = 1; depth <= PAINTED_WORDS; ++depth) top[-depth] = PAINT;
    int refused = 0, depth = PAINTED_WORDS;
    start = SYST_CVR;
    for (unsigned step = 0; step < N_STEPS; ++step) refused |= policy_act(observations[step], &taken[step], state);
    const uint32_t ticks = ticks_since(start);
    while (top[-depth] == PAINT) --depth;

    float gap = 0;
    for (unsigned step = 0; step < N_STEPS; ++step) gap = fmaxf(gap, fabsf(taken[step] - actions[step]));
    print("refused", (uint32_t)refused);
    print("ticks", ticks);
    print("stack", 4 * (uint32_t)depth);
    print("gap_in_millionths", (uint32_t)ceilf(fminf(gap, 1000) * 1e6f));
}

static void reset(void) {
    CPACR |= 0xFu << 20; /* Turns the FPU on. */
    __asm__ volatile("dsb\n isb");
    SYST_RVR = 0xFFFFFF;
    SYST_CSR = 5;
    measure();
    host(EXIT, FINISHED);
}

static void fault(void) { host(EXIT, FAILED); }

extern void stack_top(void);
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {stack_top, reset, fault, fault};
