// SPDX-License-Identifier: GPL-2.0
/* This is a file of its own, so that a new version compiles nothing else. */

#include <linux/module.h>

MODULE_VERSION(IPOIB_RS_VERSION);
