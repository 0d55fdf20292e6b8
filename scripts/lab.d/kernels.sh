# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Fetches Linux's source, and builds the kernels that Debian does not have. Runs in the root. Each
# kernel K ends up with /lab/K/build, to build modules against, and /lab/K/boot, for guests.

SERIES=7.3
DEBUG_CONFIG=/src/scripts/kernel/debug.config

# KASAN leaves these objects of the debug kernel alone: the other checkers, the
# stack unwinder, RCU's core and the code that maps a new program. Checking them
# would be most of a guest's time, and says nothing about a driver.
UNSANITIZED=(
	unwind_frame stacktrace dumpstack_64 dumpstack extable lockdep kmemleak debugobjects
	tree update trace_preemptirq maple_tree memory filemap rmap mmu_gather vma mmap
)

# download_source SERIES DIRECTORY
download_source() {
	open_archive trixie-backports amd64
	fresh_directory "$2"
	cd "$2" || return
	apt-get "${APT[@]}" download "linux-source-$1"
}

# unpack_source DEB DIRECTORY, with today's dates, so that nothing built earlier looks current.
unpack_source() {
	need_space 3
	fresh_directory "$2"
	dpkg-deb --fsys-tarfile "$1" | tar -xO --wildcards './usr/src/linux-source-*.tar.xz' | xz -dT0 |
		tar -x --touch --no-same-owner --strip-components=1 -C "$2"
}

# Sets KBUILD to the make command for a kernel's build directory.
choose_kbuild() {
	case $1 in
	debug) KBUILD=(make -C /lab/linux LLVM=1) ;;
	debug-6.12) KBUILD=(make -C "/lab/$1/linux" LLVM=1) ;;
	64k) KBUILD=(make -C /lab/linux LLVM=1 ARCH=arm64) ;;
	esac
	KBUILD+=("O=/lab/$1/build" "-j$(nproc)")
}

# kernel_options KERNEL: prints what it has on top of tinyconfig.
kernel_options() {
	case $1 in
	debug) cat $DEBUG_CONFIG ;;
	# The modules carry the private runtime there, which has neither CFI nor KUnit.
	debug-6.12) grep -vE 'CONFIG_(RUST|CFI|KUNIT)' $DEBUG_CONFIG ;;
	64k) cat /src/scripts/kernel/64k.config ;;
	esac | grep -E '^(CONFIG_|# CONFIG_.* is not set)'
}

# configure KERNEL. Kconfig silently drops an option whose dependencies are unmet.
configure() {
	local build=/lab/$1/build wrong
	mkdir -p "$build" /tmp/config
	cd /tmp/config || return
	kernel_options "$1" >wanted
	"${KBUILD[@]}" O=/tmp/config tinyconfig
	/lab/linux/scripts/kconfig/merge_config.sh -m .config wanted
	"${KBUILD[@]}" O=/tmp/config olddefconfig
	wrong=$(
		grep '^CONFIG_' wanted | grep -vxFf .config
		sed -n 's/^# \(.*\) is not set/^\1=/p' wanted | grep -f - .config
	) || true
	[[ -z $wrong ]] || die "these options did not take:"$'\n'"$wrong"
	cmp -s .config "$build/.config" || cp .config "$build/.config"
}

# Keeps the build directory, so that a changed option or an interruption costs little.
build_debug() {
	need_space 3
	configure "$1"
	printf 'KASAN_SANITIZE_%s.o=n\n' "${UNSANITIZED[@]}" | xargs "${KBUILD[@]}" bzImage modules
}

# Enough to build modules against.
build_headers() {
	configure "$1"
	"${KBUILD[@]}" vmlinux modules
}

collect_debug() {
	local build=/lab/$1/build boot=/lab/$1/boot
	fresh_directory "$boot"
	mkdir "$boot/modules"
	cp "$build/include/config/kernel.release" "$boot/release"
	cp "$build/arch/x86/boot/bzImage" "$boot/kernel"
	cp "$build"/modules.builtin{,.modinfo} "$boot/modules"
	sed "s|^|$build/|; s|\.o$|.ko|" "$build/modules.order" | xargs cp -t "$boot/modules"
}

download_kernel() {
	step debs $SERIES "downloading the source of Linux $SERIES" download_source $SERIES /lab/debs
	if [[ -v DEBIAN_KERNELS[$1] ]]; then
		step "$1-debs" "${DEBIAN_KERNELS[$1]}" "downloading Debian's kernel $1" download_debian_kernel "$1"
	elif [[ $1 == debug-6.12 ]]; then
		step "$1-debs" 6.12 "downloading the source of Linux 6.12" download_source 6.12 "/lab/$1/debs"
	fi
}

prepare_kernel() {
	local deb=(/lab/debs/linux-source-*.deb) key
	step source "${deb##*/}" "unpacking the source of Linux $SERIES" unpack_source "${deb[0]}" /lab/linux
	if [[ -v DEBIAN_KERNELS[$1] ]]; then
		prepare_debian_kernel "$1"
		return
	elif [[ $1 == debug-6.12 ]]; then
		deb=("/lab/$1/debs"/*.deb)
		step "$1-source" "${deb##*/}" "unpacking the source of Linux 6.12" \
			unpack_source "${deb[0]}" "/lab/$1/linux"
	fi
	key="${deb##*/} $({ kernel_options "$1"; echo "${UNSANITIZED[@]}"; } | digest)"
	choose_kbuild "$1"
	if [[ $1 == 64k ]]; then
		step "$1-kernel" "$key" "building a small kernel for arm64 with 64 KiB pages" build_headers "$1"
	else
		step "$1-kernel" "$key" "building the kernel $1 (15 minutes on two cores)" build_debug "$1"
		step "$1-guest" "$key" "collecting its modules" collect_debug "$1"
	fi
}
