/* SPDX-License-Identifier: GPL-2.0 */
/*
 * How load.c tells the profiler what to count: a long no-op, nopl N(%rax),
 * with a number in it that no compiler would put there.
 */

#define MARK_OPCODE "\x0f\x1f\x80"
#define MARK_START 0x1b0b5701
#define MARK_STOP 0x1b0b5702

#define MARK(number) asm volatile("nopl %c0(%%rax)" : : "i"(number) : "memory")
