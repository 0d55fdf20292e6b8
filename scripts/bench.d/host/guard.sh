# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Refuses a host whose ssh connection runs over InfiniBand, or may. Changes nothing.

NET=/sys/class/net
ARPHRD_INFINIBAND=32

# fail MESSAGE...: ends the command, which runs in a subshell.
fail() {
	echo "$*"
	exit 1
}

is_infiniband() {
	[[ $(<"$NET/$1/type") == "$ARPHRD_INFINIBAND" ]]
}

# is_kind INTERFACE KIND
is_kind() {
	[[ -n $(ip -oneline link show dev "$1" type "$2") ]]
}

cannot_tell() {
	fail "cannot tell whether the ssh connection runs over InfiniBand: $*"
}

# check_interface NAME: it, and all below it, must be known to be something else.
check_interface() {
	local lower lowers=("$NET/$1"/lower_*)
	[[ -d $NET/$1 ]] || cannot_tell "sysfs has no $1"
	! is_infiniband "$1" || fail "the ssh connection runs over $1, which unloading the driver would remove"
	for lower in "${lowers[@]}"; do
		check_interface "${lower##*/lower_}"
	done
	if [[ ${#lowers[@]} == 0 && ! -e $NET/$1/device ]] && ! is_kind "$1" dummy; then
		cannot_tell "$1 is virtual, and may lead anywhere"
	fi
}

# Prints each word that follows "dev".
devices_in() {
	awk '{ for (i = 1; i < NF; i++) if ($i == "dev") print $(i + 1) }'
}

check_connection() {
	local client client_port server server_port holders holder master route device scope=()
	read -r client client_port server server_port <<<"${SSH_CONNECTION:-}"
	[[ $client_port =~ ^[0-9]+$ && $server_port =~ ^[0-9]+$ ]] ||
		cannot_tell "SSH_CONNECTION is '${SSH_CONNECTION:-}'"
	[[ $client != *%* ]] || scope=(oif "${client#*%}")
	client=${client%\%*} server=${server%\%*}
	client=${client#::ffff:} server=${server#::ffff:}

	holders=$(ip -oneline address show to "$server" 2>/dev/null | awk '{ print $2 }') || true
	[[ -n $holders ]] || cannot_tell "no interface has the address $server"
	for holder in $holders; do
		[[ $holder == lo ]] || check_interface "$holder"
		master=$(readlink "$NET/$holder/master") || continue
		! is_kind "${master##*/}" vrf || scope=(vrf "${master##*/}")
	done

	# fibmatch gives all of a route's paths, and not only the one that is taken now.
	route=$(ip route get fibmatch "$client" from "$server" "${scope[@]}" \
		ipproto tcp sport "$server_port" dport "$client_port" 2>&1) || cannot_tell "no route to $client: $route"
	[[ $route != local* ]] || cannot_tell "it comes from the host itself, perhaps through a tunnel"
	[[ $route == *' dev '* ]] || cannot_tell "the route to $client names no interface"
	for device in $(devices_in <<<"$route"); do
		check_interface "$device"
	done
}
