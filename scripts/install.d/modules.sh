# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Builds, signs and places the modules for one kernel, for 'make install' and the binary packages.

# shellcheck source=kernel.sh
source "$(dirname "${BASH_SOURCE[0]}")/kernel.sh"

DKMS_KEY=/var/lib/dkms/mok

# Sets SIGN to the command that signs a module, or to none.
choose_signing() {
	local key=${SIGN_KEY:-} certificate=${SIGN_CERT:-} hash
	SIGN=()
	hash=$(kernel_option "$kdir" MODULE_SIG_HASH)
	if [[ -z $key$certificate ]]; then
		[[ -n $hash && -r $DKMS_KEY.key && -r $DKMS_KEY.pub && -x $kdir/scripts/sign-file ]] || return 0
		key=$DKMS_KEY.key certificate=$DKMS_KEY.pub
	fi
	[[ $key == pkcs11:* || -r $key ]] || die "cannot read the key SIGN_KEY='$key'"
	[[ -r $certificate ]] || die "cannot read the certificate SIGN_CERT='$certificate'"
	[[ -n $hash && -x $kdir/scripts/sign-file ]] || die "Linux $release has no means to sign a module"
	SIGN=("$kdir/scripts/sign-file" "$hash" "$key" "$certificate")
}

# choose_kernel KDIR: sets kdir and release, and refuses before the build what would fail after it.
choose_kernel() {
	local reason
	kdir=$(realpath -ms "$1")
	reason=$(install_obstacle "$kdir")
	[[ -z $reason ]] || die "cannot install for $kdir: $reason"
	release=$(kernel_release "$kdir")
	[[ $release =~ ^[0-9][A-Za-z0-9._+~-]*$ ]] || die "cannot install for $kdir: its release is '$release'"
	strip=$(command -v strip || command -v llvm-strip) ||
		die "cannot install without strip. On Debian: apt install binutils"
	choose_signing
}

# build_modules DIRECTORY
build_modules() {
	# Kbuild runs in another directory.
	[[ -z ${LINUX_SRC:-} ]] || LINUX_SRC=$(realpath -ms "$LINUX_SRC")
	[[ -z ${OFA_DIR:-} ]] || OFA_DIR=$(realpath -ms "$OFA_DIR")
	env -u MAKEFLAGS make --no-print-directory -C "$1" "-j$(nproc)" KDIR="$kdir" \
		CONFIG_INFINIBAND_VHCA="$VHCA" modules || die "the build failed, and nothing is installed"
}

# finish_modules FROM TO: makes stripped and signed copies.
finish_modules() {
	local module
	mkdir -p "$2"
	for module in "${MODULES[@]}"; do
		"$strip" --strip-debug -o "$2/$module.ko" "$1/$module.ko"
		[[ ${#SIGN[@]} == 0 ]] || "${SIGN[@]}" "$2/$module.ko" ||
			die "signing failed, and nothing is installed"
	done
}

describe_modules() {
	if [[ ${#SIGN[@]} == 0 ]]; then
		echo "for Linux $release, unsigned: Secure Boot would refuse it"
	else
		echo "for Linux $release, signed with ${SIGN[3]}"
	fi
}
