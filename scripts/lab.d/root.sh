# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Makes and enters the Debian root. Runs on the host; the caller sets CACHE and
# CHECKOUT.

SUITE=trixie
export INSIDE=/src/scripts/lab.d/inside

# Makes the cache's directories, and sets SCRATCH to this checkout's own.
open_cache() {
	[[ $(uname -sm) == "Linux x86_64" ]] || die "the lab needs an x86-64 Linux host"
	if ! command -v unshare >/dev/null || ! command -v flock >/dev/null; then
		die "the lab needs unshare and flock, from util-linux"
	fi
	SCRATCH=$CACHE/checkouts/$(digest <<<"$CHECKOUT")
	if ! mkdir -p "$CACHE"/{stamps,locks,logs} "$SCRATCH/runs" || [[ ! -w $CACHE/locks ]]; then
		die "cannot write to $CACHE; set IPOIB_LAB_CACHE to use another place"
	fi
	if [[ ! -s $SCRATCH/path ]]; then
		echo "$CHECKOUT" >"$SCRATCH/path"
		forget_removed_checkouts
	fi
}

forget_removed_checkouts() {
	local record
	for record in "$CACHE"/checkouts/*/path; do
		if [[ -s $record && ! -d $(<"$record") ]]; then
			rm -rf --one-file-system "${record%/path}"
		fi
	done
}

new_run_directory() {
	find "$SCRATCH/runs" -mindepth 1 -maxdepth 1 -mtime +1 -exec rm -rf {} +
	mktemp -d "$SCRATCH/runs/$(date +%H%M%S)-XXX"
}

# Sets AS_ROOT to a command prefix that gives root's powers and private mounts.
# An unprivileged user becomes root, so owns the cache and can delete it; the
# subordinate IDs are for the few files that packages give to other owners.
choose_namespaces() {
	AS_ROOT=(unshare --mount)
	((EUID == 0)) || AS_ROOT+=(--map-root-user --map-auto)
	"${AS_ROOT[@]}" true 2>/dev/null && return

	((EUID != 0)) || die "cannot make a mount namespace; a container needs CAP_SYS_ADMIN for that"
	[[ $(unshare --help) == *--map-auto* ]] ||
		die "without root, the lab needs util-linux 2.38 or later"
	unshare --mount --map-root-user true 2>/dev/null ||
		die "user namespaces are not allowed here: run as root, or see the sysctls" \
			"user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns"
	command -v newuidmap >/dev/null || die "missing on this machine: uidmap. Install it, or run as root"
	die "$(id -un) needs a range in /etc/subuid and /etc/subgid:" \
		"usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST $(id -un)"
}

# The suite is signed with its own key and with that of the release before.
has_archive_key() {
	compgen -G "/usr/share/keyrings/debian-archive-$SUITE-automatic.*" >/dev/null ||
		compgen -G "/usr/share/keyrings/debian-archive-bookworm-automatic.*" >/dev/null
}

install_host_tools() {
	local missing=()
	command -v mmdebstrap >/dev/null || missing+=(mmdebstrap)
	has_archive_key || missing+=(debian-archive-keyring)
	[[ ${#missing[@]} != 0 ]] || return 0

	if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
		die "missing on this machine: ${missing[*]}. Install that and run this again"
	fi
	say "installing on this machine: ${missing[*]}"
	apt-get update -qq </dev/null >&2 || say "some package lists are stale; trying with them"
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
		"${missing[@]}" </dev/null >&2 || die "could not install ${missing[*]}"
	has_archive_key ||
		die "this machine's debian-archive-keyring is too old for $SUITE; install 2023.3 or later"
}

# Prints how the host's apt reaches its archives: proxies, retries, date checks.
host_apt_settings() {
	command -v apt-config >/dev/null || return 0
	apt-config dump | grep -iE '^Acquire::(https?::|Check-|Retries|ForceIPv)' | grep -v ' "";$' || true
}

# wanted_packages [LIST]
wanted_packages() {
	sed 's/#.*//' "$CHECKOUT/scripts/lab.d/${1:-packages}" | xargs -n 1 | LC_ALL=C sort -u
}

make_root() {
	local new=$CACHE/root.new
	need_space 6
	"${AS_ROOT[@]}" rm -rf --one-file-system "$new" "$CACHE/root"
	rm -f "$CACHE"/stamps/packages-*
	# The hook's $1 is the new root.
	# shellcheck disable=SC2016
	"${AS_ROOT[@]}" mmdebstrap --mode=root --variant=apt --verbose \
		--include="$(wanted_packages | paste -sd,)" \
		--aptopt="$(host_apt_settings) APT::Sandbox::User \"root\";" \
		--setup-hook='sed -n "s/ '$SUITE' main/ '$SUITE'-backports main/p" "$1/etc/apt/sources.list" \
			>"$1/etc/apt/sources.list.d/backports.list"' \
		"$SUITE" "$new" ${IPOIB_LAB_MIRROR:+"$IPOIB_LAB_MIRROR"}
	# The host's settings may change, so they are passed anew at each entry.
	rm "$new/etc/apt/apt.conf.d/99mmdebstrap"
	mv "$new" "$CACHE/root"
}

# The packages are only unpacked, since their scripts cannot run on this machine.
make_arm64_root() {
	need_space 1
	"${AS_ROOT[@]}" rm -rf --one-file-system "$CACHE/arm64-root"
	"${AS_ROOT[@]}" mmdebstrap --mode=root --variant=extract --architectures=arm64 --verbose \
		--include="$(wanted_packages packages-arm64 | paste -sd,)" \
		--aptopt="$(host_apt_settings) APT::Sandbox::User \"root\";" \
		"$SUITE" "$CACHE/arm64-root" ${IPOIB_LAB_MIRROR:+"$IPOIB_LAB_MIRROR"}
	(exec_in_root -- "$INSIDE" finish-arm64-root)
}

prepare_arm64_root() {
	step arm64-root "$(wanted_packages packages-arm64 | digest)" "making a root for arm64 guests" \
		make_arm64_root
}

prepare_root() {
	local packages list
	choose_namespaces
	is_done root "$SUITE" || install_host_tools
	step root "$SUITE" "making a Debian $SUITE root in $CACHE" make_root

	# A stamp for each list, as checkouts that share the cache may differ.
	mapfile -t packages < <(wanted_packages)
	list=$(digest <<<"${packages[*]}")
	step "packages-$list" installed "checking the root's packages" \
		exec_in_root -- "$INSIDE" install "${packages[@]}"
}

# exec_in_root [--offline] [--bind DIRECTORY MOUNTPOINT]... -- COMMAND...
exec_in_root() {
	if [[ $1 == --offline ]]; then
		AS_ROOT+=(--net)
	else
		HOST_APT_SETTINGS=$(host_apt_settings)
		export HOST_APT_SETTINGS
	fi
	exec "${AS_ROOT[@]}" "$CHECKOUT/scripts/lab.d/enter" "$CACHE" "$CHECKOUT" "$SCRATCH" "$@"
}
