// SPDX-License-Identifier: GPL-2.0

#include <linux/dcache.h>
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_file.h>

struct rs_debugfs_source {
	int (*show)(struct seq_file *file, void *unused);
};

static int rs_debugfs_open(struct inode *inode, struct file *file)
{
	struct rs_debugfs_source *source = inode->i_private;

	return single_open(file, source->show, source);
}

static const struct file_operations rs_debugfs_fops = {
	.owner = THIS_MODULE,
	.open = rs_debugfs_open,
	.read = seq_read,
	.llseek = seq_lseek,
	.release = single_release,
};

struct dentry *rs_helper_debugfs_make_text(const char *name, struct dentry *parent,
					   const struct rs_debugfs_source *source)
{
	return debugfs_create_file(name, 0400, parent, (void *)source, &rs_debugfs_fops);
}

struct dentry *rs_helper_debugfs_make_dir(const char *name, struct dentry *parent)
{
	return debugfs_create_dir(name, parent);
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

void rs_helper_debugfs_remove_tree(struct dentry *dentry)
{
	debugfs_remove(dentry);
}

void *rs_helper_seq_private(const struct seq_file *file)
{
	return file->private;
}
