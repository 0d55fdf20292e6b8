# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Short commands for comparison.txt. The caller sets MODULE and DEADLINE.

export PARAMETERS=/sys/module/$MODULE/parameters VHCA=/sys/kernel/debug/ib_vhca LC_ALL=C

load() {
	modprobe "$MODULE" "$@"
}

reload() {
	rmmod "$MODULE" && load "$@"
}

plug() {
	put "$VHCA/add" "$*"
}

# put FILE TEXT: adds no newline.
put() {
	printf '%b' "$2" >"$1"
}

# Prints each file's name and all that is in it.
get() {
	local file text

	for file; do
		text=
		IFS= read -rd '' text <"$file" || [[ $text ]] || return
		echo "$file: ${text//$'\n'/\\n}"
	done
}

same() {
	[[ $(<"$1") == "$(<"$2")" ]]
}

eventually() {
	local end=$((SECONDS + DEADLINE))

	until "$@" 2>/dev/null; do
		((SECONDS < end)) || return
		sleep 0.1
	done
}

holds() {
	local text

	# shellcheck disable=SC2053
	read -r text <"$1" && [[ $text == $2 ]]
}

# await FILE PATTERN
await() {
	eventually holds "$@"
}

gone() {
	eventually test ! -e "$1"
}

up() {
	ip link set "$1" up && await "$1/carrier" 1 && await "$1/operstate" up
}

# All that rtnetlink says of an interface, a line each.
show() {
	ip -details -json -pretty link show "$1"
}

details() {
	ip -details link show "$1" | grep -o 'ipoib pkey.*umcast [0-9]*'
}

offloads() {
	ethtool -k "$1" | grep -E 'rx-checksumming|tx-checksum-ip|tx-scatter-gather:|tx-tcp6?-segm'
}

# Root still, but without CAP_NET_ADMIN.
unprivileged() {
	setpriv --bounding-set -net_admin bash -c "$(declare -f put); \"\$@\"" bash "$@"
}

# comparison.py sends the request that these words describe, since ip hides some errnos.
request() {
	echo "request $*"
}
