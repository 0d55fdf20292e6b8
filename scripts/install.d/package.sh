# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What the tarball, the debs and the rpms share.

# shellcheck source=host.sh
source "$(dirname "${BASH_SOURCE[0]}")/host.sh"
# shellcheck source=modules.sh
source "$(dirname "${BASH_SOURCE[0]}")/modules.sh"

# Sets version, and work to a directory that lasts until the script ends.
start_work() {
	version=$(sh "$TOP/scripts/version")
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
	env -u MAKEFLAGS -u DESTDIR "$@" >"$work/log" 2>&1 || {
		cat "$work/log" >&2
		die "$1 failed, and no package is made"
	}
}

# stage_binaries DIRECTORY: puts the files of the binary packages in its "common" and "modules".
# The build is in the checkout, so that a deb and an rpm share one. Signing is done
# here, so that the packaging tools never see the key.
stage_binaries() {
	build_modules "$TOP" >&2
	finish_modules "$TOP" "$1/modules/usr/lib/modules/$release/updates"
	chmod 644 "$1/modules/usr/lib/modules/$release/updates"/*
	install_host_files "$1/common"
	copy_files "$1" COPYING README.md CHANGELOG.md Documentation
	say "built $(describe_modules)"
}

# deliver DIRECTORY FILE...: moves the files there, and prints their paths.
deliver() {
	local file
	for file in "${@:2}"; do
		mv -- "$file" "$1/"
		echo "$1/${file##*/}"
	done
}
