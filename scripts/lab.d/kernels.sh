# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Fetches and prepares the two kernels. Runs in the root. Each kernel K ends up
# with /lab/K/build, to build modules against, and /lab/K/boot, for guests.

SERIES=7.3
DEBUG_CONFIG=/src/scripts/kernel/debug.config

# The stock modules that a guest can load, with whatever they depend on.
STOCK_MODULES=(
	9p 9pnet_virtio ib_ipoib ib_umad ib_uverbs rdma_ucm rds_rdma veth dummy bonding vrf pktgen
	sch_netem overlay
)

# KASAN leaves these objects of the debug kernel alone: the other checkers, the
# stack unwinder, RCU's core and the code that maps a new program. Checking them
# would be most of a guest's time, and says nothing about a driver.
UNSANITIZED=(
	unwind_frame stacktrace dumpstack_64 dumpstack extable lockdep kmemleak debugobjects
	tree update trace_preemptirq maple_tree memory filemap rmap mmu_gather vma mmap
)

stock_packages() {
	echo linux-{binary-unsigned,modules,base,headers}-"$1"
}

# Prints, as NAME=VERSION, the newest set of packages that the archive has in full.
newest_complete_set() {
	local release version package wanted
	for release in $(apt-cache pkgnames "linux-modules-$SERIES" |
		sed -nE 's/^linux-modules-([0-9.]+\+deb[0-9]+-amd64)$/\1/p' | sort -rV); do
		for version in $(apt-cache madison "linux-modules-$release" | awk '{ print $3 }'); do
			wanted=()
			for package in $(stock_packages "$release") "linux-source-$SERIES"; do
				apt-cache madison "$package" | grep -F " $version " >/dev/null || continue 2
				wanted+=("$package=$version")
			done
			echo "${wanted[@]}"
			return
		done
	done
	die "Debian's backports have no complete set of packages for Linux $SERIES"
}

download_debs() {
	local packages
	with_apt_lock apt-get update --error-on=any
	packages=$(newest_complete_set)
	fresh_directory /lab/debs
	cd /lab/debs || return
	xargs apt-get download <<<"$packages"
}

# With today's dates, so that nothing built from an earlier source looks current.
unpack_source() {
	need_space 3
	fresh_directory /lab/linux
	dpkg-deb --fsys-tarfile /lab/debs/linux-source-*.deb |
		tar -xO "./usr/src/linux-source-$SERIES.tar.xz" | xz -dT0 |
		tar -x --touch --no-same-owner --strip-components=1 -C /lab/linux
}

unpack_stock() {
	local deb
	fresh_directory /lab/stock/image
	for deb in /lab/debs/*_amd64.deb; do
		dpkg-deb --extract "$deb" /lab/stock/image
	done
}

# Sets KBUILD to the make command for a kernel's build directory.
choose_kbuild() {
	KBUILD=(make -C /lab/linux "O=/lab/$1/build" "-j$(nproc)")
	case $1 in
	stock) KBUILD+=(CC=x86_64-linux-gnu-gcc-14 "KERNELRELEASE=$(ls /lab/stock/image/usr/lib/modules)") ;;
	debug) KBUILD+=(LLVM=1) ;;
	esac
}

# Debian's headers lack the Rust crates' metadata. The same source, options and
# compilers give the same crates, so modules built here load on Debian's image.
build_stock_metadata() {
	fresh_directory /lab/stock/build
	cp /lab/stock/image/usr/src/linux-headers-*/{.config,Module.symvers} /lab/stock/build
	"${KBUILD[@]}" olddefconfig modules_prepare
	[[ -f /lab/stock/build/rust/libkernel.rmeta ]] ||
		die "the root's Rust toolchain cannot build for this kernel"
}

# Guests get everything uncompressed: unpacking is slow under emulation.
collect_stock() {
	local modules=(/lab/stock/image/usr/lib/modules/*) boot=/lab/stock/boot
	local pending=("${STOCK_MODULES[@]}") name file
	fresh_directory $boot
	mkdir $boot/modules
	basename "${modules[0]}" >$boot/release
	/lab/linux/scripts/extract-vmlinux "${modules[0]}/vmlinuz.unsigned" >$boot/kernel
	cp "${modules[0]}"/modules.builtin{,.modinfo} $boot/modules
	while [[ ${#pending[@]} != 0 ]]; do
		name=${pending[0]//-/_}
		pending=("${pending[@]:1}")
		[[ ! -f $boot/modules/$name.ko ]] || continue
		file=$(find "${modules[0]}/kernel" -name "${name//_/[-_]}.ko.xz")
		[[ -n $file ]] || die "the stock kernel has no module $name"
		xz -dc "$file" >"$boot/modules/$name.ko"
		mapfile -t -O ${#pending[@]} pending < <(modinfo -F depends "$file" | tr , '\n' | grep .)
	done
}

debug_options() {
	grep -E '^(CONFIG_|# CONFIG_.* is not set)' $DEBUG_CONFIG
}

# configure_debug DIRECTORY. Kconfig silently drops an option whose dependencies are unmet.
configure_debug() {
	local wrong
	make -C /lab/linux "O=$1" LLVM=1 tinyconfig
	/lab/linux/scripts/kconfig/merge_config.sh -m -O "$1" "$1/.config" $DEBUG_CONFIG
	make -C /lab/linux "O=$1" LLVM=1 olddefconfig
	wrong=$(
		debug_options | grep '^CONFIG_' | grep -vxFf "$1/.config"
		debug_options | sed -n 's/^# \(.*\) is not set/^\1=/p' | grep -f - "$1/.config"
	) || true
	[[ -z $wrong ]] || die "these options of debug.config did not take:"$'\n'"$wrong"
}

# Keeps the build directory, so that a changed option or an interruption costs little.
build_debug() {
	local build=/lab/debug/build
	need_space 3
	mkdir -p $build /tmp/config
	cd /tmp/config || return
	configure_debug /tmp/config
	cmp -s .config $build/.config || cp .config $build/.config
	printf 'KASAN_SANITIZE_%s.o=n\n' "${UNSANITIZED[@]}" | xargs "${KBUILD[@]}" bzImage modules
}

collect_debug() {
	local build=/lab/debug/build boot=/lab/debug/boot
	fresh_directory $boot
	mkdir $boot/modules
	cp $build/include/config/kernel.release $boot/release
	cp $build/arch/x86/boot/bzImage $boot/kernel
	cp $build/modules.builtin{,.modinfo} $boot/modules
	sed "s|^|$build/|; s|\.o$|.ko|" $build/modules.order | xargs cp -t $boot/modules
}

download_kernel() {
	step debs $SERIES "downloading Debian's Linux $SERIES" download_debs
}

prepare_kernel() {
	local source key
	source=$(basename /lab/debs/linux-source-*.deb)
	step source "$source" "unpacking the kernel's source" unpack_source
	case $1 in
	stock)
		step stock-image "$source" "unpacking the stock kernel" unpack_stock
		choose_kbuild stock
		step stock-kernel "$source" "building the stock kernel's Rust metadata (3 minutes)" \
			build_stock_metadata
		step stock-guest "$source ${STOCK_MODULES[*]}" "collecting the stock kernel's modules" \
			collect_stock
		;;
	debug)
		key="$source $({ debug_options; echo "${UNSANITIZED[@]}"; } | digest)"
		choose_kbuild debug
		step debug-kernel "$key" "building the debug kernel (15 minutes on two cores)" build_debug
		step debug-guest "$key" "collecting the debug kernel's modules" collect_debug
		;;
	esac
}
