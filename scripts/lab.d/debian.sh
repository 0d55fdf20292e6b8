# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Fetches and unpacks Debian's own kernels. Runs in the root. Each kernel K ends up with
# /lab/K/headers, to build modules against, and /lab/K/boot, for guests.

# Each kernel's suite, series and flavour.
declare -A DEBIAN_KERNELS=(
	[stock]="trixie-backports 7.3 amd64"
	[7.2]="trixie-backports 7.2 amd64"
	[6.12]="trixie 6.12 amd64"
	[6.1]="bookworm 6.1 amd64"
	[6.12-arm64]="trixie 6.12 arm64-16k"
)

# The modules that a guest can load, with whatever they depend on, unless they are built in.
GUEST_MODULES=(
	virtio_pci virtio_console 9p 9pnet_virtio ib_ipoib ib_umad ib_uverbs rdma_ucm rds_rdma veth dummy
	mlx5_ib mlx4_ib bonding vrf vxlan geneve ip_gre ip6_gre pktgen overlay configfs
	sch_netem sch_prio sch_mqprio
)

# open_archive SUITE ARCHITECTURE: sets APT to the options for package lists of their own.
open_archive() {
	local state=/tmp/archive
	fresh_directory $state/lists/partial
	sed "s/trixie/${1%-backports}/" /etc/apt/sources.list >$state/sources.list
	[[ $1 != *-backports ]] || cat /etc/apt/sources.list.d/backports.list >>$state/sources.list
	APT=(-o{Dir::Etc::SourceList=$state/sources.list,Dir::Etc::SourceParts=-,Dir::Cache=$state}
		-o{Dir::State::Lists=$state/lists,Dir::State::status=/dev/null} "-oAPT::Architectures=amd64,$2")
	apt-get "${APT[@]}" update --error-on=any >&2
}

is_in_archive() {
	[[ -n $(apt-cache "${APT[@]}" madison "$1" 2>/dev/null) ]]
}

# kernel_packages SERIES FLAVOUR: prints those of the newest release that the archive has in full.
kernel_packages() {
	local architecture=${2%-*} release package wanted
	for release in $(apt-cache "${APT[@]}" pkgnames "linux-headers-$1." |
		sed -n "s/^linux-headers-\(.*\)-common$/\1/p" | sort -rV); do
		wanted=("linux-headers-$release-"{common,"$2:$architecture"})
		if is_in_archive "linux-modules-$release-$2:$architecture"; then
			wanted+=(linux-{binary-unsigned,modules,base}"-$release-$2:$architecture")
		else
			wanted+=("linux-image-$release-$2-unsigned:$architecture")
		fi
		# Kbuild's programs run on the host, whatever the kernel's architecture.
		is_in_archive "linux-kbuild-$release" && wanted+=("linux-kbuild-$release") || wanted+=("linux-kbuild-$1")
		for package in "${wanted[@]}"; do
			is_in_archive "$package" || continue 2
		done
		echo "${wanted[@]}"
		return
	done
	die "Debian's archive has no complete set of packages for Linux $1 on $2"
}

# download_debian_kernel KERNEL
download_debian_kernel() {
	local suite series flavour packages
	read -r suite series flavour <<<"${DEBIAN_KERNELS[$1]}"
	open_archive "$suite" "${flavour%-*}"
	packages=$(kernel_packages "$series" "$flavour")
	fresh_directory "/lab/$1/debs"
	cd "/lab/$1/debs" || return
	xargs apt-get "${APT[@]}" download <<<"$packages"
}

# The packages are unpacked and not installed, so that their hooks do not run.
unpack_debian_kernel() {
	local files=/lab/$1/files deb headers
	need_space 2
	fresh_directory "$files/usr/lib"
	ln -sfn usr/lib "$files/lib"
	for deb in "/lab/$1/debs"/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink --no-same-owner -C "$files"
	done
	headers=$(dirname "$files"/usr/src/linux-headers-*/Module.symvers)
	sed -i "s| /usr/src/| $files/usr/src/|; s|=/usr/src/|=$files/usr/src/|" "$headers/Makefile"
	ln -sfn "$headers" "/lab/$1/headers"
}

# Guests get everything uncompressed: unpacking is slow under emulation.
collect_debian_kernel() {
	local modules=("/lab/$1/files/usr/lib/modules"/*) boot=/lab/$1/boot
	local pending=("${GUEST_MODULES[@]}") images name file
	images=("${modules[0]}"/vmlinuz.* "/lab/$1/files/boot"/vmlinuz-*)
	fresh_directory "$boot"
	mkdir "$boot/modules"
	basename "${modules[0]}" >"$boot/release"
	if [[ $1 == *-arm64 ]]; then
		cp "${images[0]}" "$boot/kernel"
	else
		/lab/linux/scripts/extract-vmlinux "${images[0]}" >"$boot/kernel"
	fi
	cp "${modules[0]}"/modules.builtin{,.modinfo} "$boot/modules"
	while [[ ${#pending[@]} != 0 ]]; do
		name=${pending[0]//-/_}
		pending=("${pending[@]:1}")
		[[ ! -f $boot/modules/$name.ko ]] || continue
		! grep -q "/${name//_/[-_]}\.ko$" "$boot/modules/modules.builtin" || continue
		file=$(find "${modules[0]}/kernel" -name "${name//_/[-_]}.ko*")
		[[ -n $file ]] || die "Linux $1 has no module $name"
		xz -dcf "$file" >"$boot/modules/$name.ko"
		mapfile -t -O ${#pending[@]} pending < <(modinfo -F depends "$file" | tr , '\n' | grep .)
	done
}

prepare_debian_kernel() {
	local key
	key=$(basename -a "/lab/$1/debs"/*.deb | digest)
	step "$1-files" "$key" "unpacking Debian's kernel $1" unpack_debian_kernel "$1"
	step "$1-guest" "$key ${GUEST_MODULES[*]}" "collecting its modules" collect_debian_kernel "$1"
}
