// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>

const char *rs_helper_this_module_version(void)
{
	return THIS_MODULE->version;
}
