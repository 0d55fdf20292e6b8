# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The cost and the memory of host1's ib0 with many peers, which are children of host2's.

PEERS=250
# A multiple of each number of peers, so that all get the same share.
PEER_ROUND_TRIPS=2000

# Prints "NUMBER ADDRESS" for each peer that is running.
running_peers() {
	ip -n host2 -brief link show | awk '/^peer/ && $2 == "UP" { print substr($1, 5) + 0, $3 }'
}

all_peers_run() {
	[[ $(running_peers | wc -l) == "$PEERS" ]]
}

# for_each_peer COMMAND: runs that command of ip in host2, with each peer's name in place of PEER.
for_each_peer() {
	local number
	for ((number = 0; number < PEERS; number++)); do
		echo "${1//PEER/peer$number}"
	done | ip -n host2 -batch -
}

# Neighbours are static: each ARP request would reach every peer.
add_peers() {
	local hub
	hub=$(ip netns exec host1 cat /sys/class/net/ib0/address)
	ip netns exec host2 sysctl -qe net.ipv6.conf.default.disable_ipv6=1
	for_each_peer "link add PEER link ib0 type ipoib"
	# The in-tree driver warns if a worker takes RTNL while it changes mode, so let those finish.
	sleep 2
	for_each_peer "link set PEER type ipoib mode connected"
	for_each_peer "link set PEER up"
	fabric_wait "the peers' carriers" all_peers_run

	running_peers | awk '{ print "address add 198.18.0." $1 + 1, "dev peer" $1 }' | ip -n host2 -batch -
	for_each_peer "neighbour add 198.18.1.1 lladdr $hub dev PEER"
	ip -n host1 address add 198.18.1.1/23 dev ib0
	running_peers | awk '{ print "neighbour add 198.18.0." $1 + 1, "lladdr", $2, "dev ib0" }' |
		ip -n host1 -batch -
}

# measure_peers DRIVER COUNT...
#
# Every peer's interface is up at each count, and only the number that host1 talks to differs.
measure_peers() {
	local count bytes queue_pairs small=recv_queue_size=16 table=/proc/sys/net/ipv4/udp_child_hash_entries
	# Or the stack would find a socket more slowly among 250.
	echo 65536 >$table
	FABRIC_PARAMS=$small FABRIC_INTREE_PARAMS=$small link_up "$1"
	echo 0 >$table
	add_peers

	# host1 has a connection to host2's parent already, and with it all that a first one costs.
	bytes=$(kernel_bytes)
	queue_pairs=$(rc_queue_pairs vhca0)
	for count in $(printf '%s\n' "${@:2}" | sort -nu); do
		record_load port_counters "198.18.0.1 $PEER_ROUND_TRIPS udp 64 $PEER_ROUND_TRIPS $count" \
			kind=instructions "link=$1" "case=peers$count"
		record kind=peers "link=$1" "case=peers$count" "peers=$count" \
			bytes=$(($(kernel_bytes) - bytes)) queue_pairs=$(($(rc_queue_pairs vhca0) - queue_pairs))
	done
}
