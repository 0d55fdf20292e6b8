# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The memory of interfaces that are down.

DOWN_INTERFACES=16

# Prints how many RC queue pairs an adapter has.
rc_queue_pairs() {
	fabric_value "$1/objects" qp_rc
}

# connect_hosts FROM TO
connect_hosts() {
	reach "$1" "$2"
	(($(rc_queue_pairs "vhca$(($1 - 1))") >= 2)) || fabric_error "host$1 has no connections"
}

# measure_down DRIVER: takes fabric_up's steps one by one, to weigh all but the driver first.
measure_down() {
	local hosts=() numbers=() number module=ib_ipoib bare fresh used
	[[ $1 == intree ]] || module=ib_ipoib_rs
	for ((number = 1; number <= DOWN_INTERFACES; number++)); do
		hosts+=("$1") numbers+=("$number")
	done
	mkdir "$FABRIC_STATE"
	modprobe -a ib_cm
	fabric_add_adapters "${hosts[@]}"
	fabric_opensm vhca0
	printf 'netns add host%s\n' "${numbers[@]}" | ip -batch -
	for number in "${numbers[@]}"; do
		fabric_wait "opensm" fabric_file_is "/sys/class/infiniband/vhca$((number - 1))/ports/1/state" "4: ACTIVE"
	done
	bare=$(kernel_bytes)

	fabric_load_drivers "${hosts[@]}"
	bare=$((bare + $(<"/sys/module/$module/coresize")))
	fresh=$(kernel_bytes)

	fabric_attach "${numbers[@]}"
	for ((number = 1; number < DOWN_INTERFACES; number += 2)); do
		connect_hosts $number $((number + 1))
	done
	for number in "${numbers[@]}"; do
		ip -n "host$number" link set ib0 down
	done
	used=$(kernel_bytes)
	record kind=down "link=$1" interfaces=$DOWN_INTERFACES \
		never_up_bytes=$((fresh - bare)) after_use_bytes=$((used - bare))
}
