/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Formats a core::fmt::Arguments for the log. The kernel's %pA cannot do that: it is missing without
 * CONFIG_RUST, and with it expects the layout of another compiler's core.
 */

#include <linux/slab.h>

#define RS_SHORT_TEXT 256

/* Returns @line, or for a longer text a new allocation. */
char *rs_format(char line[RS_SHORT_TEXT], const void *arguments);

#define WITH_TEXT(text, arguments, use)					\
	do {								\
		char __line[RS_SHORT_TEXT];				\
		char *text = rs_format(__line, arguments);		\
									\
		use;							\
		if (text != __line)					\
			kfree(text);					\
	} while (0)
