# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Builds a link from host1, which sends the TCP and the bursts, to host2.

# The namespaces of the load's two ends, and the second one's address.
ENDS=(host1 host2 192.0.2.2)

# veth_up MTU
veth_up() {
	local host
	ip -batch - <<-END
		netns add host1
		netns add host2
		link add veth netns host1 mtu $1 type veth peer veth netns host2 mtu $1
	END
	for host in 1 2; do
		ip -n host$host -batch - <<-END
			address add 192.0.2.$host/24 dev veth
			link set veth up
		END
	done
}

on_both() {
	ip netns exec host1 "$@"
	ip netns exec host2 "$@"
}

# reach FROM TO: waits until those hosts, given by number, have talked.
reach() {
	ip netns exec "host$1" ping -c 2 -w 30 "192.0.2.$2" >/dev/null
}

# Both drivers get the same adapters.
link_up() {
	ENDS=(host1 host2 192.0.2.2)
	case $1 in
	mlx?-*) card_link_up "${1#*-}" ;;
	veth) veth_up 65520 ;;
	veth-datagram) veth_up 2044 ;;
	*-datagram) FABRIC_MODE=datagram fabric_up "${1%-*}" "${1%-*}" ;;
	mixed) fabric_up ours intree ;;
	mixed-receiving) fabric_up intree ours ;;
	negotiating) fabric_up ours ours ;;
	*) fabric_up "$1" "$1" ;;
	esac
	[[ $1 != *negotiating ]] || on_both ethtool --set-priv-flags ib0 negotiate-checksums on
	ip netns exec "${ENDS[0]}" ping -c 2 -w 30 "${ENDS[2]}" >/dev/null
}
