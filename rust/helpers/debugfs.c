// SPDX-License-Identifier: GPL-2.0
/* Without CONFIG_DEBUG_FS, all that these call is inline. */

#include <linux/dcache.h>
#include <linux/debugfs.h>

struct dentry *rs_helper_debugfs_make_dir(const char *name, struct dentry *parent)
{
	return debugfs_create_dir(name, parent);
}

struct dentry *rs_helper_debugfs_make_file(const char *name, umode_t mode, struct dentry *parent,
					   void *data, const struct file_operations *fops)
{
	return debugfs_create_file(name, mode, parent, data, fops);
}

bool rs_helper_debugfs_has_entry(const char *name, struct dentry *parent)
{
	struct dentry *found = debugfs_lookup(name, parent);

	if (IS_ERR_OR_NULL(found))
		return false;
	dput(found);
	return true;
}

int rs_helper_debugfs_set_name(struct dentry *dentry, const char *name)
{
	return debugfs_change_name(dentry, "%s", name);
}

void rs_helper_debugfs_remove_entry(struct dentry *dentry)
{
	debugfs_remove(dentry);
}
