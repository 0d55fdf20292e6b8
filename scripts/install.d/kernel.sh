# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=sh
#
# Tells whether the modules can be built for a kernel, and changes nothing.
# KDIR is a kernel's build directory.

# kernel_option KDIR NAME
kernel_option() {
	sed -n "s/^CONFIG_$2=//p" "$1/include/config/auto.conf" | tr -d '"'
}

# Debian's headers for 6.1 have another name in include/config/kernel.release than "uname -r" gives.
kernel_release() {
	sed -n 's/^#define UTS_RELEASE "\(.*\)"$/\1/p' "$1/include/generated/utsrelease.h"
}

# Each of the *_obstacle functions prints what is in the way, or nothing.
kernel_obstacle() {
	if [ ! -f "$1/include/config/auto.conf" ]; then
		case $1 in
		*/lib/modules/*/build)
			echo "there is no configured kernel there." \
				"On Debian: apt install linux-headers-$(basename "$(dirname "$1")")"
			;;
		*) echo "there is no configured kernel there" ;;
		esac
	elif [ -z "$(kernel_option "$1" INFINIBAND)" ]; then
		echo "it was built without CONFIG_INFINIBAND"
	elif [ ! -f "$1/rust/libkernel.rmeta" ]; then
		runtime_obstacle "$1"
	fi
}

# The private runtime cannot be built to match these kernels.
runtime_obstacle() {
	unmatched=$(sed -En 's/^CONFIG_(GCC_PLUGIN_)?(RANDSTRUCT|CFI|CFI_CLANG|KMSAN|KASAN_SW_TAGS|CPU_BIG_ENDIAN)=y$/\2/p' \
		"$1/include/config/auto.conf" | sort -u | xargs)
	[ -n "$(kernel_option "$1" X86_64)$(kernel_option "$1" ARM64)" ] ||
		unmatched="an architecture other than x86-64 and arm64"
	[ -z "$unmatched" ] || echo "the module cannot match this kernel, which has $unmatched." \
		'See "Kernels that are refused" in Documentation/kernels.md'
}

# need COMMAND PACKAGE
need() {
	command -v "$1" >/dev/null || missing="$missing $2"
}

has_core_source() {
	library=${RUST_LIB_SRC:-$("${RUSTC:-rustc}" --print sysroot 2>/dev/null)/lib/rustlib/src/rust/library}
	[ -f "$library/core/src/lib.rs" ]
}

tools_obstacle() {
	missing=
	need make make
	need "${RUSTC:-rustc}" rustc
	need "${BINDGEN:-bindgen}" bindgen
	# Kbuild edits bindgen's output line by line.
	need rustfmt rustfmt
	[ -f "$1/rust/libkernel.rmeta" ] || has_core_source || missing="$missing rust-src"
	[ -z "$missing" ] || echo "this host lacks what the build needs. On Debian: apt install$missing"
}

# is_new_enough COMMAND VARIABLE LEAST
is_new_enough() {
	version=$("$1" --version | cut -d' ' -f2)
	printf '%s\n' "$3" "$version" | sort -C -V && return
	echo "${1##*/} $version is older than $3. Install a newer one, and name it with $2="
	return 1
}

compiler_obstacle() {
	is_new_enough "${RUSTC:-rustc}" RUSTC 1.85 && is_new_enough "${BINDGEN:-bindgen}" BINDGEN 0.71
}

obstacle() {
	for check in kernel_obstacle tools_obstacle compiler_obstacle; do
		$check "$1" | grep . && break
	done
	return 0
}

# As obstacle, for making the module the host's IPoIB driver.
install_obstacle() {
	if ! obstacle "$1" | grep . && [ "$(kernel_option "$1" INFINIBAND_IPOIB)" = y ]; then
		echo "it has the in-tree driver built in, so no module can take its place"
	fi
}
