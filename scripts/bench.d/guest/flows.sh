# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Times several TCP flows by the wall clock. Each driver has two hosts of one fabric.

FLOWS=8
FLOW_PAIRS=7
FLOW_SECONDS=3

# queue_packets HOST: prints what each transmit queue's qdisc has sent, a line each.
queue_packets() {
	tc -n "host$1" -s qdisc show dev ib0 |
		awk '$1 == "qdisc" { leaf = $2 != "mq"; queue = $5 } leaf && $1 == "Sent" { print queue, $4 }' |
		sort | cut -d ' ' -f 2
}

vector_interrupts() {
	awk '/^vector/ { print $2 }' "$FABRIC_VHCA/vhca$(($1 - 1))/interrupts"
}

# growth BEFORE AFTER: prints the differences of their lines, as a list.
growth() {
	paste <(echo "$1") <(echo "$2") | awk '{ list = list (NR > 1 ? "," : "") $2 - $1 } END { print "[" list "]" }'
}

# send_flows SENDER: prints the kilobits a second that reached the next host.
send_flows() {
	ip netns exec "host$1" iperf3 --client "192.0.2.$(($1 + 1))" --parallel $FLOWS \
		--time $FLOW_SECONDS --interval 0 --format k |
		awk '$1 == "[SUM]" && $NF == "receiver" { printf "%.0f\n", $6; found = 1 } END { exit !found }'
}

is_listening() {
	[[ -n $(ip netns exec "host$1" ss -Hltn) ]]
}

# time_flows DRIVER SENDER PAIR
time_flows() {
	local receiver=$(($2 + 1)) packets sending receiving rc ud rate
	fabric_wait "iperf3 to listen" is_listening $receiver
	packets=$(queue_packets "$2") sending=$(vector_interrupts "$2") receiving=$(vector_interrupts $receiver)
	rc=$(fabric_counter "$2" rc_tx_packets) ud=$(fabric_counter "$2" ud_tx_packets)
	rate=$(send_flows "$2")
	record kind=flows "link=$1" "pair=$3" flows=$FLOWS "cpus=$(nproc)" "kilobits_per_second=$rate" \
		"queue_packets=$(growth "$packets" "$(queue_packets "$2")")" \
		"sender_interrupts=$(growth "$sending" "$(vector_interrupts "$2")")" \
		"receiver_interrupts=$(growth "$receiving" "$(vector_interrupts $receiver)")" \
		"queue_pairs=$(rc_queue_pairs "vhca$(($2 - 1))")" \
		rc_tx_packets=$(($(fabric_counter "$2" rc_tx_packets) - rc)) \
		ud_tx_packets=$(($(fabric_counter "$2" ud_tx_packets) - ud))
}

# measure_flows DRIVER...
measure_flows() {
	local driver hosts=() order=("$@") pair
	local -A senders=()
	for driver; do
		senders[$driver]=$((${#hosts[@]} + 1))
		hosts+=("$driver" "$driver")
	done
	fabric_up "${hosts[@]}"
	for driver; do
		reach "${senders[$driver]}" $((senders[$driver] + 1))
		ip netns exec "host$((senders[$driver] + 1))" iperf3 --server --interval 0 >/dev/null &
		fabric_wait "iperf3 to listen" is_listening $((senders[$driver] + 1))
		send_flows "${senders[$driver]}" >/dev/null
	done
	for ((pair = 1; pair <= FLOW_PAIRS; pair++)); do
		for driver in "${order[@]}"; do
			time_flows "$driver" "${senders[$driver]}" $pair
		done
		order=("${order[@]:1}" "${order[0]}")
	done
}
