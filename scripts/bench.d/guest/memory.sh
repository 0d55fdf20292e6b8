# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Weighs the kernel.

# Prints the bytes that the kernel uses, without those of programs, files and their names. Slabs
# count by the object, since a few half-empty ones would outweigh 25 peers.
kernel_bytes() {
	local cache
	# For what is freed by a timer, or after a grace period.
	sleep 3
	for cache in /sys/kernel/slab/*; do
		[[ -L $cache ]] || echo 1 >"$cache/shrink"
	done
	echo 1 >/proc/sys/vm/stat_refresh
	awk '
		FILENAME ~ /zoneinfo/ && $1 == "managed" { pages += $2 }
		FILENAME ~ /zoneinfo/ && /^ +(pages free|count:) / { pages -= $NF }
		FILENAME ~ /vmstat/ && /^nr_(file_pages|anon_pages|page_table_pages|slab_.*) / { pages -= $2 }
		FILENAME ~ /slabinfo/ && FNR > 2 && $1 !~ /^dentry$|inode_cache$/ { bytes += $2 * $4 }
		END { printf "%.0f\n", pages * 4096 + bytes }
	' /proc/{zoneinfo,vmstat,slabinfo}
}
