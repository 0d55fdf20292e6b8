// SPDX-License-Identifier: GPL-2.0
/*
 * A QEMU plugin for one virtual CPU. Counts the instructions of each block of
 * guest code between load.c's marks, and writes "ADDRESS COUNT" lines at exit.
 * Unlike sampling in the guest, it sees code that runs with interrupts off.
 */

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "marks.h"

/* Debian does not ship qemu-plugin.h. This is what we use of version 7 of its interface. */
int qemu_plugin_version = 7;
#define NO_REGISTERS 0
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*call)(void *, void *), void *data);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*call)(void *), void *data);
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*call)(unsigned int, void *), int flags,
					  void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(void *insn, void (*call)(unsigned int, void *),
					    int flags, void *data);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);
size_t qemu_plugin_insn_data(const void *insn, void *bytes, size_t length);

struct block {
	uint64_t address, instructions, runs;
	struct block *next;
};

static struct block *blocks;
static bool counting;

static void block_runs(unsigned int cpu, void *block)
{
	((struct block *)block)->runs += counting;
}

static void mark_runs(unsigned int cpu, void *number)
{
	counting = (uintptr_t)number == MARK_START;
}

static void watch_if_mark(void *insn)
{
	const size_t opcode = strlen(MARK_OPCODE);
	uint8_t bytes[16];
	uint32_t number;

	if (qemu_plugin_insn_data(insn, bytes, sizeof(bytes)) != opcode + sizeof(number) ||
	    memcmp(bytes, MARK_OPCODE, opcode))
		return;
	memcpy(&number, bytes + opcode, sizeof(number));
	if (number == MARK_START || number == MARK_STOP)
		qemu_plugin_register_vcpu_insn_exec_cb(insn, mark_runs, NO_REGISTERS,
						       (void *)(uintptr_t)number);
}

static void block_translated(void *tb, void *unused)
{
	struct block *block = malloc(sizeof(*block));

	if (!block)
		abort();
	*block = (struct block){ qemu_plugin_tb_vaddr(tb), qemu_plugin_tb_n_insns(tb), 0, blocks };
	blocks = block;
	qemu_plugin_register_vcpu_tb_exec_cb(tb, block_runs, NO_REGISTERS, block);
	for (size_t index = 0; index < block->instructions; index++)
		watch_if_mark(qemu_plugin_tb_get_insn(tb, index));
}

static void write_counts(void *file)
{
	for (struct block *block = blocks; block; block = block->next)
		if (block->runs)
			fprintf(file, "%lx %lu\n", block->address, block->runs * block->instructions);
	fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	FILE *file = fopen("/out/blocks", "w");

	if (!file)
		return -1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, block_translated, NULL);
	qemu_plugin_register_atexit_cb(id, write_counts, file);
	return 0;
}
