# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Builds the links on the model of ConnectX.

# put_behind HOST MTU NEXT_HOP: gives a host a namespace behind a veth, such as a container has. The
# other host's is reached by NEXT_HOP.
put_behind() {
	ip netns add "end$1"
	ip netns exec "host$1" sysctl -qw net.ipv4.ip_forward=1
	ip -n "host$1" -batch - <<-END
		link add veth mtu $2 type veth peer veth netns end$1 mtu $2
		address add 198.18.$1.1/24 dev veth
		link set veth up
		route add 198.18.$((3 - $1)).0/24 via $3
	END
	ip -n "end$1" -batch - <<-END
		address add 198.18.$1.2/24 dev veth
		link set veth up
		route add default via 198.18.$1.1
	END
	# shellcheck disable=SC2034 # load.sh reads it.
	ENDS=(end1 end2 198.18.2.2)
}

# tunnel_up HOST
tunnel_up() {
	ip -n "host$1" -batch - <<-END
		link add tunnel mtu 1450 type vxlan id 47 local 192.0.2.$1 remote 192.0.2.$((3 - $1)) dstport 4789
		address add 198.18.0.$1/24 dev tunnel
		link set tunnel up
	END
}

# card_link_up LINK, without the card's name.
card_link_up() {
	local hosts host mode=connected partitions='' options=cq_moderation=0
	case $1 in
	enhanced*) hosts=(enhanced enhanced) ;;
	intree) hosts=(intree intree) ;;
	mixed) hosts=(ours intree) ;;
	mixed-receiving) hosts=(intree ours) ;;
	to-enhanced) hosts=(ours enhanced) ;;
	from-enhanced) hosts=(enhanced ours) ;;
	*) hosts=(ours ours) ;;
	esac
	[[ $1 != *datagram* ]] || mode=datagram
	[[ $1 != *-4k ]] || partitions='Default=0x7fff,ipoib,mtu=5: ALL=full;'
	# A wait for a moderated interrupt would count as instructions.
	[[ $1 != *-merged && $FABRIC_HCA == mlx5 ]] || options=''
	FABRIC_MODE=$mode FABRIC_PARTITIONS=$partitions FABRIC_ADAPTERS=$options fabric_up "${hosts[@]}"

	case $1 in
	*-2044) on_both ip link set ib0 mtu 2044 ;;
	# The next receive's interrupt then also serves the sends before it.
	*-merged) on_both ethtool -C ib0 adaptive-rx off adaptive-tx off rx-usecs 0 tx-usecs 4095 tx-frames 128 ;;
	*-forwarded)
		for host in 1 2; do
			put_behind $host 1500 192.0.2.$((3 - host))
		done
		;;
	*-vxlan)
		for host in 1 2; do
			tunnel_up $host
			put_behind $host 1450 198.18.0.$((3 - host))
		done
		;;
	esac
}
