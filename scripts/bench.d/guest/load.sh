# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs load.c from host1 to host2, and counts what happens in its rounds.

PORT_COUNTERS='[ru][cd]_[rt]x_packets|(send|recv)_doorbells|send_completions|interrupts'

# How many units of the result a round is; then the protocol, bytes, and repeats in a round.
declare -A LOADS=(
	[udp64]="512 udp 64 512"
	[udp1400]="512 udp 1400 512"
	[udp60000]="256 udp 60000 256"
	[tcp]="16384 tcp 131072 128"
	[burst]="2048 burst 1000 64"
)

# Prints "NAME VALUE" lines for both ports. veth has none.
port_counters() {
	[[ ! -d $FABRIC_VHCA ]] || grep -hE "^($PORT_COUNTERS) " "$FABRIC_VHCA"/vhca[01]/port1/counters
}

# run_load READER ADDRESS UNITS LOAD_ARGUMENT...
#
# Prints the fields of a record: the rounds, and by how much READER's counts grew in them.
run_load() {
	local before after rounds name value load
	local -A counts=()
	coproc /build/bench/load /run/netns/host{1,2} "$2" "${@:4}"
	load=$!
	read -r <&"${COPROC[0]}"
	before=$($1)
	echo >&"${COPROC[1]}"
	read -r rounds <&"${COPROC[0]}"
	after=$($1)
	echo >&"${COPROC[1]}"
	wait $load

	while read -r name value; do
		[[ -z $name ]] || counts[$name]=$((${counts[$name]:-0} + value))
	done <<<"$after"$'\n'"${before// / -}"
	printf '%s\n' "units=$3" "rounds=[$rounds]"
	for name in "${!counts[@]}"; do
		echo "$name=${counts[$name]}"
	done
}

# record_load READER "ADDRESS UNITS LOAD_ARGUMENT..." FIELD...
record_load() {
	local arguments output fields
	read -ra arguments <<<"$2"
	output=$(run_load "$1" "${arguments[@]}")
	mapfile -t fields <<<"$output"
	record "${@:3}" "${fields[@]}"
}

# measure_instructions LINK CASE...
measure_instructions() {
	local case
	for case in "${@:2}"; do
		record_load port_counters "192.0.2.2 ${LOADS[$case]}" kind=instructions "link=$1" "case=$case"
	done
}
