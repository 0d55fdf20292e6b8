# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What 'make install' and the packages all put on a host.

PATH+=:/usr/sbin:/sbin
TOP=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")

# Each file of install.d, and its place.
declare -A HOST_FILES=(
	[modprobe.conf]=/usr/lib/modprobe.d/ipoib-rs-takeover.conf
	[initramfs-hook]=/usr/share/initramfs-tools/hooks/ipoib-rs
	[dracut.conf]=/usr/lib/dracut/dracut.conf.d/50-ipoib-rs.conf
	[check-kernels]=/usr/libexec/ipoib-rs/check-kernels
	[postinst-hook]=/etc/kernel/postinst.d/zz-ipoib-rs
	[kernel-install-hook]=/usr/lib/kernel/install.d/99-ipoib-rs.install
)

# The directory that has ipoibctl, and the link to it and its man page.
TOOL=/usr/share/ipoib-rs
TOOL_FILES=(/usr/bin/ipoibctl /usr/share/man/man8/ipoibctl.8)

say() {
	echo "ipoib-rs: $*" >&2
}

die() {
	say "$@"
	exit 1
}

# Sets MODULES and VHCA, the value of CONFIG_INFINIBAND_VHCA, as SIMULATOR asks.
# shellcheck disable=SC2034
choose_modules() {
	local answer=${SIMULATOR:-no}
	case ${answer,,} in
	1 | y | yes | on | true) MODULES=(ib_ipoib_rs ib_vhca) VHCA=m ;;
	0 | n | no | off | false) MODULES=(ib_ipoib_rs) VHCA=n ;;
	*) die "SIMULATOR takes 1 or 0, not '$answer'" ;;
	esac
}

# copy_files DIRECTORY PATH...: copies these parts of the checkout, without any build's products.
copy_files() {
	mkdir -p "$1"
	tar -c -C "$TOP" --exclude-from=<(sed 's,^/,,; s,/$,,' "$TOP/.gitignore") "${@:2}" |
		tar -x -C "$1" --no-same-owner --no-same-permissions
}

# copy_sources DIRECTORY: copies what builds the modules.
copy_sources() {
	copy_files "$1" --exclude=fuzz COPYING Kbuild Makefile drivers rust scripts/{can-build,version} \
		scripts/install.d/{kernel.sh,refresh.sh,dkms-installed}
	sh "$TOP/scripts/version" >"$1/.version"
}

# install_host_files ROOT
install_host_files() {
	local name mode
	for name in "${!HOST_FILES[@]}"; do
		mode=755
		[[ $name != *.conf ]] || mode=644
		install -D -m $mode "$TOP/scripts/install.d/$name" "$1${HOST_FILES[$name]}"
	done
	rm -rf "${1:-}$TOOL"
	install -D -t "$1$TOOL" "$TOP/scripts/ipoibctl"
	for name in ipoibctl.d/ipoibctl{,/reload}; do
		install -D -m 644 -t "$1$TOOL/$name" "$TOP/scripts/$name"/*.py
	done
	install -m 644 -t "$1$TOOL" "$TOP/Documentation/netlink/specs/ipoib-rs.yaml"
	install -D -m 644 "$TOP/Documentation/ipoibctl.8" "$1${TOOL_FILES[1]}"
	mkdir -p "$1/usr/bin"
	ln -sf "..${TOOL#/usr}/ipoibctl" "$1${TOOL_FILES[0]}"
}

# For install and uninstall, which with DESTDIR only stage files.
check_host_is_ours_to_change() {
	local owner
	[[ -z ${DESTDIR:-} ]] || return 0
	((EUID == 0)) || die "only root can change the host's modules: use sudo"
	# A deb that was only removed still owns its file in /etc, and would not put it back.
	owner=$(dpkg-query --search "${HOST_FILES[@]}" 2>/dev/null | sed -n '1s/:.*//p') || true
	[[ -z $owner ]] || die "the package $owner owns these files: 'apt purge $owner' removes it"
	if owner=$(rpm --query --file "${HOST_FILES[modprobe.conf]}" 2>/dev/null); then
		die "the package $owner owns these files: 'dnf remove $owner' removes it"
	fi
}
