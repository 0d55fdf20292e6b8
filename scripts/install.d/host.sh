# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What 'make install' and the package both put on a host.

PATH+=:/usr/sbin:/sbin
TOP=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
export PACKAGE=ipoib-rs-dkms

# Each file of install.d, and its place.
declare -A HOST_FILES=(
	[modprobe.conf]=/usr/lib/modprobe.d/ipoib-rs-takeover.conf
	[initramfs-hook]=/usr/share/initramfs-tools/hooks/ipoib-rs
	[dracut.conf]=/usr/lib/dracut/dracut.conf.d/50-ipoib-rs.conf
)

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

# copy_sources DIRECTORY: copies what builds the modules, without any build's products.
copy_sources() {
	mkdir -p "$1"
	tar -c -C "$TOP" --exclude-from=<(sed 's,/$,,' "$TOP/.gitignore") --exclude=fuzz --exclude=deb \
		COPYING Kbuild Makefile drivers rust scripts/{can-build,rust-metadata,install.d} |
		tar -x -C "$1" --no-same-owner
}

# install_host_files ROOT
install_host_files() {
	local name mode
	for name in "${!HOST_FILES[@]}"; do
		mode=644
		[[ $name != initramfs-hook ]] || mode=755
		install -D -m $mode "$TOP/scripts/install.d/$name" "$1${HOST_FILES[$name]}"
	done
}

# For install and uninstall, which with DESTDIR only stage files.
check_host_is_ours_to_change() {
	[[ -z ${DESTDIR:-} ]] || return 0
	((EUID == 0)) || die "only root can change the host's modules: use sudo"
	[[ -z $(installed_version $PACKAGE) ]] ||
		die "the package $PACKAGE is installed and owns these files: 'apt remove $PACKAGE' removes it"
}
