# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=sh
#
# The packages' scripts carry a copy of this, as they also run when the files are gone.

# refresh_kernel RELEASE: updates its module index, and its initramfs if it has one yet.
refresh_kernel() {
	[ -f "/lib/modules/$1/modules.order" ] || return 0
	depmod -a "$1" || return
	if [ -f "/boot/initrd.img-$1" ] && command -v update-initramfs >/dev/null; then
		update-initramfs -u -k "$1"
	elif command -v dracut >/dev/null; then
		for image in "/boot/initrd.img-$1" "/boot/initramfs-$1.img"; do
			[ ! -f "$image" ] || dracut --force "$image" "$1" || return
		done
	fi
}
