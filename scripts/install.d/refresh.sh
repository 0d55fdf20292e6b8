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

# Call this before the running kernel's module is replaced. "ipoibctl reload" goes back to the copy if
# the new module does not load.
keep_loaded_module() {
	[ -d /sys/module/ib_ipoib_rs ] || return 0
	[ "$(cat /sys/module/ib_ipoib_rs/version 2>/dev/null)" != "$(modinfo -F version ib_ipoib_rs 2>/dev/null)" ] ||
		install -D -m 644 -t /run/ipoib-rs/loaded "$(modinfo -F filename ib_ipoib_rs)" || true
}
