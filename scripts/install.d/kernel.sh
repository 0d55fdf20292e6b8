# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=sh
#
# Tells whether the modules can be built for a kernel, and changes nothing.
# KDIR is a kernel's build directory. The package's preinst carries a copy of this.

SERIES=7.3
SOURCE_PACKAGE=linux-source-$SERIES
SYSTEM_CACHE=/var/cache/ipoib-rs

# kernel_option KDIR NAME
kernel_option() {
	sed -n "s/^CONFIG_$2=//p" "$1/include/config/auto.conf" | tr -d '"'
}

kernel_release() {
	cat "$1/include/config/kernel.release" 2>/dev/null
}

# Prints the version of the Debian package that KDIR came from, if it did.
debian_version() {
	sed -n 's/^#define LINUX_PACKAGE_ID " Debian \(.*\)"$/\1/p' "$1/include/generated/package.h" 2>/dev/null
}

# installed_version PACKAGE. One that apt has only unpacked so far counts.
installed_version() {
	dpkg-query -Wf '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null |
		awk '$1 != "not-installed" && $1 != "config-files" { print $2 }'
}

# Prints where this user keeps KDIR's rebuilt metadata.
metadata_directory() {
	if [ -n "${IPOIB_METADATA_CACHE:-}" ]; then
		echo "$(realpath -m "$IPOIB_METADATA_CACHE")/$(kernel_release "$1")"
	elif [ "$(id -u)" = 0 ]; then
		echo "$SYSTEM_CACHE/$(kernel_release "$1")"
	else
		echo "${XDG_CACHE_HOME:-$HOME/.cache}/ipoib-rs/metadata/$(kernel_release "$1")"
	fi
}

# Debian can replace a kernel and keep its name.
metadata_key() {
	{
		realpath "$1"
		cat "$1/include/generated/package.h" "$1/include/config/auto.conf" "$1/Module.symvers"
	} 2>/dev/null | sha256sum
}

# Prints a build directory for KDIR's kernel that has the Rust metadata, or fails.
find_metadata() {
	if [ -f "$1/rust/libkernel.rmeta" ]; then
		echo "$1"
		return
	fi
	for directory in "$(metadata_directory "$1")" "${IPOIB_METADATA_CACHE:-$SYSTEM_CACHE}/$(kernel_release "$1")"; do
		if [ "$(cat "$directory/key" 2>/dev/null)" = "$(metadata_key "$1")" ]; then
			echo "$directory"
			return
		fi
	done
	return 1
}

# Each of the *_obstacle functions prints what is in the way, or nothing.
kernel_obstacle() {
	release=$(kernel_release "$1")
	if [ ! -f "$1/include/config/auto.conf" ]; then
		case $1 in
		*/lib/modules/"$SERIES"[!0-9]*/build)
			release=$(basename "$(dirname "$1")")
			echo "there is no configured kernel there. On Debian: apt install linux-headers-$release"
			;;
		*) echo "there is no configured kernel there, and this driver needs Linux $SERIES" ;;
		esac
	elif [ "${release%%[!0-9.]*}" != $SERIES ] && [ "${release#"$SERIES".}" = "$release" ]; then
		echo "it is Linux ${release:-of an unknown version}, and this driver is for $SERIES"
	elif [ -z "$(kernel_option "$1" RUST)" ]; then
		echo "it was built without CONFIG_RUST"
	elif [ -z "$(kernel_option "$1" INFINIBAND)" ]; then
		echo "it was built without CONFIG_INFINIBAND"
	elif [ ! -f "$1/rust/libkernel.rmeta" ] && [ -z "$(debian_version "$1")" ]; then
		echo "it lacks the Rust metadata (rust/*.rmeta), which 'make modules_prepare' builds in the kernel's source"
	fi
}

compiler_obstacle() {
	command -v "${RUSTC:-rustc}" >/dev/null || return 0
	wanted=$(kernel_option "$1" RUSTC_VERSION_TEXT)
	found=$("${RUSTC:-rustc}" --version 2>&1 | head -n 1)
	[ "$found" = "$wanted" ] ||
		echo "it needs the compiler that built it, $wanted, and $(command -v "${RUSTC:-rustc}") is $found." \
			"Install that one, or name it with RUSTC="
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
	if ! find_metadata "$1" >/dev/null; then
		need gcc gcc
		need bc bc
		need xz xz-utils
		has_core_source || missing="$missing rust-src"
		[ "$(installed_version $SOURCE_PACKAGE)" = "$(debian_version "$1")" ] ||
			missing="$missing $SOURCE_PACKAGE=$(debian_version "$1")"
	fi
	[ -z "$missing" ] || echo "this host lacks what the build needs. On Debian: apt install$missing"
}

obstacle() {
	for check in kernel_obstacle compiler_obstacle tools_obstacle; do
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
